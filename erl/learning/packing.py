"""Deals rows out to ranks and passes. Sorting by ids puts rows that share a prefix side by side."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from erl.types import Sample

_LONG_PREFIX = 2048  # tokens; a shorter one is cheap to compute again


class Packing(Enum):
    SHARED = auto()  # one flat sequence, each distinct token once
    UNSHARED = auto()  # one flat sequence
    PADDED = auto()  # a rectangle, for models that cannot take the other two

    @classmethod
    def of(cls, *, tree: bool, share_prefixes: bool) -> Packing:
        """A model with `tree` attention takes no rectangle, and any other takes nothing else."""
        if not tree:
            return cls.PADDED
        return cls.SHARED if share_prefixes else cls.UNSHARED


@dataclass(frozen=True, slots=True)
class Row:
    index: int  # among the samples
    inputs: np.ndarray  # the ids before the last target
    shared: int  # how many of them the row before it also starts with


@dataclass(frozen=True)
class Assignment:
    passes: list[list[Row]]  # pass k is for rank k % ranks; empty passes give every rank the same number
    total_tokens: int
    computed_tokens: int


def assign_passes(samples: Sequence[Sample], packing: Packing, budget: int, ranks: int, context: int = 0) -> Assignment:
    """The fewest passes within `budget` tokens each, as even as may be. A longer row gets a pass to itself.

    A prefix that takes half the budget would hardly be shared. So for rows with such a one the pass's first row does
    not count, while the pass is no larger than a row of `context` tokens, for which there must be memory anyway.
    """
    rows = sorted_rows(samples, packing)
    if not rows:
        return Assignment([], 0, 0)
    cut = functools.partial(_cut, rows, packing, max(budget // 2, _LONG_PREFIX), context if context > budget else 0)
    count = math.ceil(len(cut(budget)) / ranks) * ranks
    if count > 1:  # the least budget that needs no more passes
        budget = bisect.bisect_left(range(budget), True, lo=1, key=lambda smaller: len(cut(smaller)) <= count)
    sized = cut(budget)
    if ranks > 1:  # under ZeRO-3 the ranks run their passes in step, and each round takes as long as its largest
        sized.sort(key=lambda each: -each[1])
    passes, sizes = zip(*sized, strict=True)
    return Assignment(
        [*passes, *([] for _ in range(count - len(passes)))], sum(len(row.inputs) for row in rows), sum(sizes)
    )


def sorted_rows(samples: Sequence[Sample], packing: Packing) -> list[Row]:
    """A row for each sample that has a target."""
    inputs = {index: each.ids[: each.positions[-1]] for index, each in enumerate(samples) if len(each.positions)}
    order = sorted(inputs, key=lambda index: (len(inputs[index]),) if packing is Packing.PADDED else inputs[index])
    rows: list[Row] = []
    for index in order:
        ids = np.array(inputs[index], np.int64)
        rows.append(Row(index, ids, _common_prefix(rows[-1].inputs, ids) if rows and packing is Packing.SHARED else 0))
    return rows


def _common_prefix(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    first = int(differs.argmax())
    return first if differs[first] else length


def _cut(rows: list[Row], packing: Packing, long_prefix: int, context: int, budget: int) -> list[tuple[list[Row], int]]:
    passes: list[tuple[list[Row], int]] = []
    members: list[Row] = []
    size = 0
    for row in rows:
        length = len(row.inputs)
        grown = (len(members) + 1) * length if packing is Packing.PADDED else size + length - row.shared
        limit = max(budget, size)
        if row.shared >= long_prefix:
            limit = max(limit, min(len(members[0].inputs) + budget, context))
        if members and grown > limit:
            passes.append((members, size))
            members = []
        size = grown if members else length
        members.append(row)
    return [*passes, (members, size)]
