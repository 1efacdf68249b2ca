"""Runs a network over samples in passes, on all ranks, whatever the split."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from erl.learning.batch import Batch, make_batch
from erl.learning.packing import Assignment, Packing, Row, assign_passes
from erl.models.kernels.fusion import fusing
from erl.models.matchers import Grammars
from erl.system.cuda import to_host
from erl.system.processes.ranks import Ranks
from erl.system.progress import report_progress
from erl.types import Sample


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
    grammars: Grammars | None = None  # for samples with constrained replies

    @torch.no_grad()
    def score(self, network: Callable[[Batch], Any], samples: Sequence[Sample]) -> list[np.ndarray]:
        """The network's first output at each sample's targets."""
        passes = []
        outputs = []
        for rows, batch, _ in self.own("scoring", self.assign(samples), samples):
            with fusing(self.fused):
                outputs.append(network(batch)[0])
            passes.append((rows, first_targets(batch)))
        own: dict[int, np.ndarray] = {}
        for (rows, firsts), output in zip(passes, to_host(outputs), strict=True):
            own |= by_sample(output, rows, firsts)
        return self.gathered(own, samples)

    def gathered(self, own: dict[int, np.ndarray], samples: Sequence[Sample]) -> list[np.ndarray]:
        """An array for every sample, from those that each rank has."""
        scored = {index: scores for part in self.ranks.gather(own) for index, scores in part.items()}
        return [scored.get(index, np.zeros(0)) for index in range(len(samples))]

    def assign(self, samples: Sequence[Sample]) -> Assignment:
        budget = self.budget
        context = self.context
        if self.long_after and any((sample.positions > self.long_after).any() for sample in samples):
            budget = max(1, budget // 2)  # a token may be read twice: with short frequencies, and with long ones
            context //= 2
        return assign_passes(samples, self.packing, budget, self.ranks.size, context)

    def own(
        self, phase: str, assignment: Assignment, samples: Sequence[Sample]
    ) -> Iterator[tuple[list[Row], Batch, bool]]:
        """This rank's passes, each with whether it is the last."""
        own = assignment.passes[self.ranks.rank :: self.ranks.size]
        for number, rows in enumerate(own, 1):
            report_progress(phase, number - 1, len(own))
            batch = make_batch(
                rows, samples, self.packing, self.ranks.device, self.long_after, self.varlen_width, self.grammars
            )
            yield rows, batch, number == len(own)


def by_sample(output: np.ndarray, rows: Sequence[Row], firsts: np.ndarray) -> dict[int, np.ndarray]:
    """An output with an entry for each target, by the index of its sample."""
    parts = np.split(output, firsts[1:])
    return dict(zip((row.index for row in rows), parts, strict=False))


def first_targets(batch: Batch) -> np.ndarray:
    """Where each sample's begin."""
    return np.cumsum([0, *(len(sample.positions) for sample in batch.samples[:-1])])
