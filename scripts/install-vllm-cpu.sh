#!/usr/bin/env bash
# For the tests: vLLM's own wheel from PyPI, with its CPU kernels compiled by g++ (x86-64 with AVX2).
# Run it in an active virtual environment that has the CPU build of torch 2.13.0. Training on a CPU does not need it.
# Compiling takes about 6 CPU minutes, once: the result is kept in the cache, or in the file that KERNELS names.
set -euo pipefail
version=0.32.0
kernels=${KERNELS:-${XDG_CACHE_HOME:-$HOME/.cache}/erl/vllm-$version-kernels.so}
site=$(python -c 'import sysconfig; print(sysconfig.get_paths()["purelib"])')
fallback=$site/vllm/utils/cpu_triton_utils.py

# The link is made last, so it stands for a finished install.
if [ -d "$site/vllm-$version.dist-info" ] && [ -f "$site/vllm/_C_AVX512.abi3.so" ] &&
    ! grep -q BLOCKS_PER_KV_BLOCK "$fallback"; then
    exit 0
fi
if [ ! -d "$site/torch-2.13.0+cpu.dist-info" ]; then
    echo "Activate a virtual environment with the CPU build of torch 2.13.0 first." >&2
    exit 2
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
source=$work/vllm-$version
python -m pip install --quiet 'setuptools>=78.1.1,<81' setuptools-scm setuptools-rust wheel numpy
VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$version \
    python -m pip download --quiet --no-deps --no-binary vllm --no-build-isolation --dest "$work" "vllm==$version"
tar -xf "$work/vllm-$version.tar.gz" -C "$work"
python -m pip install --quiet --requirement "$source/requirements/common.txt" numba==0.65.0 torch==2.13.0
python -m pip install --quiet --no-deps "vllm==$version"

# vLLM's own kernels for head sizes 32, 64 and 128, without oneDNN, libnuma or cmake.
compile_kernels() {
    (cd "$source/csrc/cpu" &&
        python -c 'import generate_cpu_attn_dispatch as g; g.HEAD_DIMS_32=[32,64,128]; g.HEAD_DIMS_16=[]; g.main()')
    local headers bindings avx=(-O2 -mavx2 -mf16c)
    headers=$(python -c 'import sysconfig; print(sysconfig.get_paths()["include"])')
    local flags=(-std=c++20 -fPIC -fopenmp -w -DNDEBUG -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DPy_LIMITED_API=3
        "-I$source/csrc" "-I$site/torch/include" "-I$site/torch/include/torch/csrc/api/include" "-I$headers")
    # Without -mavx2 the bindings leave out the oneDNN registrations.
    g++ "${flags[@]}" -O0 -c "$source/csrc/cpu/torch_bindings.cpp" -o "$work/bindings.o" &
    bindings=$!
    echo '#include <torch/all.h>' > "$work/pch.h"
    g++ "${flags[@]}" "${avx[@]}" -x c++-header "$work/pch.h"
    wait "$bindings"
    (cd "$work" && printf '%s\n' cpu_attn sgl-kernels/fla cpu_fused_moe utils spec_decode_utils cpu_isa mamba_cpu \
        sampling_kernels activation layernorm mla_decode pos_encoding dynamic_4bit_int_moe_cpu |
        xargs -P2 -I{} g++ "${flags[@]}" "${avx[@]}" -include "$work/pch.h" -c "$source/csrc/cpu/{}.cpp")
    mkdir -p "$(dirname "$kernels")"
    g++ -shared -fopenmp -s "$work"/*.o -L"$site/torch/lib" -ltorch -ltorch_cpu -lc10 -o "$kernels.$$"
    mv "$kernels.$$" "$kernels"
}
[ -f "$kernels" ] || compile_kernels

# A bug in this version: the slot mapping that runs without Triton keeps two parameters that its caller dropped.
if grep -q BLOCKS_PER_KV_BLOCK "$fallback"; then
    sed -i -e '19d;22d;30,31d' -e '37s/block_size/KV_CACHE_BLOCK_SIZE/' "$fallback"
fi
cp "$kernels" "$site/vllm/_C.abi3.so"
for name in AVX2 AVX512; do  # vLLM picks the name by the CPU
    ln -sf _C.abi3.so "$site/vllm/_C_$name.abi3.so"
done
