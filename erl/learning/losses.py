"""The losses, as sums over a batch's targets. The learner divides them by the step's one token count."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from erl.config.schema import AlgorithmConfig
from erl.learning.batch import Batch
from erl.types import Term

_LOG_RATIO_BOUND = 20.0  # keeps exp, and so the gradient, finite
_TERMS = list(Term)


@dataclass(frozen=True)
class LossSettings:
    clip_low: float = 0.2
    clip_high: float = 0.28
    max_correction: float = 2.0
    sequence_ratio: bool = False
    value_clip: float = 0.5

    @classmethod
    def of(cls, config: AlgorithmConfig) -> LossSettings:
        return cls(
            clip_low=config.clip_low,
            clip_high=config.clip_high,
            max_correction=config.max_correction,
            sequence_ratio=config.ratio == "sequence",
            value_clip=config.critic.clip,
        )


@dataclass(frozen=True)
class Loss:
    total: Tensor
    sums: dict[str, Tensor]  # for metrics
    weights: Tensor  # [targets] what multiplies grad log pi, the KL penalty aside


def policy_loss(batch: Batch, settings: LossSettings, logprobs: Tensor, entropy: Tensor) -> Loss:
    samples, now = batch.samples, logprobs.detach()

    def column_or_now(name: str) -> tuple[Tensor, Tensor]:
        present = batch.spread([getattr(sample, name) is not None for sample in samples])
        return torch.where(present, batch.column(name), now), present

    old, _ = column_or_now("old_logprobs")
    drawn, sampled = column_or_now("sampler_logprobs")
    reference, referenced = column_or_now("reference_logprobs")
    correction = torch.where(sampled, (old - drawn).exp().clamp(max=settings.max_correction), 1.0)
    advantages = correction * batch.column("advantages")

    log_ratio = logprobs - old
    if settings.sequence_ratio:  # GSPO: every token has its row's mean as the value, and its own gradient
        row = batch.spread(range(len(samples)))
        means = now.new_zeros(len(samples)).index_add_(0, row, now - old)[row]
        log_ratio = means / batch.spread([len(sample.positions) for sample in samples]) + (logprobs - now)
    ratio = log_ratio.clamp(-_LOG_RATIO_BOUND, _LOG_RATIO_BOUND).exp()
    bounded = ratio.detach().clamp(1 - settings.clip_low, 1 + settings.clip_high)
    uses_ratio = batch.spread([sample.clipped for sample in samples])
    cut = uses_ratio & (bounded * advantages < ratio.detach() * advantages)
    losses = -advantages * torch.where(uses_ratio, torch.where(cut, bounded, ratio), logprobs)

    gap = (reference - logprobs).clamp(max=_LOG_RATIO_BOUND)
    k3 = torch.where(referenced, gap.expm1() - gap, 0.0)
    total = (losses + batch.spread([sample.kl for sample in samples]) * k3).sum()

    terms = batch.spread([_TERMS.index(sample.term) for sample in samples])
    by_term = now.new_zeros(len(_TERMS)).index_add_(0, terms, losses.detach())
    sums = {
        "loss": total.detach(),
        **{f"loss/{term}": value for term, value in zip(_TERMS, by_term, strict=True)},
        "targets": now.new_tensor(len(now)),
        "sampled": sampled.sum(),
        "mismatch": ((old - drawn).abs() * sampled).sum(),
        "entropy": (entropy * sampled).sum(),
        "referenced": referenced.sum(),
        "kl": k3.detach().sum(),
        "uses_ratio": uses_ratio.sum(),
        "clipped": cut.sum(),
    }
    return Loss(total, sums, advantages * torch.where(uses_ratio, ratio.detach() * ~cut, 1.0))


def value_loss(batch: Batch, settings: LossSettings, values: Tensor) -> Loss:
    old, returns = batch.column("values"), batch.column("returns")
    held = old + (values - old).clamp(-settings.value_clip, settings.value_clip)
    wanted = batch.spread([sample.returns is not None for sample in batch.samples])
    total = (0.5 * torch.maximum((values - returns) ** 2, (held - returns) ** 2) * wanted).sum()
    return Loss(total, {"loss": total.detach()}, torch.zeros_like(old))
