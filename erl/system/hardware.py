"""What this machine has, found without importing torch."""

import ctypes
import functools
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

# From malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4


@functools.cache
def gpu_memory() -> tuple[int, ...]:
    """Bytes on each visible NVIDIA GPU."""
    if shutil.which("nvidia-smi") is None:
        return ()
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    sizes = [int(word) << 20 for word in answer.stdout.split() if word.isdigit() and answer.returncode == 0]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not sizes:
        return tuple(sizes)
    chosen = []
    for name in map(str.strip, visible.split(",")):  # CUDA ignores everything from the first invalid entry on
        if name.startswith(("GPU-", "MIG-")):
            chosen.append(min(sizes))
        elif name.isdigit() and int(name) < len(sizes):
            chosen.append(sizes[int(name)])
        else:
            break
    return tuple(chosen)


def host_memory() -> int:
    """Bytes of RAM, or the container's limit if that is lower."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.is_file() else ""
    return min(total, int(text)) if text.isdigit() else total


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_has_bfloat16() -> bool:
    return cpu_has("avx512_bf16") or cpu_has("amx_bf16")


def cpu_has(flag: str) -> bool:
    return flag in _cpu_info()


@functools.cache
def _cpu_info() -> frozenset[str]:
    """The words in which Linux describes the processor."""
    info = Path("/proc/cpuinfo")
    return frozenset(info.read_text().split() if info.is_file() else ())


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def keep_freed_memory() -> None:
    """Have glibc keep large freed blocks. Faulting their pages in again can cost as much as the arithmetic."""
    _tune_malloc(_MMAP_MAX, 0)
    _tune_malloc(_TRIM_THRESHOLD, -1)


def return_freed_memory() -> None:
    """Have glibc return large freed blocks. Left alone, it moves those up to 32 MB to a heap that seldom shrinks."""
    _tune_malloc(_MMAP_THRESHOLD, 1 << 20)


def keep_few_kernels() -> None:
    """oneDNN builds a kernel for each new shape, and it and torch each keep 1,024, scattered all over the heap.

    Call it before the first matrix product.
    """
    os.environ.setdefault("LRU_CACHE_CAPACITY", "256")
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "384")


def _tune_malloc(parameter: int, value: int) -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(parameter, value)
