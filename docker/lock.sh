#!/usr/bin/env bash
# Writes docker/requirements.lock for the image's Python 3.12 and CUDA 13. Needs uv (pip install uv), and no GPU.
# Versions in the present lock are kept where they still fit. Arguments go to uv: --upgrade-package NAME moves one.
set -euo pipefail
cd "$(dirname "$0")/.."
lock=docker/requirements.lock
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cat > "$work/wanted.txt" <<END
.[vllm,deepspeed,linear-attention,alfworld,textworld,dense,gymnasium,math,reasoning-gym,tensorboard,wandb]
torch==2.13.0
transformers==5.19.0
accelerate==1.16.0
peft==0.22.0
omegaconf==2.4.0
rich==15.0.0
contourpy<1.4  # later ones need Python 3.12, and CI installs the lock under 3.11
END
# What vLLM and torch need only for a GPU. The base image has these in builds of its own choice, NCCL above all.
printf '%s\n' apache-tvm-ffi cuda-bindings cuda-toolkit fastsafetensors flashinfer-python humming-kernels \
    instanttensor nvidia-cudnn-cu13 nvidia-cudnn-frontend nvidia-cusparselt-cu13 nvidia-cutlass-dsl nvidia-nccl-cu13 \
    nvidia-nvshmem-cu13 nvtx pynvvideocodec quack-kernels tilelang tokenspeed-mla torchaudio torchcodec torchvision \
    triton > "$work/gpu.txt"

resolve() {
    uv pip compile "$work/wanted.txt" --quiet --python-version 3.12 --python-platform x86_64-manylinux_2_39 \
        --no-header --no-annotate --no-emit-package erl "$@" > /dev/null
}
if [ -f "$lock" ]; then grep -v '^#' "$lock" > "$work/all.txt"; fi
resolve --output-file "$work/all.txt" "$@"
resolve --output-file "$work/ours.txt" --constraints "$work/all.txt" --excludes "$work/gpu.txt"

{
    echo "# Written by docker/lock.sh for Python 3.12 and CUDA 13 on x86-64 Linux. Do not edit."
    echo "# docker/install.sh installs this part."
    cat "$work/ours.txt"
    echo "# GPU stack: resolved with the above, and left as the base image has it."
    grep -vxFf "$work/ours.txt" "$work/all.txt"
} > "$lock"
echo "$lock: $(grep -c == "$lock") packages"
