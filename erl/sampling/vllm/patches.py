"""What has changed in a tensor, bit for bit, and the extension through which a vLLM server's workers take it.

A step changes few weights once they are rounded to bfloat16. A patch says which, and which of their bits.
"""

from __future__ import annotations

import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import torch
from safetensors.torch import load_file
from torch import Tensor

EXTENSION = f"{__name__}.Worker"
THREADS = 8

_HEADER = struct.Struct("<IQ")  # the checksum of the patched tensor, and the patch's bytes before compression
_CODEC = "zstd"


def make_patch(old: Tensor, new: Tensor) -> Tensor | None:
    """As bytes. None if the two are the same."""
    flips = _bits(old) ^ _bits(new)
    changed = flips != 0
    if not changed.any():
        return None
    planes = flips[changed].view(np.uint8).reshape(-1, flips.itemsize).T  # high bytes are mostly 0, so they go together
    plain = np.concatenate([np.packbits(changed), planes.ravel()])
    patch = _HEADER.pack(zlib.crc32(_bits(new).data), len(plain)) + pyarrow.compress(plain, _CODEC, asbytes=True)
    return torch.frombuffer(bytearray(patch), dtype=torch.uint8)


def apply_patch(tensor: Tensor, patch: Tensor) -> bool:
    """In place. Returns whether the tensor now has the checksum of the one that the patch was made for."""
    bits = _bits(tensor)
    checksum, size = _HEADER.unpack_from(patch.numpy().data)
    plain = np.frombuffer(pyarrow.decompress(patch.numpy()[_HEADER.size :], size, _CODEC), np.uint8)
    mask, planes = np.split(plain, [-(-len(bits) // 8)])
    changed = np.unpackbits(mask, count=len(bits)).view(bool)
    bits[changed] ^= planes.reshape(bits.itemsize, -1).T.ravel().view(bits.dtype)
    return zlib.crc32(bits.data) == checksum


def _bits(tensor: Tensor) -> np.ndarray:
    """A view, as unsigned integers."""
    return tensor.view(-1).view(torch.uint8).numpy().view(f"u{tensor.itemsize}")


class Worker:
    """For `--worker-extension-cls`, which mixes it into vLLM's worker.

    That worker's own weights are split, fused and repacked, so patches go to a copy in host memory.
    """

    _erl_copy: dict[str, Tensor]

    def erl_read_weights(self, folder: str) -> None:
        self._erl_copy = {}
        for name, tensor in _read(folder).items():
            self._erl_copy[name] = tensor.clone()  # or it would keep its file

    def erl_patch_weights(self, folder: str) -> list[str]:
        """Returns the names of the tensors that came out wrong. If there are any, the copy is dropped."""
        patches = _read(folder)
        with ThreadPoolExecutor(THREADS) as pool:
            right = pool.map(apply_patch, [self._erl_copy[name] for name in patches], patches.values())
        wrong = [name for name, is_right in zip(patches, right, strict=True) if not is_right]
        if wrong:
            del self._erl_copy
        return wrong

    def erl_load_weights(self: Any) -> None:
        self.reload_weights(weights_iterator=iter(self._erl_copy.items()))


def _read(folder: str) -> dict[str, Tensor]:
    """A folder that the server does not see is an error."""
    paths = sorted(path for path in Path(folder).iterdir() if path.suffix == ".safetensors")
    return {name: tensor for path in paths for name, tensor in load_file(path).items()}
