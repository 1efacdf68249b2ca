"""Log-probabilities of targets from hidden states, without ever holding vocabulary x tokens logits."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from erl.learning.batch import Batch
from erl.models.fast_path import LogitRule
from erl.models.kernels.casts import cast
from erl.models.kernels.fusion import Fusable
from erl.models.masks import masked
from erl.models.shape import CHUNK_LOGITS, SPAN_CHUNKS
from erl.system.cuda import to_device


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
    for span in _spans(batch, len(weight)):
        for chunk in _chunks(batch, span, linear(hidden[span], weight, bias)):
            ids[chunk.targets] = masked(rule(chunk.output), chunk.ruled_out).topk(count).indices[chunk.rows]
    return ids


class _Chunk(NamedTuple):
    """Some predictions."""

    output: Tensor  # the output layer's
    temperatures: Tensor
    ruled_out: Tensor | None
    targets: Tensor
    rows: Tensor  # the targets' in the chunk


def _heights(batch: Batch, vocabulary: int) -> tuple[int, int]:
    """The predictions in a span, and in a chunk."""
    device = "cuda" if batch.tokens.device.type == "cuda" else "cpu"
    chunk = max(1, CHUNK_LOGITS[device] // vocabulary)
    return chunk * SPAN_CHUNKS[device], chunk


def _spans(batch: Batch, vocabulary: int) -> list[slice]:
    """The predictions of each product with the output layer."""
    height, _ = _heights(batch, vocabulary)
    return [slice(start, start + height) for start in range(0, len(batch.predictors), height)]


def _chunks(batch: Batch, span: slice, output: Tensor) -> Iterator[_Chunk]:
    vocabulary = output.shape[1]
    _, height = _heights(batch, vocabulary)
    for start, part in zip(range(span.start, span.stop, height), output.split(height), strict=False):
        predictions = slice(start, start + height)
        targets = np.flatnonzero((batch.prediction >= start) & (batch.prediction < start + height))
        yield _Chunk(
            part,
            batch.temperatures[predictions],
            batch.ruled_out(predictions, vocabulary),
            to_device(targets, output.device),
            to_device(batch.prediction[targets] - start, output.device),
        )


def _multiply_into(buffer: Tensor, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The layer's output, in the buffer's first rows."""
    output = torch.mm(rows, weight.T, out=buffer[: len(rows)])
    return output if bias is None else output.add_(bias)


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """In float32."""
    if total is None:
        return (left @ right).float()
    return total.addmm_(left, right) if left.dtype == total.dtype else total.add_(left @ right)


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
        hidden, weight, bias = _cast(dtype, hidden, weight, bias)
        picked, entropy = (torch.empty(len(batch.tokens), device=hidden.device) for _ in range(2))
        spans = _spans(batch, len(weight))
        ctx.buffer = hidden.new_empty(len(hidden[spans[0]]), len(weight))
        for span in reversed(spans):  # so that the first is left for the backward pass
            output = _multiply_into(ctx.buffer, hidden[span], weight, bias)
            for part, temperatures, ruled_out, targets, rows in _chunks(batch, span, output):
                scores = logprobs_and_entropy(part, rule, temperatures, ruled_out, rows, batch.tokens[targets])
                picked[targets], entropy[targets] = scores
        ctx.set_materialize_grads(False)  # so that an entropy that is only logged costs nothing
        return picked, entropy

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, entropy_upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias = ctx.saved_tensors
        batch, rule, dtype = ctx.settings
        if upstream is None:
            upstream = torch.zeros(len(batch.tokens), device=hidden.device)
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient = None
        bias_gradient = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        hidden, weight, bias = _cast(dtype, hidden, weight, bias)
        buffer = vars(ctx).pop("buffer")
        for span in _spans(batch, len(weight)):
            gradient = _multiply_into(buffer, hidden[span], weight, bias) if span.start else buffer
            for part, temperatures, ruled_out, targets, rows in _chunks(batch, span, gradient):
                upstreams = (upstream[targets], None if entropy_upstream is None else entropy_upstream[targets])
                part[:] = output_gradient(part, rule, temperatures, ruled_out, rows, batch.tokens[targets], *upstreams)
            hidden_gradient[span] = gradient @ weight
            if ctx.needs_input_grad[1]:
                weight_gradient = _add_product(weight_gradient, gradient.T, hidden[span])
            if bias_gradient is not None:
                bias_gradient += gradient.sum(0)
        return hidden_gradient, weight_gradient, bias_gradient, None, None, None
