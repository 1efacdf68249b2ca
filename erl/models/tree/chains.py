"""A prefix tree as chains: runs of tokens, each with its path from the root. Attention takes them in blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from erl.system.cuda import to_device

# Costs, counted in attention scores, that decide whether two chains share a block.
_READ_COST = 16  # of fetching one key and value
_CALL_COST = {"cpu": 1 << 13, "cuda": 1 << 20}
_ALONE_FROM = {"cpu": 128, "cuda": 512}  # queries


class Chain(NamedTuple):
    path: np.ndarray  # the key index of every token of a row, from its first
    queries: int  # how many tokens at the path's end come next in the flat sequence


@dataclass
class Block:
    chains: list[Chain]
    queries: int
    keys: np.ndarray

    def hidden(self, window: int | None, device: torch.device) -> Tensor:
        """[queries, keys]: where a query does not see a key."""
        column = np.empty(self.keys.max() + 1, np.int64)
        column[self.keys] = np.arange(len(self.keys))
        members = np.arange(len(self.chains))
        lengths = np.array([len(path) for path, _ in self.chains])
        depths = np.full((len(members), len(self.keys)), np.iinfo(np.int32).max, np.int32)  # off the path
        columns = column[np.concatenate([path for path, _ in self.chains])]
        depths[np.repeat(members, lengths), columns] = _counting(lengths)
        rows = to_device(np.repeat(members, [chain.queries for chain in self.chains]), device)
        seen = to_device(depths, device).index_select(0, rows)
        own = to_device(positions_of(self.chains).astype(np.int32), device)[:, None]
        return seen > own if window is None else (seen > own) | (seen <= own - window)


def positions_of(chains: Sequence[Chain]) -> np.ndarray:
    """Each query's, in its own row."""
    counts = np.array([chain.queries for chain in chains])
    return _counting(counts) + np.repeat([len(path) - count for path, count in chains], counts)


def _counting(lengths: np.ndarray) -> np.ndarray:
    """0, 1, ... up to each length in turn."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)


def merge_chains(chains: Sequence[Chain], size: int, device: str) -> list[Block]:
    """Join neighbouring chains until a block's masked scores cost more than beginning another block would."""
    total = sum(chain.queries for chain in chains)
    if len(chains) > 1 and total * size <= 8 * _CALL_COST[device]:
        return [Block(list(chains), total, np.unique(np.concatenate([chain.path for chain in chains])))]
    groups: list[tuple[list[Chain], list[np.ndarray]]] = []
    owner = np.full(size, -1)  # the latest group that reads each key
    queries = keys = needed = 0
    room = False
    for chain in chains:
        path, count = chain
        short = count < _ALONE_FROM[device]
        if room and short:
            unseen = path[owner[path] != len(groups)]
            masked = (queries + count) * (keys + len(unseen)) - needed - count * len(path)
            room = masked <= _CALL_COST[device] + _READ_COST * (len(path) - len(unseen))
        if not (room and short):
            groups.append(([], []))
            queries = keys = needed = 0
            unseen = path
            room = short
        owner[unseen] = len(groups)
        groups[-1][0].append(chain)
        groups[-1][1].append(unseen)
        queries += count
        keys += len(unseen)
        needed += count * len(path)
    return [Block(members, sum(each.queries for each in members), np.concatenate(parts)) for members, parts in groups]
