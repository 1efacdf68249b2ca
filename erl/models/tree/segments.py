"""A prefix tree as recurrent layers need it: runs of tokens that each start from the state in which another ends.

The flat sequence is cut wherever a branch leaves it. Segments of like lengths whose first states are known
make one padded batch for the layer's kernel.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv2d
from torch.utils.checkpoint import checkpoint

from erl.models.tree.chains import Chain
from erl.system.cuda import to_device

# The backward pass of transformers' plain kernels grows with the square of a segment's length.
_LONGEST = {"cpu": 64, "cuda": 1024}

# (inputs and gates, each [segments, length, ...], then the first states or None) -> outputs, last states
Kernel = Callable[..., tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Snapshots:
    """States that outlive a pass. Each follows one token, named by its key index, and lies in one row of storage.

    A layer reads all its rows before it writes any, so a row may be in both mappings.
    """

    read: Mapping[int, int] = field(default_factory=dict)
    write: Mapping[int, int] = field(default_factory=dict)
    storage: dict[tuple[int, str], Tensor] = field(default_factory=dict)  # (layer, kind of state) -> [rows, ...]
    rows: int = 0

    def save(self, name: tuple[int, str], rows: Tensor, states: Tensor) -> None:
        if name not in self.storage:
            self.storage[name] = states.new_empty(self.rows, *states.shape[1:])
        self.storage[name].index_copy_(0, rows, states)


class _Origin(IntEnum):
    NOTHING = 0
    SNAPSHOT = 1
    PASS = 2


class _Segment(NamedTuple):
    start: int
    length: int
    origin: _Origin
    source: int  # the row of the snapshot, or the token of this pass, that comes before it

    @property
    def last(self) -> int:
        return self.start + self.length - 1


@dataclass(frozen=True)
class _Batch:
    segments: list[_Segment]
    length: int
    sources: Tensor
    saved: Tensor  # the segments whose last states become snapshots
    saved_rows: Tensor


class Segments:
    """How the tokens of one forward pass carry their states on."""

    def __init__(self, chains: Sequence[Chain], snapshots: Snapshots, device: torch.device) -> None:
        self._snapshots = snapshots
        self._device = device
        keys = np.concatenate([path[-count:] for path, count in chains]).tolist()
        token_of = {key: token for token, key in enumerate(keys)}
        self._saved = {token_of[key]: row for key, row in snapshots.write.items()}
        self._saved_rows = self._indices(list(self._saved.values()))
        self._chains = _link(chains, token_of, snapshots.read)
        self._windows: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self._read_rows = self._indices([each.source for each in self._chains if each.origin is _Origin.SNAPSHOT])

        segments = _cut(self._chains, list(self._saved), _LONGEST.get(device.type, _LONGEST["cpu"]))
        self._batches = [self._batch(members) for members in _group(segments)]
        places = np.concatenate([_padded(batch) for batch in self._batches])
        filled = np.flatnonzero(places >= 0)
        self._gather = self._indices(places.clip(min=0))
        self._filled = to_device(places >= 0, device)[:, None]
        self._scatter = self._indices(filled[places[filled].argsort()])

    def convolve(self, layer: int, convolution: torch.nn.Conv1d, inputs: Tensor) -> Tensor:
        """A causal convolution of each channel along each token's own path. Both are [tokens, channels]."""
        reach = convolution.kernel_size[0] - 1
        if reach not in self._windows:
            gather, own, saved = map(self._indices, _windows(self._chains, list(self._saved), reach))
            self._windows[reach] = (gather, own, saved)
        gather, own, saved = self._windows[reach]
        name = (layer, "inputs")
        earlier = [inputs.new_zeros(1, inputs.shape[1])]
        if len(self._read_rows):
            earlier.append(self._snapshots.storage[name].index_select(0, self._read_rows).flatten(0, 1))
        sequence = torch.cat([inputs, *earlier]).index_select(0, gather)
        if self._saved:
            self._snapshots.save(name, self._saved_rows, sequence[saved])
        image = sequence[None, None].permute(0, 3, 1, 2)  # in two dimensions channels can stay last, with no copy
        output = conv2d(image, convolution.weight[:, :, None], convolution.bias, groups=inputs.shape[1])
        return output.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, own - reach)

    def scan(self, layer: int, kernel: Kernel, inputs: Sequence[Tensor], gates: Sequence[Tensor]) -> Tensor:
        """Run a recurrence along each token's own path. Gates, [tokens, heads], of 0 must leave its state."""
        if torch.is_grad_enabled():  # or a state, as large as the activations of many tokens, is kept for each branch
            return checkpoint(self._scan, layer, kernel, len(inputs), *inputs, *gates, use_reentrant=False)
        return self._scan(layer, kernel, len(inputs), *inputs, *gates)

    def _scan(self, layer: int, kernel: Kernel, first_gate: int, *tensors: Tensor) -> Tensor:
        padded = [each.index_select(0, self._gather) for each in tensors]
        padded[first_gate:] = [gate * self._filled for gate in padded[first_gate:]]
        sizes = [len(batch.segments) * batch.length for batch in self._batches]
        name = (layer, "state")
        state_after: dict[int, Tensor] = {}
        outputs, last_states = [], []
        for batch, *parts in zip(self._batches, *(each.split(sizes) for each in padded), strict=True):
            first = None
            if batch.segments[0].origin is _Origin.SNAPSHOT:
                first = self._snapshots.storage[name].index_select(0, batch.sources)
            elif batch.segments[0].origin is _Origin.PASS:
                first = torch.stack([state_after[each.source] for each in batch.segments])
            output, last = kernel(*(part.unflatten(0, (-1, batch.length)) for part in parts), first)
            state_after.update(zip((each.last for each in batch.segments), last.unbind(), strict=True))
            outputs.append(output.flatten(0, 1))
            last_states.append(last)
        for batch, last in zip(self._batches, last_states, strict=True):
            if len(batch.saved):
                self._snapshots.save(
                    name, batch.saved_rows, last if len(batch.saved) == len(last) else last[batch.saved]
                )
        return torch.cat(outputs).index_select(0, self._scatter)

    def _batch(self, segments: list[_Segment]) -> _Batch:
        saved = [index for index, each in enumerate(segments) if each.last in self._saved]
        return _Batch(
            segments,
            length=max(each.length for each in segments),
            sources=self._indices([each.source for each in segments]),
            saved=self._indices(saved),
            saved_rows=self._indices([self._saved[segments[index].last] for index in saved]),
        )

    def _indices(self, values: Sequence[int] | np.ndarray) -> Tensor:
        return to_device(np.asarray(values, np.int64), self._device)


