#!/usr/bin/env bash
# Installs torch with the given Python: its CPU build where there is no GPU and one is to be had, which saves gigabytes.
set -euo pipefail
python=$1
torch=torch==2.13.0
pip=("$python" -m pip install --quiet)

if "$python" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'; then
    exit
fi
if [ "$(uname)" = Linux ] && ! nvidia-smi > /dev/null 2>&1; then
    # First wherever pip is set to look, then the makers' own index. The dependencies come from the usual one below.
    "${pip[@]}" --no-deps "$torch+cpu" 2> /dev/null ||
        "${pip[@]}" --no-deps --retries 1 --timeout 15 --index-url https://download.pytorch.org/whl/cpu "$torch+cpu" ||
        echo "No CPU build of torch is to be had, so the default one is installed." >&2
fi
"${pip[@]}" "$torch"
