"""Log-probabilities of targets from hidden states, without ever holding vocabulary x tokens logits."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from erl.learning.batch import Batch
from erl.models.fast_path import LogitRule
from erl.models.kernels.casts import cast
from erl.models.kernels.fusion import Fusable
from erl.models.masks import masked
from erl.system.cuda import to_device

CHUNK_LOGITS = {"cpu": 1 << 23, "cuda": 1 << 27}  # held at a time
_KEPT_CHUNKS = 4  # whose logits the backward pass need not compute again


def target_logprobs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, batch: Batch, rule: LogitRule, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """From [predictions, width] to each target's log-probability, and the entropy there."""
    return _ChunkedHead.apply(hidden, weight, bias, batch, rule, dtype)


def likeliest_tokens(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, batch: Batch, rule: LogitRule, dtype: torch.dtype, count: int
) -> Tensor:
    """From [predictions, width] to [targets, count] ids."""
    hidden, weight, bias = _cast(dtype, hidden, weight, bias)
    ids = batch.tokens.new_empty(len(batch.tokens), count)
    for span, targets, rows in _chunks(batch, len(weight)):
        logits = masked(rule(linear(hidden[span], weight, bias)), batch.ruled_out(span, len(weight)))
        ids[targets] = logits.topk(count).indices[rows]
    return ids


def _chunks(batch: Batch, vocabulary: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each chunk's predictions, its targets, and their rows in it."""
    device = batch.tokens.device
    height = max(1, CHUNK_LOGITS.get(device.type, CHUNK_LOGITS["cpu"]) // vocabulary)
    for start in range(0, len(batch.predictors), height):
        targets = np.flatnonzero((batch.prediction >= start) & (batch.prediction < start + height))
        rows = batch.prediction[targets] - start
        yield slice(start, start + height), to_device(targets, device), to_device(rows, device)


def _entropy_gradient(logits: Tensor) -> Tensor:
    """-p (log p + H)"""
    logprobs = logits.log_softmax(-1)
    probabilities = logits.softmax(-1)
    entropy = -(probabilities * logprobs).sum(-1, keepdim=True)
    return logprobs.add_(entropy).mul_(probabilities).neg_()


def _cast(
    dtype: torch.dtype, hidden: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    return hidden.to(dtype), cast(weight, dtype), None if bias is None else bias.to(dtype)


@Fusable
def logprobs_and_entropy(
    output: Tensor, rule: LogitRule, temperatures: Tensor, ruled_out: Tensor | None, rows: Tensor, tokens: Tensor
) -> tuple[Tensor, Tensor]:
    """For each target, from the output layer's result. `rows` are the targets' in that."""
    tempered = masked(rule(output) / temperatures[:, None], ruled_out)
    logprobs = tempered.log_softmax(-1)
    probabilities = tempered.softmax(-1)  # on a CPU, `exp` takes seven times as long where it underflows
    return logprobs[rows, tokens], -probabilities.mul_(logprobs).sum(-1)[rows]


@Fusable
def output_gradient(
    output: Tensor,
    rule: LogitRule,
    temperatures: Tensor,
    ruled_out: Tensor | None,
    rows: Tensor,
    tokens: Tensor,
    upstream: Tensor,
    entropy_upstream: Tensor | None,
) -> Tensor:
    """The backward pass of `logprobs_and_entropy`."""
    logits = rule(output)
    tempered = masked(logits / temperatures[:, None], ruled_out)
    slopes = rule.scale / temperatures[rows]
    pull = upstream * slopes
    gradient = tempered.softmax(-1)
    gradient *= -torch.zeros_like(temperatures).index_add_(0, rows, pull)[:, None]
    gradient.view(-1).index_add_(0, rows * output.shape[1] + tokens, pull)
    if entropy_upstream is not None:
        entropy_pull = torch.zeros_like(temperatures).index_add_(0, rows, entropy_upstream * slopes)
        gradient += _entropy_gradient(tempered) * entropy_pull[:, None]
    if rule.cap is not None:
        gradient *= 1 - (logits / rule.cap) ** 2
    return gradient.to(output.dtype)


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, batch: Batch, rule: LogitRule, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.settings = (batch, rule, dtype)
        ctx.kept = []
        hidden, weight, bias = _cast(dtype, hidden, weight, bias)
        picked, entropy = (torch.empty(len(batch.tokens), device=hidden.device) for _ in range(2))
        for span, targets, rows in _chunks(batch, len(weight)):
            output = linear(hidden[span], weight, bias)
            ruled_out = batch.ruled_out(span, len(weight))
            scores = logprobs_and_entropy(
                output, rule, batch.temperatures[span], ruled_out, rows, batch.tokens[targets]
            )
            picked[targets], entropy[targets] = scores
            if len(ctx.kept) < _KEPT_CHUNKS and any(ctx.needs_input_grad):
                ctx.kept.append(output)
        ctx.set_materialize_grads(False)  # so that an entropy that is only logged costs nothing
        return picked, entropy

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, entropy_upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias = ctx.saved_tensors
        batch, rule, dtype = ctx.settings
        if upstream is None:
            upstream = torch.zeros(len(batch.tokens), device=hidden.device)
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        bias_gradient = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        hidden, weight, bias = _cast(dtype, hidden, weight, bias)
        for span, targets, rows in _chunks(batch, len(weight)):
            output = ctx.kept.pop(0) if ctx.kept else linear(hidden[span], weight, bias)
            upstreams = (upstream[targets], None if entropy_upstream is None else entropy_upstream[targets])
            ruled_out = batch.ruled_out(span, len(weight))
            gradient = output_gradient(
                output, rule, batch.temperatures[span], ruled_out, rows, batch.tokens[targets], *upstreams
            )
            hidden_gradient[span] = gradient @ weight
            if weight_gradient is not None and weight_gradient.dtype == dtype:
                weight_gradient.addmm_(gradient.T, hidden[span])
            elif weight_gradient is not None:
                weight_gradient += gradient.T @ hidden[span]
            if bias_gradient is not None:
                bias_gradient += gradient.sum(0)
        return hidden_gradient, weight_gradient, bias_gradient, None, None, None
