"""Streams of named tensors to and from safetensors files, with one shard in memory at a time."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

Tensors = Iterable[tuple[str, Tensor]]

SHARD_BYTES = 2 << 30


def write_tensors(folder: Path, stem: str, tensors: Tensors) -> None:
    """Write `stem.safetensors`, or numbered shards and their index, as Hugging Face folders have them."""
    files: dict[str, str] = {}
    shard: dict[str, Tensor] = {}
    size = total = count = 0

    def flush(file: str) -> None:
        try:
            save_file(shard, folder / file, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        (folder / file).chmod(folder.stat().st_mode & 0o666)  # it is made private, and a server may have to read it
        files.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            count += 1
            size = 0
            flush(f"{stem}-{count:05d}.safetensors")
        shard[name] = tensor.detach().cpu().contiguous()
        size += tensor.nbytes
        total += tensor.nbytes
    flush(f"{stem}-{count + 1:05d}.safetensors" if count else f"{stem}.safetensors")
    if count:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=1))


class StoredTensors:
    """Reads what `write_tensors` wrote, one tensor at a time."""

    def __init__(self, folder: Path, stem: str) -> None:
        self._files = tensor_files(sorted(folder.glob(f"{stem}*.safetensors")))

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __getitem__(self, name: str) -> Tensor:
        return read_tensor(self._files[name], name)


def tensor_files(paths: Iterable[Path]) -> dict[str, Path]:
    """The file that holds each tensor."""
    files: dict[str, Path] = {}
    for path in paths:
        with safe_open(path, "pt") as file:
            files.update(dict.fromkeys(file.keys(), path))
    return files


def read_tensor(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)
