"""The policy and the critic, as modules from a batch to one number for each target."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from erl.learning.batch import Batch
from erl.learning.logprobs import likeliest_tokens, target_logprobs
from erl.models.fast_path import FastPath, LogitRule
from erl.models.loading import autocast, language_modules
from erl.models.masks import masked
from erl.models.tree.attention import run_tree
from erl.models.tree.rotary import mark_long
from erl.system.cuda import to_device


class Policy(nn.Module):
    """Gives log-probabilities and entropies. Takes over `model`: its output layer then only works through this."""

    def __init__(self, model: Any, fast: FastPath, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self._dtype = dtype
        self._own_logits = fast.head is None
        if fast.head is not None:
            _chunk_inside(model.get_output_embeddings(), fast.head, dtype)

    def forward(self, batch: Batch, likeliest: int = 0) -> tuple[Tensor, ...]:
        """With `likeliest`, it gives the ids of so many tokens at each target instead."""
        with autocast(batch.ids.device, self._dtype):
            if not self._own_logits:
                return self.model.get_output_embeddings()(_hidden(self.model, batch), batch, likeliest)
            logits = self.model(**_padded_inputs(batch)).logits
        tempered = logits.flatten(0, 1)[batch.predictors].float() / batch.temperatures[:, None]
        logprobs = masked(tempered, batch.ruled_out(slice(None), logits.shape[-1])).log_softmax(-1)
        prediction = to_device(batch.prediction, logits.device)
        if likeliest:
            return (logprobs.topk(likeliest).indices[prediction],)
        finite = logprobs.clamp(min=-1e4)  # a model may rule tokens out with -inf
        return logprobs[prediction, batch.tokens], -(finite.exp() * finite).sum(-1)[prediction]


class Critic(nn.Module):
    """The value of the state before each target. It starts at 0 everywhere."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model.base_model
        self._dtype = dtype
        self.value = nn.Linear(model.get_output_embeddings().in_features, 1)
        for parameter in self.value.parameters():
            nn.init.zeros_(parameter)

    def forward(self, batch: Batch) -> tuple[Tensor]:
        with autocast(batch.ids.device, self._dtype):
            hidden = _hidden(self.model, batch)
        return (self.value(hidden.float())[:, 0].index_select(0, to_device(batch.prediction, hidden.device)),)


def recompute_layers(model: Any, count: int) -> None:
    """The first `count`, in the backward pass. Only those layers go into training mode, so dropout stays off."""
    if not (count and model.supports_gradient_checkpointing):
        return
    model.gradient_checkpointing_enable({"use_reentrant": False})
    layers = [module for _, module in language_modules(model) if isinstance(module, GradientCheckpointingLayer)]
    for layer in layers[:count]:
        layer.training = True


def _hidden(model: Any, batch: Batch) -> Tensor:
    """[predictions, width]"""
    if batch.layout is not None:
        return run_tree(model, batch.ids, batch.layout, batch.predictors, batch.long, batch.distinct_predictors)
    output = model.base_model(**_padded_inputs(batch))
    return output[0].flatten(0, 1).index_select(0, batch.predictors)


def _padded_inputs(batch: Batch) -> dict[str, Any]:
    inputs = {"input_ids": batch.ids, "attention_mask": batch.padding_mask, "use_cache": False}
    if batch.long is not None:
        inputs["position_ids"] = mark_long(torch.arange(batch.ids.shape[1], device=batch.ids.device), batch.long)
    return inputs


def _chunk_inside(head: Any, rule: LogitRule, dtype: torch.dtype) -> None:
    """Make all chunks one call of the layer: ZeRO-3 gathers its weight once a call, and ranks differ in chunks."""

    def forward(hidden: Tensor, batch: Batch, likeliest: int = 0) -> tuple[Tensor, ...]:
        if likeliest:
            return (likeliest_tokens(hidden, head.weight, head.bias, batch, rule, dtype, likeliest),)
        return target_logprobs(hidden, head.weight, head.bias, batch, rule, dtype)

    head.forward = forward
