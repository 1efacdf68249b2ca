"""The losses, as sums over a batch's targets. The learner divides them by the step's one token count.

A row is trained in one of three ways: by RL's token loss if it is `clipped`, by a KL if its targets are soft, and
otherwise as weighted cross-entropy. Its term only says where its loss is reported.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from erl.config.schema import AlgorithmConfig
from erl.learning.batch import Batch
from erl.system.cuda import to_device
from erl.system.user_code import Extension
from erl.types import SoftSample, Tokens

_LOG_RATIO_BOUND = 20.0  # keeps exp, and so the gradient, finite
_CISPO_CAP = 5.0
_DPPO_MOVE = 0.2  # in probability
_DPPO_PENALTY = 1e-3
LEAST_LOGPROB = -80.0  # a model may rule tokens out with -inf
_LEAST_REST = 1e-6  # below this, float32 cannot tell what the likeliest tokens leave


@dataclass(frozen=True)
class Loss:
    total: Tensor
    sums: dict[str, Tensor]  # for metrics
    weights: Tensor  # [targets] what multiplies grad log pi, the KL penalty and the entropy bonus aside


@dataclass(frozen=True)
class TokenLosses:
    losses: Tensor
    weights: Tensor  # what multiplies grad log pi
    clipped: Tensor  # whether a token with an advantage lost its gradient, or had its weight capped


def policy_loss(batch: Batch, config: AlgorithmConfig, logprobs: Tensor, entropy: Tensor) -> Loss:
    samples = batch.samples
    now = logprobs.detach()

    def column_or_now(name: str) -> tuple[Tensor, Tensor]:
        present = batch.spread([getattr(sample, name) is not None for sample in samples])
        return torch.where(present, batch.column(name), now), present

    old, _ = column_or_now("old_logprobs")
    drawn, sampled = column_or_now("sampler_logprobs")
    reference, referenced = column_or_now("reference_logprobs")
    tokens = _token_losses(batch, config, logprobs, old, torch.where(sampled, drawn, old))
    losses, soft_sums = _with_divergences(batch, logprobs, tokens.losses)

    gap = (reference - logprobs).clamp(max=_LOG_RATIO_BOUND)
    k3 = torch.where(referenced, gap.expm1() - gap, 0.0)
    total = (losses + batch.spread([sample.kl for sample in samples]) * k3).sum()
    if config.entropy_bonus:
        total = total - config.entropy_bonus * (entropy * sampled).sum()

    terms, places = np.unique([sample.term for sample in samples], return_inverse=True)
    by_term = now.new_zeros(len(terms)).index_add_(0, batch.spread(places.tolist()), losses.detach())
    sums = {
        "loss": total.detach(),
        **{f"loss/{term}": value for term, value in zip(terms, by_term, strict=True)},
        "targets": now.new_full((), sum(len(np.unique(sample.positions)) for sample in samples)),
        "sampled": sampled.sum(),
        "mismatch": ((old - drawn).abs() * sampled).sum(),
        "entropy": (entropy.detach() * sampled).sum(),
        "referenced": referenced.sum(),
        "kl": k3.detach().sum(),
        "uses_ratio": batch.spread([sample.clipped for sample in samples]).sum(),
        "clipped": tokens.clipped.sum(),
    }
    return Loss(total, sums | soft_sums, tokens.weights)


def value_loss(batch: Batch, config: AlgorithmConfig, values: Tensor) -> Loss:
    old = batch.column("values")
    returns = batch.column("returns")
    held = old + (values - old).clamp(-config.critic.clip, config.critic.clip)
    wanted = batch.spread([sample.returns is not None for sample in batch.samples])
    total = (0.5 * torch.maximum((values - returns) ** 2, (held - returns) ** 2) * wanted).sum()
    return Loss(total, {"loss": total.detach()}, torch.zeros_like(old))


def clipped_loss(tokens: Tokens, drawn: Tensor, config: AlgorithmConfig) -> TokenLosses:
    """`drawn` is each token's log-probability under the sampler."""
    advantages = _correction(tokens.old_logprobs, drawn, config) * tokens.advantages
    log_ratio = _sequence_log_ratio(tokens) if config.ratio == "sequence" else tokens.logprobs - tokens.old_logprobs
    ratio = log_ratio.clamp(-_LOG_RATIO_BOUND, _LOG_RATIO_BOUND).exp()
    bounded = ratio.detach().clamp(1 - config.clip_low, 1 + config.clip_high)
    clipped = bounded * advantages < ratio.detach() * advantages
    losses = -advantages * torch.where(clipped, bounded, ratio)
    return TokenLosses(losses, advantages * ratio.detach() * ~clipped, clipped)


def cispo_loss(tokens: Tokens, drawn: Tensor, config: AlgorithmConfig) -> TokenLosses:
    """The ratio is only a capped weight, so no token loses its gradient."""
    ratio = (tokens.logprobs.detach() - drawn).exp()
    weights = ratio.clamp(max=_CISPO_CAP) * tokens.advantages
    return TokenLosses(-weights * tokens.logprobs, weights, (ratio > _CISPO_CAP) & (tokens.advantages != 0))


