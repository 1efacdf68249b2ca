"""The loss of each token that RL trains: the clipped one, or the user's own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from erl.config.schema import AlgorithmConfig
from erl.system.extensions import Extension
from erl.types import Tokens

LOG_RATIO_BOUND = 20.0  # keeps exp, and so the gradient, finite


@dataclass(frozen=True)
class TokenLosses:
    losses: Tensor
    weights: Tensor  # what multiplies grad log pi
    clipped: Tensor  # whether a token with an advantage lost its gradient


TokenLoss = Callable[[Tokens, Tensor], TokenLosses]  # the tensor is each token's weight pi_old / pi_sampler


@dataclass(frozen=True)
class ClippedLoss:
    low: float = 0.2
    high: float = 0.28
    sequence_ratio: bool = False

    def __call__(self, tokens: Tokens, correction: Tensor) -> TokenLosses:
        advantages = correction * tokens.advantages
        log_ratio = _sequence_log_ratio(tokens) if self.sequence_ratio else tokens.logprobs - tokens.old_logprobs
        ratio = log_ratio.clamp(-LOG_RATIO_BOUND, LOG_RATIO_BOUND).exp()
        bounded = ratio.detach().clamp(1 - self.low, 1 + self.high)
        clipped = bounded * advantages < ratio.detach() * advantages
        losses = -advantages * torch.where(clipped, bounded, ratio)
        return TokenLosses(losses, advantages * ratio.detach() * ~clipped, clipped)


@dataclass(frozen=True)
class UsersLoss:
    function: Extension

    def __call__(self, tokens: Tokens, correction: Tensor) -> TokenLosses:
        losses = self.function(tokens)
        if not isinstance(losses, Tensor) or losses.shape != tokens.logprobs.shape:
            raise self.function.misuse("must return a tensor with one loss for each token, and not their sum or mean")
        if not losses.requires_grad:
            raise self.function.misuse("gives a loss that has no gradient: compute it from tokens.logprobs")
        (gradient,) = torch.autograd.grad(losses.sum(), tokens.logprobs, retain_graph=True)
        return TokenLosses(correction * losses, correction * -gradient, (gradient == 0) & (tokens.advantages != 0))


def token_loss_of(config: AlgorithmConfig) -> TokenLoss:
    if config.loss == "clipped":
        return ClippedLoss(config.clip_low, config.clip_high, config.ratio == "sequence")
    return UsersLoss(Extension("algorithm.loss", config.loss))


def _sequence_log_ratio(tokens: Tokens) -> Tensor:
    """GSPO: every token has its row's mean as the value, and its own gradient."""
    now = tokens.logprobs.detach()
    sums = torch.zeros_like(now).index_add_(0, tokens.rows, now - tokens.old_logprobs)
    counts = torch.zeros_like(now).index_add_(0, tokens.rows, torch.ones_like(now))
    return sums[tokens.rows] / counts[tokens.rows] + (tokens.logprobs - now)
