#!/usr/bin/env bash
# Puts a torchvision that imports beside the CPU build of torch into FOLDER, for PYTHONPATH: torchvision-for-tests.sh FOLDER
# vLLM imports it for Qwen3.5 and the multimodal families. PyPI's build has its operators compiled for CUDA, and fails
# when it registers them. Text needs none of them, so this copy registers none. Do not use it on images.
set -euo pipefail
folder=${1:?name a folder}
python -m pip install --quiet --no-deps --upgrade --target "$folder" torchvision==0.28.0
for registrations in "$folder"/torchvision/_*_registrations.py; do
    : > "$registrations"
done
