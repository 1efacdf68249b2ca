"""The teacher's term: KL(student || teacher) over the student's likeliest tokens, and one bucket for the rest."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from erl.learning.batch import Batch
from erl.types import Term

_LEAST_LOGPROB = -80.0  # a model may rule tokens out with -inf
_LEAST_REST = 1e-6  # below this, float32 cannot tell what the likeliest tokens leave


def bucketed_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """From the log-probabilities of the same tokens, [..., tokens], to [...]."""
    student = _with_rest(student)
    return (student.exp() * (student - _with_rest(teacher))).sum(-1)


def divergences(batch: Batch, logprobs: Tensor) -> tuple[Tensor, Tensor]:
    """The KL at each token of the teacher's rows, and the place among the batch's targets of its first candidate."""
    taught = [sample.term is Term.TEACHER for sample in batch.samples]
    places = np.flatnonzero(np.repeat(taught, [len(sample.positions) for sample in batch.samples]))
    positions = batch.samples[taught.index(True)].positions
    width = np.count_nonzero(positions == positions[0])
    candidates = torch.from_numpy(places.reshape(-1, width)).to(logprobs.device)
    return bucketed_kl(logprobs[candidates], batch.column("teacher_logprobs")[candidates]), candidates[:, 0]


def _with_rest(logprobs: Tensor) -> Tensor:
    logprobs = logprobs.clamp(min=_LEAST_LOGPROB)
    rest = (1 - logprobs.exp().sum(-1, keepdim=True)).clamp(min=_LEAST_REST)
    return torch.cat([logprobs, rest.log()], -1)
