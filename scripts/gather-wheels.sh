#!/usr/bin/env bash
# For a GPU node that has no network, but has torch, transformers and their kin (docs/gpu.md lists them): puts what else
# the GPU tests and the benchmark need in .whl/. Copy that to the node with the checkout, and make installs from it.
# The first argument is the node's Python version. Any others are more requirements, such as peft==0.22.0.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
version=${1:?usage: scripts/gather-wheels.sh PYTHON_VERSION [NAME==VERSION ...]}
shift

locked=(omegaconf chardet cloudpickle bm25s docstring-parser filelock hjson llguidance pydantic pydantic-core annotated-types typing-inspection setuptools tenacity)
for_tests=(hypothesis sortedcontainers trl==1.20.0 datasets==5.2.0 dill==0.4.1 multiprocess==0.70.19)
wheels=$(mktemp -d)
trap 'rm -rf "$wheels"' EXIT

"$python" -m pip download --quiet --no-deps --only-binary :all: --python-version "$version" --dest "$wheels" \
    --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
    --constraint <(grep '==' docker/requirements.lock) "${locked[@]}" "${for_tests[@]}" "$@"
# DeepSpeed publishes only its source. Without its optional kernels, the wheel is the same for every Python.
DS_BUILD_OPS=0 "$python" -m pip wheel --quiet --no-deps --wheel-dir "$wheels" "$(grep '^deepspeed==' docker/requirements.lock)"

rm -rf .whl
cp -r "$wheels" .whl
du -sh .whl
