"""Our kernels in C, for the x86 CPUs on which torch's are far from the peak."""

from __future__ import annotations

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from erl.errors import warn_once
from erl.system.hardware import cpu_has

# gcc's OpenMP is the one that torch has loaded, so the kernels run on torch's threads.
_COMPILER = ("gcc", "-O2", "-fopenmp", "-shared", "-fPIC", f"-I{Path(__file__).parent}")


def _instructions(dtype: torch.dtype) -> tuple[str, ...]:
    """The compiler's flags for the widest arithmetic in that type. Empty where torch's kernels are to serve."""
    if dtype == torch.bfloat16 and cpu_has("avx512_bf16") and not cpu_has("amx_bf16"):
        return ("-mavx512bf16", "-mavx512dq")
    if dtype == torch.float32 and cpu_has("avx512f"):
        return ("-mavx512f",)
    if dtype == torch.float32 and cpu_has("avx2") and cpu_has("fma"):
        return ("-mavx2", "-mfma")
    return ()


@functools.cache
def compiled(module: str, dtype: torch.dtype, *flags: str) -> Any:
    """The functions of the C file beside that Python file, for arithmetic in `dtype`. None where it does not serve."""
    instructions = _instructions(dtype)
    if not instructions:
        return None
    try:
        with tempfile.TemporaryDirectory() as folder:
            library = f"{folder}/kernel.so"
            command = [*_COMPILER, *instructions, *flags, str(Path(module).with_suffix(".c")), "-lm", "-o", library]
            subprocess.run(command, capture_output=True, text=True, check=True)
            return ctypes.CDLL(library)
    except subprocess.CalledProcessError as error:
        reason = error.stderr.partition("\n")[0]
    except OSError as error:
        reason = str(error)
    warn_once(
        f"Our kernels for this CPU could not be built ({reason}), so torch's slower ones serve. "
        "They need gcc 10 or later.",
        topic="kernels",
    )
    return None


def address(tensor: Tensor | None, dtype: torch.dtype = torch.bfloat16) -> ctypes.c_void_p:
    """Of a tensor that the caller keeps alive."""
    if tensor is None:
        return ctypes.c_void_p()
    if tensor.dtype != dtype or not tensor.is_cpu:
        raise TypeError(f"The kernel takes {dtype} on the CPU, not {tensor.dtype} on {tensor.device}.")
    return ctypes.c_void_p(tensor.data_ptr())
