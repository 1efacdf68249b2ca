"""From logits to tokens. A request's draws depend on its seed alone, not on the batch that it is in."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from erl.sampling.protocol import Request

_BLOCK = 128  # tokens


def draw(logits: Tensor, requests: Sequence[Request], drawn: Sequence[int]) -> tuple[list[int], list[float]]:
    """One token for each row of logits, and its log-probability. `drawn` counts each request's earlier tokens."""
    temperatures = torch.tensor([request.temperature or 1.0 for request in requests], device=logits.device)
    probabilities = (logits.float() / temperatures[:, None]).softmax(-1)
    uniform = torch.from_numpy(_uniform([request.seed for request in requests], drawn)).to(logits.device)
    tokens = _quantiles(_truncated(probabilities, requests), uniform[:, None])
    tokens.clamp_(max=logits.shape[-1] - 1)  # logits that are not finite must show up as a mismatch, not a crash
    return tokens[:, 0].tolist(), probabilities.gather(1, tokens)[:, 0].log().tolist()


def _quantiles(weights: Tensor, shares: Tensor) -> Tensor:
    """Where each row's running sum passes that share of its total, [rows, 1].

    A running sum is slow to take, so one is taken over blocks of tokens, and one inside the block that is found.
    """
    if weights.shape[1] <= _BLOCK:
        return _search(weights, shares)[0]
    if weights.shape[1] % _BLOCK:
        weights = torch.nn.functional.pad(weights, (0, -weights.shape[1] % _BLOCK))
    blocks = weights.unflatten(1, (-1, _BLOCK))
    block, shares_of_block = _search(blocks.sum(-1), shares)
    inside = blocks.take_along_dim(block[..., None], 1)[:, 0]
    return block * _BLOCK + _search(inside, shares_of_block)[0]


def _search(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The index at which each row's running sum passes that share of its total, and how far into that weight."""
    sums = torch.nn.functional.pad(weights.cumsum(-1, dtype=torch.float64), (1, 0))
    goal = shares * sums[:, -1:]
    index = (torch.searchsorted(sums, goal, right=True) - 1).clamp_(0, weights.shape[1] - 1)
    before = sums.gather(1, index)
    return index, (goal - before) / (sums.gather(1, index + 1) - before)


def _truncated(probabilities: Tensor, requests: Sequence[Request]) -> Tensor:
    """With zeros outside each request's top-k and nucleus."""
    rows_by_rule = defaultdict(list)
    for row, request in enumerate(requests):
        if request.top_p < 1 or request.top_k or not request.temperature:
            rows_by_rule[request.top_k if request.temperature else 1, request.top_p].append(row)
    if not rows_by_rule:
        return probabilities
    vocabulary = probabilities.shape[1]
    truncated = probabilities.clone()
    for (top_k, top_p), rows in rows_by_rule.items():
        chosen = probabilities[rows]
        kept, tokens = chosen.topk(min(top_k or vocabulary, vocabulary))
        inside = kept.cumsum(-1) - kept < top_p * kept.sum(-1, keepdim=True)
        truncated[rows] = chosen.zero_().scatter_(1, tokens, kept * inside)
    return truncated


def _uniform(seeds: Sequence[int], counters: Sequence[int]) -> np.ndarray:
    """Numbers in [0, 1), by SplitMix64: the generator whose n-th output needs no earlier one."""
    state = np.array(seeds, np.uint64) + (np.array(counters, np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return ((state ^ (state >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53
