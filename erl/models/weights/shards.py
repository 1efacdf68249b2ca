"""Named tensors to and from safetensors files. No more than one file's worth is in memory at a time."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from erl.errors import RunError
from erl.system.processes.ranks import Ranks

Tensors = Iterable[tuple[str, Tensor]]

SHARD_BYTES = 512 << 20  # of a file, unless one tensor is larger

_PLACES = "shards"  # in a file's metadata: the `shape` and `start` of each of its tensors that is not whole


class LowRank(NamedTuple):
    """An adapter's change to a matrix, which is `up @ down`."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank], with the adapter's scale


@dataclass(frozen=True)
class Shard:
    """What one rank holds of a tensor: a run of its elements, once flattened."""

    name: str
    shape: tuple[int, ...]  # of the whole
    start: int
    values: Tensor  # [elements]


def write_tensors(folder: Path, stem: str, tensors: Tensors, turn: int = 0, writers: int = 1) -> None:
    """Write `stem.safetensors`, or numbered files and their index, as Hugging Face folders have them.

    Each of several writers keeps its file until all have one. Then they write at once, and none waits for another.
    """
    numbers: dict[str, int] = {}
    held: dict[str, Tensor] = {}
    number = 0
    size = 0
    total = 0

    def file_of(name: str) -> str:
        return _file_name(stem, numbers[name], numbered=number > 0)

    for name, tensor in tensors:
        if size and size + tensor.nbytes > SHARD_BYTES:
            number += 1
            size = 0
            if held and number % writers == 0:
                _save(folder / file_of(next(iter(held))), held, {"format": "pt"})
                held.clear()
        if number % writers == turn:
            held[name] = tensor.detach().cpu().contiguous()
        numbers[name] = number
        size += tensor.nbytes
        total += tensor.nbytes
    if held:
        _save(folder / file_of(next(iter(held))), held, {"format": "pt"})
    if number and turn == 0:
        index = {"metadata": {"total_size": total}, "weight_map": {name: file_of(name) for name in numbers}}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=1))


def write_together(ranks: Ranks, folder: Path, stem: str, tensors: Tensors, writers: int | None = None) -> None:
    """Of a stream that every rank has. The files are dealt out among all, or the first `writers`. All fail together."""
    stream = iter(tensors)

    def write() -> None:
        try:
            write_tensors(folder, stem, stream, ranks.rank, writers or ranks.size)
        except OSError:
            deque(stream, maxlen=0)  # making it may take every rank
            raise

    ranks.on_each(write)


def write_shards(folder: Path, stem: str, shards: Sequence[Shard], ranks: Ranks) -> Iterator[Path]:
    """Write this rank's files, yielding each once it is written. It waits for no other rank."""
    own_stem = stem if ranks.size == 1 else f"{stem}-rank{ranks.rank:03d}"
    files = _by_file(shards)
    for number, contents in enumerate(files):
        path = folder / _file_name(own_stem, number, numbered=len(files) > 1)
        _save_shards(path, contents)
        yield path


def _by_file(shards: Sequence[Shard]) -> list[list[Shard]]:
    files: list[list[Shard]] = []
    size = 0
    for shard in shards:
        if not files or size + shard.values.nbytes > SHARD_BYTES:
            files.append([])
            size = 0
        files[-1].append(shard)
        size += shard.values.nbytes
    return files


def _save_shards(path: Path, shards: Sequence[Shard]) -> None:
    tensors = {}
    places = {}
    for shard in shards:
        values = shard.values.detach().cpu().contiguous()
        if len(values) == math.prod(shard.shape):
            tensors[shard.name] = values.view(shard.shape)
        else:
            tensors[shard.name] = values
            places[shard.name] = {"shape": shard.shape, "start": shard.start}
    _save(path, tensors, {_PLACES: json.dumps(places)})


def _file_name(stem: str, number: int, *, numbered: bool) -> str:
    return f"{stem}-{number + 1:05d}.safetensors" if numbered else f"{stem}.safetensors"


def _save(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # it is made private, and a server may have to read it


@dataclass(frozen=True, order=True)
class _Span:
    """The elements of a flattened tensor that one file holds."""

    start: int
    stop: int
    path: Path


class StoredTensors:
    """Reads what the functions above wrote, however many ranks did. What it returns keeps no file open."""

    def __init__(self, folder: Path, stem: str) -> None:
        self._folder = folder
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._spans: dict[str, list[_Span]] = defaultdict(list)
        ours = re.compile(rf"{stem}(-rank\d+)?(-\d+(-of-\d+)?)?\.safetensors")
        for path in folder.glob(f"{stem}*.safetensors"):
            if ours.fullmatch(path.name):
                self._add(path)
        for spans in self._spans.values():
            spans.sort()

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._shapes))

    def __getitem__(self, name: str) -> Tensor:
        shape = self._shapes[name]
        return self.read(name, 0, math.prod(shape)).view(shape)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Those elements of the flattened tensor. The others are not read."""
        self._check_whole(name)
        if not 0 <= start <= stop <= math.prod(self._shapes[name]):
            raise RunError(f"{name} in {self._folder} has the shape {list(self._shapes[name])}, unlike the model's.")
        spans = [span for span in self._spans[name] if span.start < stop and start < span.stop]
        # A stored tensor is a view of its mapped file, so that only the part which is copied comes into memory.
        parts = [
            read_tensor(span.path, name).flatten()[max(start - span.start, 0) : stop - span.start] for span in spans
        ]
        return torch.cat(parts) if parts else torch.empty(0)

    def check_whole(self) -> None:
        for name in self:
            self._check_whole(name)

    def _add(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            places = json.loads((file.metadata() or {}).get(_PLACES, "{}"))
            for name in file.keys():  # noqa: SIM118
                shape = file.get_slice(name).get_shape()
                place = places.get(name, {"shape": shape, "start": 0})
                self._shapes[name] = tuple(place["shape"])
                self._spans[name].append(_Span(place["start"], place["start"] + math.prod(shape), path))

    def _check_whole(self, name: str) -> None:
        spans = self._spans[name]
        if [0, *(span.stop for span in spans)] != [*(span.start for span in spans), math.prod(self._shapes[name])]:
            raise RunError(f"The files in {self._folder} do not hold each element of {name} exactly once.")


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
