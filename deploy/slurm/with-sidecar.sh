#!/bin/bash
# Runs one node's part of a job with the probe and a sidecar: srun --ntasks-per-node=1 with-sidecar.sh COMMAND...
# The exit status is the command's, whatever happens to the sidecar. Options come from STREAM_SVC_<OPTION>.
set -u

# On the node's own disk: in a shared folder, every sidecar would read every node's files.
scratch=$(mktemp -d "${SLURM_TMPDIR:-${TMPDIR:-/tmp}}/stream-svc.XXXXXX") || exec "$@"
# A script that runs the Ascend profiler should write there too.
export TRAINING_PROFILE_DIR=$scratch/data
export STREAM_SVC_NODE=${STREAM_SVC_NODE:-${SLURMD_NODENAME:-$HOSTNAME}}

# Port 0, since jobs may share a node.
nice stream-svc sidecar "$TRAINING_PROFILE_DIR" --state-dir "$scratch/state" --listen 127.0.0.1:0 &
sidecar=$!

finish() {
    kill "$sidecar" 2>/dev/null  # it sends what is left
    wait "$sidecar"
    rm -rf "$scratch"
}
trap finish EXIT
# Slurm signals every process of a step. Outlive the command, to clean up after it.
trap : TERM INT

stream-svc exec --timing --out "$TRAINING_PROFILE_DIR" -- "$@"
