"""How a tensor is divided among ranks: flattened, into equal runs of elements, as ZeRO-3 does."""

from __future__ import annotations

import dataclasses
import math

from erl.models.weights.shards import Shard
from erl.system.processes.ranks import Ranks


def run_length(elements: int, ranks: Ranks) -> int:
    """The last runs are padded to it."""
    return math.ceil(elements / ranks.size)


def own_range(elements: int, ranks: Ranks) -> tuple[int, int]:
    """Where this rank's run starts and stops, without padding. It may be empty."""
    length = run_length(elements, ranks)
    return min(ranks.rank * length, elements), min((ranks.rank + 1) * length, elements)


def own_part(whole: Shard, ranks: Ranks) -> list[Shard]:
    """This rank's run of a tensor that every rank has whole, if it gets one."""
    start, stop = own_range(len(whole.values), ranks)
    return [dataclasses.replace(whole, start=start, values=whole.values[start:stop])] if start < stop else []
