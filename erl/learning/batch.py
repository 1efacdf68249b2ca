"""The tensors of one pass: the model's inputs, and a list of targets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from erl.learning.packing import Packing, Row, sorted_rows
from erl.models.masks import ruled_out, stacked
from erl.models.matchers import Grammars, Mask
from erl.models.tree.attention import TreeLayout
from erl.models.tree.chains import Chain
from erl.system.cuda import to_device
from erl.types import Sample

# Trained with no weight in an empty pass, so that a rank with less work still joins every collective.
_FILLER = Sample((0, 0), np.array([1]), 1.0)


@dataclass(frozen=True)
class Batch:
    samples: list[Sample]  # in the order of the targets
    ids: Tensor  # [tokens], or [rows, length] when padded
    layout: TreeLayout | None
    padding_mask: Tensor | None
    # Targets that follow the same tokens at the same temperature, and under the same mask, share one prediction.
    predictors: Tensor  # [predictions] index into the flattened ids, ascending
    distinct_predictors: Tensor
    temperatures: Tensor  # [predictions]
    prediction: np.ndarray  # [targets] index into the predictions
    tokens: Tensor  # [targets]
    long: Tensor | None = None  # as the ids: which of them are read with LongRoPE's long frequencies
    masks: Tensor | None = None  # the distinct ones, as `stacked` gives them; None if no target is constrained
    mask_numbers: Tensor | None = None  # [predictions] index into the masks

    def ruled_out(self, predictions: slice, vocabulary: int) -> Tensor | None:
        """[predictions, vocabulary]: the tokens that a constraint kept from being drawn."""
        if self.masks is None or self.mask_numbers is None:
            return None
        return ruled_out(self.masks[self.mask_numbers[predictions]], vocabulary)

    def column(self, name: str) -> Tensor:
        """A per-token array of the samples, as [targets]. It is 0 for a sample that has none."""
        arrays = [(getattr(sample, name), len(sample.positions)) for sample in self.samples]
        joined = np.concatenate([np.zeros(count) if array is None else array for array, count in arrays])
        return to_device(joined.astype(np.float32), self.ids.device)

    def spread(self, per_sample: Sequence[float] | Sequence[int] | Sequence[bool]) -> Tensor:
        """One value for each sample, as [targets]."""
        values = np.repeat(per_sample, [len(sample.positions) for sample in self.samples])
        return to_device(values.astype(np.float32) if values.dtype == float else values, self.ids.device)

    def places(self, per_sample: Sequence[bool]) -> Tensor:
        """Where among the targets are those of the samples that are marked."""
        marked = np.repeat(per_sample, [len(sample.positions) for sample in self.samples])
        return to_device(np.flatnonzero(marked), self.ids.device)


def make_batch(
    rows: Sequence[Row],
    samples: Sequence[Sample],
    packing: Packing,
    device: torch.device,
    long_after: int | None = None,
    varlen_width: int | None = None,
    grammars: Grammars | None = None,
) -> Batch:
    members = [samples[row.index] for row in rows] or [_FILLER]
    pieces = _pieces(members, long_after)
    short_rows = sorted_rows(pieces[: len(members)], packing)
    long_rows = [replace(row, index=len(members) + row.index) for row in sorted_rows(pieces[len(members) :], packing)]
    rows = short_rows + long_rows
    layout = mask = long = None
    if packing is Packing.PADDED:  # on the right, where no model can see it, whatever it does with masks
        lengths = np.array([len(row.inputs) for row in rows])
        filled = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(filled.shape, np.int64)
        ids[filled] = np.concatenate([row.inputs for row in rows])
        paths = list(np.arange(ids.size).reshape(ids.shape))
        mask = to_device(filled.astype(np.int64), device)
    else:
        ids, paths, chains = _flatten(rows)
        layout = TreeLayout(chains, len(ids), device, varlen_width=varlen_width)
    if long_rows:
        long = torch.arange(ids.size, device=device).view(ids.shape) >= paths[len(short_rows)].item(0)

    found = {row.index: path[pieces[row.index].positions - 1] for row, path in zip(rows, paths, strict=True)}
    before = np.concatenate([found[piece] for piece in sorted(found, key=lambda piece: (piece % len(members), piece))])
    counts = [len(sample.positions) for sample in members]
    levels, level = np.unique([sample.temperature for sample in members], return_inverse=True)
    masks, mask_number = _masks(members, grammars)
    kinds = (ids.size, len(levels), len(masks))
    kind = np.ravel_multi_index((before, np.repeat(level, counts), mask_number), kinds)
    distinct, prediction = np.unique(kind, return_inverse=True)
    predictors, level, mask_number = (np.array(each) for each in np.unravel_index(distinct, kinds))
    tokens = [token for sample in members for token in sample.targets]
    return Batch(
        members,
        to_device(ids, device),
        layout,
        mask,
        predictors=to_device(predictors, device),
        distinct_predictors=to_device(np.unique(predictors), device),
        temperatures=to_device(levels[level].astype(np.float32), device),
        prediction=prediction,
        tokens=to_device(np.array(tokens, np.int64), device),
        long=long,
        masks=stacked(masks, device) if any(masks) else None,
        mask_numbers=to_device(mask_number, device) if any(masks) else None,
    )


def _masks(samples: list[Sample], grammars: Grammars | None) -> tuple[list[Mask | None], np.ndarray]:
    """The distinct masks under which the targets were drawn, made again from their ids, and each target's number."""
    numbers: dict[Mask | None, int] = {None: 0}
    found = []
    for sample in samples:
        positions, place = np.unique(sample.positions, return_inverse=True)
        own = np.zeros(len(positions), np.int64)
        for reply in sample.constrained:
            assert grammars is not None
            span = slice(reply.start, reply.start + reply.length)
            masks = grammars.along(reply.constraint, [sample.ids[position] for position in positions[span]])
            own[span] = [numbers.setdefault(mask, len(numbers)) for mask in masks]
        found.append(own[place])
    return list(numbers), np.concatenate(found)


def _pieces(samples: list[Sample], long_after: int | None) -> list[Sample]:
    """Under LongRoPE, every sample with the targets that have a short prefix, and then every one with the others."""
    if long_after is None:
        return samples
    short = [replace(each, positions=each.positions[each.positions <= long_after]) for each in samples]
    long = [replace(each, positions=each.positions[each.positions > long_after]) for each in samples]
    return short + long


def _flatten(rows: Sequence[Row]) -> tuple[np.ndarray, list[np.ndarray], list[Chain]]:
    """The distinct tokens, each row's path through them, and the chains that attention needs."""
    paths: list[np.ndarray] = []
    pieces = []
    chains = []
    path = np.zeros(0, np.int64)
    size = 0
    for row in rows:
        new = row.inputs[row.shared :]
        path = np.concatenate([path[: len(row.inputs) - len(new)], np.arange(size, size + len(new))])
        size += len(new)
        pieces.append(new)
        paths.append(path)
        if len(new):
            chains.append(Chain(path, len(new)))
    return np.concatenate(pieces), paths, chains
