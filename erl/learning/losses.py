"""The losses, as sums over a batch's targets. The learner divides them by the step's one token count."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from erl.config.schema import AlgorithmConfig
from erl.learning.batch import Batch
from erl.learning.divergence import divergences
from erl.learning.token_losses import LOG_RATIO_BOUND, ClippedLoss, TokenLoss, TokenLosses, token_loss_of
from erl.types import Term, Tokens

_TERMS = list(Term)


@dataclass(frozen=True)
class LossSettings:
    token_loss: TokenLoss = field(default_factory=ClippedLoss)
    max_correction: float = 2.0
    entropy_bonus: float = 0.0
    value_clip: float = 0.5

    @classmethod
    def of(cls, config: AlgorithmConfig) -> LossSettings:
        return cls(token_loss_of(config), config.max_correction, config.entropy_bonus, config.critic.clip)


@dataclass(frozen=True)
class Loss:
    total: Tensor
    sums: dict[str, Tensor]  # for metrics
    weights: Tensor  # [targets] what multiplies grad log pi, the KL penalty and the entropy bonus aside


def policy_loss(batch: Batch, settings: LossSettings, logprobs: Tensor, entropy: Tensor) -> Loss:
    samples = batch.samples
    now = logprobs.detach()

    def column_or_now(name: str) -> tuple[Tensor, Tensor]:
        present = batch.spread([getattr(sample, name) is not None for sample in samples])
        return torch.where(present, batch.column(name), now), present

    old, _ = column_or_now("old_logprobs")
    drawn, sampled = column_or_now("sampler_logprobs")
    reference, referenced = column_or_now("reference_logprobs")
    correction = torch.where(sampled, (old - drawn).exp().clamp(max=settings.max_correction), 1.0)
    tokens = _token_losses(batch, settings.token_loss, logprobs, old, correction)
    losses = tokens.losses
    teacher_sums = {}
    targets = len(now)
    if any(sample.term is Term.TEACHER for sample in samples):
        taught = batch.spread([sample.term is Term.TEACHER for sample in samples])
        kl, places = divergences(batch, logprobs)
        losses = losses.masked_fill(taught, 0.0).index_copy(0, places, batch.column("advantages")[places] * kl)
        teacher_sums = {"teacher_kl": kl.detach().sum(), "taught": now.new_tensor(len(kl))}
        targets += len(kl) - int(taught.sum())  # a token counts once, and not for each candidate

    gap = (reference - logprobs).clamp(max=LOG_RATIO_BOUND)
    k3 = torch.where(referenced, gap.expm1() - gap, 0.0)
    total = (losses + batch.spread([sample.kl for sample in samples]) * k3).sum()
    if settings.entropy_bonus:
        total = total - settings.entropy_bonus * (entropy * sampled).sum()

    terms = batch.spread([_TERMS.index(sample.term) for sample in samples])
    by_term = now.new_zeros(len(_TERMS)).index_add_(0, terms, losses.detach())
    sums = {
        "loss": total.detach(),
        **{f"loss/{term}": value for term, value in zip(_TERMS, by_term, strict=True)},
        "targets": now.new_tensor(targets),
        "sampled": sampled.sum(),
        "mismatch": ((old - drawn).abs() * sampled).sum(),
        "entropy": (entropy.detach() * sampled).sum(),
        "referenced": referenced.sum(),
        "kl": k3.detach().sum(),
        "uses_ratio": batch.spread([sample.clipped for sample in samples]).sum(),
        "clipped": tokens.clipped.sum(),
    }
    return Loss(total, sums | teacher_sums, tokens.weights)


def _token_losses(
    batch: Batch, token_loss: TokenLoss, logprobs: Tensor, old_logprobs: Tensor, correction: Tensor
) -> TokenLosses:
    """`token_loss` for the rows that RL trains, and weighted cross-entropy for the others."""
    advantages = batch.column("advantages")
    corrected = correction * advantages
    plain = TokenLosses(-corrected * logprobs, corrected, torch.zeros_like(advantages, dtype=torch.bool))
    counts = [len(sample.positions) for sample in batch.samples]
    places = np.flatnonzero(np.repeat([sample.clipped for sample in batch.samples], counts))
    if not len(places):
        return plain
    reinforced = torch.from_numpy(places).to(logprobs.device)
    lengths = [len(sample.positions) for sample in batch.samples if sample.clipped]
    rows = torch.from_numpy(np.repeat(range(len(lengths)), lengths)).to(logprobs.device)
    tokens = Tokens(logprobs[reinforced], old_logprobs[reinforced], advantages[reinforced], rows)
    own = token_loss(tokens, correction[reinforced])
    return TokenLosses(
        plain.losses.index_copy(0, reinforced, own.losses.to(logprobs.dtype)),
        plain.weights.index_copy(0, reinforced, own.weights),
        plain.clipped.index_copy(0, reinforced, own.clipped),
    )


def value_loss(batch: Batch, settings: LossSettings, values: Tensor) -> Loss:
    old = batch.column("values")
    returns = batch.column("returns")
    held = old + (values - old).clamp(-settings.value_clip, settings.value_clip)
    wanted = batch.spread([sample.returns is not None for sample in batch.samples])
    total = (0.5 * torch.maximum((values - returns) ** 2, (held - returns) ** 2) * wanted).sum()
    return Loss(total, {"loss": total.detach()}, torch.zeros_like(old))
