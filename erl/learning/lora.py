"""LoRA through peft. The base weights are never written to.

This is the only file that looks inside peft's layers. Its public ways to merge an adapter and to switch one off write
to the base weights and to `requires_grad`, and its way to collect one does not gather from ZeRO-3.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from erl.config.schema import ModelConfig
from erl.learning.lora_targets import say_what_is_left_out, stacked_experts, target_settings
from erl.models.weights.shards import Tensors

_ADAPTER = "default"


class Holder(Protocol):
    """What has a model's values, as `Optimizer` does."""

    def whole(self, parameter: Tensor) -> Tensor: ...

    def gathered(self, parameters: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]: ...


def add_adapter(model: Any, config: ModelConfig, seed: int, *, announce: bool) -> Any:
    """Freeze `model` and put an adapter on the layers of `config.lora_targets`. Returns peft's config."""
    import peft

    settings = peft.LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha or 2 * config.lora_rank,
        task_type="CAUSAL_LM",
        **target_settings(model, config.lora_targets),
    )
    experts = stacked_experts(model)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        settings = peft.get_peft_model(model, settings, adapter_name=_ADAPTER).peft_config[_ADAPTER]
    model.eval()
    if announce and not config.lora_targets:
        say_what_is_left_out(model, experts_adapted=adapted_weights(model).keys() >= set(experts))
    return settings


def adapted_weights(model: Any) -> dict[str, Any]:
    """peft's layer for each weight that has an adapter, by the name that the weight had before."""
    return {
        # A layer for stacked experts or a router adapts one named parameter, and may be wrapped in another such layer.
        plain_name(f"{name}.{getattr(layer, 'parameter_name', 'weight')}"): layer
        for name, layer in model.named_modules()
        if hasattr(layer, "lora_A")
    }


def plain_name(name: str) -> str:
    """The name that a weight had before peft wrapped its layer."""
    return ".".join(part for part in name.split(".") if part != "base_layer")


@contextlib.contextmanager
def adapter_off(model: Any) -> Iterator[None]:
    """The reference model."""
    scales = {layer: layer.scaling[_ADAPTER] for layer in adapted_weights(model).values()}
    try:
        for layer in scales:
            layer.scaling[_ADAPTER] = 0.0
        yield
    finally:
        for layer, scale in scales.items():
            layer.scaling[_ADAPTER] = scale


def merged_weights(model: Any, state: Tensors, holder: Holder) -> Iterator[tuple[str, Tensor]]:
    """The tensors of `state`, whole, under their names without an adapter. An adapted one is a new tensor, W + sBA."""
    layers = adapted_weights(model)
    for wrapped_name, tensor in state:
        if ".lora_" in wrapped_name:
            continue
        name = plain_name(wrapped_name)
        whole = holder.whole(tensor)
        yield name, whole + _change(layers[name], holder) if name in layers else whole


@torch.no_grad()
def _change(layer: Any, holder: Holder) -> Tensor:
    with holder.gathered([layer.lora_A[_ADAPTER].weight, layer.lora_B[_ADAPTER].weight]):
        return layer.get_delta_weight(_ADAPTER)


def adapter_weights(model: Any, holder: Holder) -> Iterator[tuple[str, Tensor]]:
    """Under the names of peft's adapter files."""
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            yield f"base_model.model.{name.replace(f'.{_ADAPTER}.', '.')}", holder.whole(parameter)
