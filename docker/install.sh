#!/usr/bin/env bash
# The image's install steps. Run it in a virtual environment that can already import torch and vLLM: those two, and
# the rest of the GPU stack, are left as they are. Arguments go to pip's install of erl itself, such as --editable.
set -euo pipefail
cd "$(dirname "$0")/.."
lock=docker/requirements.lock

python - "$lock" <<'END'
import importlib.metadata, pathlib, sys

if sys.prefix == sys.base_prefix:
    sys.exit("Activate a virtual environment first.")
pins = dict(line.split("==") for line in pathlib.Path(sys.argv[1]).read_text().splitlines() if "==" in line)
for name in ("torch", "vllm"):
    found = next((package.version for package in importlib.metadata.distributions(name=name)), "none")
    if found.partition("+")[0] != pins[name]:
        sys.exit(f"{sys.argv[1]} is resolved for {name} {pins[name]}, and this Python has {found}.")
END

# bubblewrap, git and patch serve the SWE environment. The compilers build ALFWorld's planner and game engine.
missing=()
for pair in bwrap:bubblewrap git:git patch:patch gcc:gcc g++:g++ make:make cmake:cmake; do
    command -v "${pair%:*}" > /dev/null || missing+=("${pair#*:}")
done
if [ "${#missing[@]}" -gt 0 ]; then
    as_root=(env DEBIAN_FRONTEND=noninteractive)
    [ "$(id -u)" = 0 ] || as_root=(sudo "${as_root[@]}")
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -qq --yes --no-install-recommends "${missing[@]}"
fi

# The lock is complete, and with dependencies pip would put torch's own NCCL over the newer one that vLLM ships.
pins=$(mktemp)
trap 'rm -f "$pins"' EXIT
sed -E '/^# GPU stack/,$d; /^(torch|vllm)==/d' "$lock" > "$pins"
# transformers hands these kernels a CPU's tensors too, so they go only beside a torch that is built for CUDA.
python -c 'import sys, torch; sys.exit(not torch.version.cuda)' || sed -i -E '/^(flash-linear-attention|fla-core)==/d' "$pins"
DS_BUILD_OPS=0 python -m pip install --quiet --no-deps --requirement "$pins"
python -m pip install --quiet --no-deps "$@" .

python - <<'END'
import importlib.metadata, sys
from packaging.requirements import Requirement

extras = (
    "", "vllm", "deepspeed", "alfworld", "textworld", "dense", "gymnasium", "math", "reasoning-gym", "tensorboard", "wandb"
)
for wanted in map(Requirement, importlib.metadata.requires("erl")):
    if wanted.marker is None or any(wanted.marker.evaluate({"extra": extra}) for extra in extras):
        found = [package.version for package in importlib.metadata.distributions(name=wanted.name)]
        if not found or found[0] not in wanted.specifier:
            sys.exit(f"erl needs {wanted}, which the lock does not give. Run docker/lock.sh.")
END
erl-train --version