def dppo_loss(tokens: Tokens, drawn: Tensor, config: AlgorithmConfig) -> TokenLosses:
    """A bound on how far a probability has moved, where a bound on its ratio would hold rare tokens back."""
    log_ratio = (tokens.logprobs - drawn).clamp(-_LOG_RATIO_BOUND, _LOG_RATIO_BOUND)
    direction = tokens.advantages.sign()
    too_far = (tokens.logprobs.detach().exp() - drawn.exp()) * direction > _DPPO_MOVE
    gains = log_ratio.exp() * tokens.advantages * ~too_far
    # Alone, the penalty's gradient would be the sampler's rounding error, which Adam magnifies to a whole step.
    penalty = _DPPO_PENALTY * log_ratio.square() * direction.abs()
    return TokenLosses(penalty - gains, gains.detach(), too_far)


TOKEN_LOSSES = {"clipped": clipped_loss, "cispo": cispo_loss, "dppo": dppo_loss}  # by `algorithm.loss`


def _correction(old_logprobs: Tensor, drawn: Tensor, config: AlgorithmConfig) -> Tensor:
    """Each token's weight pi_old / pi_sampler."""
    return (old_logprobs - drawn).exp().clamp(max=config.max_correction)


def _users_loss(tokens: Tokens, drawn: Tensor, config: AlgorithmConfig) -> TokenLosses:
    function = Extension("algorithm.loss", config.loss)
    losses = function(tokens)
    if not isinstance(losses, Tensor) or losses.shape != tokens.logprobs.shape:
        raise function.misuse("must return a tensor with one loss for each token, and not their sum or mean")
    if not losses.requires_grad:
        raise function.misuse("gives a loss that has no gradient: compute it from tokens.logprobs")
    (gradient,) = torch.autograd.grad(losses.sum(), tokens.logprobs, retain_graph=True)
    correction = _correction(tokens.old_logprobs, drawn, config)
    return TokenLosses(correction * losses, correction * -gradient, (gradient == 0) & (tokens.advantages != 0))


def _sequence_log_ratio(tokens: Tokens) -> Tensor:
    """GSPO: every token has its row's mean as the value, and its own gradient."""
    now = tokens.logprobs.detach()
    sums = torch.zeros_like(now).index_add_(0, tokens.rows, now - tokens.old_logprobs)
    counts = torch.zeros_like(now).index_add_(0, tokens.rows, torch.ones_like(now))
    return sums[tokens.rows] / counts[tokens.rows] + (tokens.logprobs - now)


def _token_losses(
    batch: Batch, config: AlgorithmConfig, logprobs: Tensor, old_logprobs: Tensor, drawn: Tensor
) -> TokenLosses:
    """`algorithm.loss` for the rows that RL trains, and weighted cross-entropy for the others."""
    advantages = batch.column("advantages")
    corrected = _correction(old_logprobs, drawn, config) * advantages
    plain = TokenLosses(-corrected * logprobs, corrected, torch.zeros_like(advantages, dtype=torch.bool))
    reinforced = batch.places([sample.clipped for sample in batch.samples])
    if not len(reinforced):
        return plain
    lengths = [len(sample.positions) for sample in batch.samples if sample.clipped]
    rows = to_device(np.repeat(range(len(lengths)), lengths), logprobs.device)
    tokens = Tokens(logprobs[reinforced], old_logprobs[reinforced], advantages[reinforced], rows)
    own = TOKEN_LOSSES.get(config.loss, _users_loss)(tokens, drawn[reinforced], config)
    return TokenLosses(
        plain.losses.index_copy(0, reinforced, own.losses.to(logprobs.dtype)),
        plain.weights.index_copy(0, reinforced, own.weights),
        plain.clipped.index_copy(0, reinforced, own.clipped),
    )


def _with_divergences(batch: Batch, logprobs: Tensor, losses: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """A token with soft targets has its KL as the loss of its first candidate, and 0 for the others. With the sums."""
    soft = [sample for sample in batch.samples if isinstance(sample, SoftSample)]
    if not soft:
        return losses, {}
    places = batch.places([isinstance(sample, SoftSample) for sample in batch.samples])
    candidates = places.view(-1, soft[0].candidates.shape[1])
    goal = to_device(np.concatenate([np.asarray(sample.goal, np.float32) for sample in soft]), logprobs.device)
    kl = bucketed_kl(logprobs[candidates], goal.view_as(candidates))
    firsts = candidates[:, 0]
    losses = losses.index_fill(0, places, 0.0).index_copy(0, firsts, batch.column("advantages")[firsts] * kl)
    return losses, {"divergence": kl.detach().sum(), "soft_targets": kl.new_full((), len(kl))}


def bucketed_kl(policy: Tensor, goal: Tensor) -> Tensor:
    """KL(policy || goal) from log-probabilities of the same tokens, [..., tokens], with one bucket for the rest."""
    policy = _with_rest(policy)
    return (policy.exp() * (policy - _with_rest(goal))).sum(-1)


def _with_rest(logprobs: Tensor) -> Tensor:
    logprobs = logprobs.clamp(min=LEAST_LOGPROB)
    rest = (1 - logprobs.exp().sum(-1, keepdim=True)).clamp(min=_LEAST_REST)
    return torch.cat([logprobs, rest.log()], -1)