def _link(chains: Sequence[Chain], token_of: Mapping[int, int], snapshots: Mapping[int, int]) -> list[_Segment]:
    """Each chain whole, with what it continues."""
    linked = []
    start = 0
    for path, count in chains:
        before = path.item(-count - 1) if len(path) > count else None
        if before is None:
            linked.append(_Segment(start, count, _Origin.NOTHING, 0))
        elif before in snapshots:
            linked.append(_Segment(start, count, _Origin.SNAPSHOT, snapshots[before]))
        else:
            linked.append(_Segment(start, count, _Origin.PASS, token_of[before]))
        start += count
    return linked


def _cut(chains: list[_Segment], saved: list[int], longest: int) -> list[_Segment]:
    """End a segment at every token whose state is wanted."""
    ends = {*saved, *(each.last for each in chains), *(each.source for each in chains if each.origin is _Origin.PASS)}
    chain_at = {each.start: each for each in chains}
    segments = []
    start = 0
    for end in sorted(ends):
        while start <= end:
            segment = chain_at.get(start) or _Segment(start, 0, _Origin.PASS, start - 1)
            segments.append(segment._replace(length=min(end + 1 - start, longest)))
            start += segments[-1].length
    return segments


def _group(segments: list[_Segment]) -> list[list[_Segment]]:
    """Batches, in an order in which they can run. Padding at most doubles a segment."""
    depth_at: dict[int, int] = {}
    batches = defaultdict(list)
    for each in segments:
        depth = depth_at[each.source] + 1 if each.origin is _Origin.PASS else 0
        depth_at[each.last] = depth
        batches[depth, each.origin, (each.length - 1).bit_length()].append(each)
    return [batches[key] for key in sorted(batches)]


def _padded(batch: _Batch) -> np.ndarray:
    """The token at each place of the batch, or -1."""
    starts, lengths = np.array([(each.start, each.length) for each in batch.segments]).T
    steps = np.arange(batch.length)
    return np.where(steps < lengths[:, None], starts[:, None] + steps, -1).ravel()


def _windows(chains: list[_Segment], saved: list[int], reach: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A sequence in which each chain follows the `reach` inputs before it on its path.

    It indexes the pass's inputs, followed by a zero, followed by those of the snapshots that are read. Also returns
    each token's place in it, and the places of the last `reach` inputs up to each saved token.
    """
    tokens = chains[-1].last + 1
    own = np.arange(tokens) + reach * np.repeat(np.arange(1, len(chains) + 1), [each.length for each in chains])
    sequence = np.full(own[-1] + 1, tokens)
    sequence[own] = np.arange(tokens)
    behind = np.arange(1 - reach, 1)
    stored = tokens + 1
    for each in chains:
        history = own[each.start] - 1 + behind
        if each.origin is _Origin.PASS:
            sequence[history] = sequence[own[each.source] + behind]
        elif each.origin is _Origin.SNAPSHOT:
            sequence[history] = np.arange(stored, stored + reach)
            stored += reach
    return sequence, own, own[saved, None] + behind
