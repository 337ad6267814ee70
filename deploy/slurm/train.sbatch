#!/bin/bash
#SBATCH --job-name=llama
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
# Submit it from a shared folder that holds with-sidecar.sh and train.py.
set -eu

export PATH=$PATH:/opt/stream-svc/bin
export STREAM_SVC_BROKER=mqtts://broker.example.com:8883
# Each node's own, since a node signs in under its name.
export STREAM_SVC_PASSWORD_FILE=/etc/stream-svc/password
export STREAM_SVC_JOB=$SLURM_JOB_NAME-$SLURM_JOB_ID

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun ./with-sidecar.sh torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node 8 \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:29500" train.py
