#!/bin/sh
# Fills a folder with all the wheels that a machine without a network needs. Any machine with one can run it.
set -eu

if [ $# -ne 3 ]; then
    echo "usage: $0 FOLDER aarch64|x86_64 PYTHON_VERSION    as in: $0 wheels aarch64 3.11" >&2
    exit 2
fi
folder=$1 machine=$2 version=$3
root=$(cd "$(dirname "$0")/../.." && pwd)
python=${PYTHON:-python3}

own=$(mktemp -d)
trap 'rm -rf "$own"' EXIT
"$python" -m pip wheel --no-deps --wheel-dir "$own" "$root"

# pip does not work out older tags from a newer one. These cover glibc 2.28, as in openEuler 20.03.
"$python" -m pip download --dest "$folder" --constraint "$root/constraints.txt" \
    --only-binary :all: --implementation cp --python-version "$version" \
    --platform "manylinux2014_$machine" --platform "manylinux_2_17_$machine" \
    --platform "manylinux_2_27_$machine" --platform "manylinux_2_28_$machine" \
    "$own"/stream_svc-*.whl
