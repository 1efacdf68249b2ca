"""From logits to tokens. A request's draws depend on its seed alone, not on the batch that it is in."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from erl.sampling.protocol import Request


def draw(logits: Tensor, requests: Sequence[Request], drawn: Sequence[int]) -> tuple[list[int], list[float]]:
    """One token for each row of logits, and its log-probability. `drawn` counts each request's earlier tokens."""
    temperatures = torch.tensor([request.temperature or 1.0 for request in requests], device=logits.device)
    logprobs = (logits.float() / temperatures[:, None]).log_softmax(-1)
    probabilities = logprobs.exp()
    for row, request in enumerate(requests):
        if request.top_p < 1 or request.top_k or not request.temperature:
            _truncate(probabilities[row], request.top_k if request.temperature else 1, request.top_p)
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    uniform = torch.from_numpy(_uniform([request.seed for request in requests], drawn)).to(logits.device)
    tokens = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
    tokens.clamp_(max=logits.shape[-1] - 1)  # logits that are not finite must show up as a mismatch, not a crash
    return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()


def _truncate(probabilities: Tensor, top_k: int, top_p: float) -> None:
    kept, tokens = probabilities.topk(min(top_k or len(probabilities), len(probabilities)))
    inside = kept.cumsum(0) - kept < top_p * kept.sum()
    probabilities.zero_().index_copy_(0, tokens, kept * inside)


def _uniform(seeds: Sequence[int], counters: Sequence[int]) -> np.ndarray:
    """Numbers in [0, 1), by SplitMix64: the generator whose n-th output needs no earlier one."""
    state = np.array(seeds, np.uint64) + (np.array(counters, np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return ((state ^ (state >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53
