"""Scoring and updating: runs a network over samples in passes, on all ranks, whatever the split."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from erl.learning.batch import Batch, make_batch
from erl.learning.losses import Loss
from erl.learning.optimizer import Optimizer
from erl.learning.packing import Assignment, Packing, Row, assign_passes
from erl.models.kernels.fusion import fusing
from erl.system.processes.ranks import Ranks
from erl.system.progress import report_progress
from erl.types import Sample


@dataclass(frozen=True)
class Update:
    grad_norm: float  # before clipping; not finite if the step was dropped
    sums: Counter[str]  # of `Loss.sums` over all ranks
    first_weights: np.ndarray  # [samples] `Loss.weights` at each sample's first target
    total_tokens: int
    computed_tokens: int


@dataclass(frozen=True)
class Passes:
    """Every rank holds all samples, deals them out in the same way, and runs its own part."""

    ranks: Ranks
    packing: Packing
    budget: int
    long_after: int | None = None  # see `FastPath`
    context: int = 0  # the longest row that there is memory for
    varlen_width: int | None = None  # see `TreeLayout`
    fused: bool = False  # element-wise work

    @torch.no_grad()
    def score(self, network: Callable[[Batch], Any], samples: Sequence[Sample]) -> list[np.ndarray]:
        """The network's first output at each sample's targets."""
        own: dict[int, np.ndarray] = {}
        for rows, batch, _ in self._own("scoring", self._assign(samples), samples):
            with fusing(self.fused):
                scores = np.split(network(batch)[0].double().cpu().numpy(), _starts(batch)[1:])
            own.update(zip((row.index for row in rows), scores, strict=False))
        scored = {index: scores for part in self.ranks.gather(own) for index, scores in part.items()}
        return [scored.get(index, np.zeros(0)) for index in range(len(samples))]

    def update(
        self, optimizer: Optimizer, loss_of: Callable[..., Loss], samples: Sequence[Sample], tokens: int, rate: float
    ) -> Update:
        """One optimiser step on the summed loss divided by `tokens`. At least one sample must have a target."""
        assignment = self._assign(samples)
        sums: Counter[str] = Counter()
        weights = np.zeros(len(samples))
        for rows, batch, last in self._own("updating", assignment, samples):
            with fusing(self.fused):
                loss = loss_of(batch, *optimizer.forward(batch))
                optimizer.backward(loss.total / tokens, last)
            if rows:
                values = torch.stack([value.float() for value in loss.sums.values()]).tolist()
                sums.update(dict(zip(loss.sums, values, strict=True)))
                weights[[row.index for row in rows]] = loss.weights.cpu().numpy()[_starts(batch)]
        norm = optimizer.step(rate)
        parts = self.ranks.gather((sums, weights))
        sums = Counter()
        for part, _ in parts:
            sums.update(part)
        return Update(
            norm, sums, np.sum([part for _, part in parts], 0), assignment.total_tokens, assignment.computed_tokens
        )

    def _assign(self, samples: Sequence[Sample]) -> Assignment:
        budget = self.budget
        context = self.context
        if self.long_after and any((sample.positions > self.long_after).any() for sample in samples):
            budget = max(1, budget // 2)  # a token may be read twice: with short frequencies, and with long ones
            context //= 2
        return assign_passes(samples, self.packing, budget, self.ranks.size, context)

    def _own(
        self, phase: str, assignment: Assignment, samples: Sequence[Sample]
    ) -> Iterator[tuple[list[Row], Batch, bool]]:
        own = assignment.passes[self.ranks.rank :: self.ranks.size]
        for number, rows in enumerate(own, 1):
            report_progress(phase, number - 1, len(own))
            batch = make_batch(rows, samples, self.packing, self.ranks.device, self.long_after, self.varlen_width)
            yield rows, batch, number == len(own)


def _starts(batch: Batch) -> np.ndarray:
    return np.cumsum([0, *(len(sample.positions) for sample in batch.samples[:-1])])
