"""LoRA through peft. The base weights are never written to."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from erl.config.schema import ModelConfig

_ADAPTER = "default"


def add_adapter(model: Any, config: ModelConfig, seed: int) -> Any:
    """Freeze `model` and put an adapter on its linear layers, the output layer aside. Returns peft's config."""
    import peft

    alpha = config.lora_alpha or 2 * config.lora_rank
    settings = peft.LoraConfig(r=config.lora_rank, lora_alpha=alpha, target_modules="all-linear", task_type="CAUSAL_LM")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        settings = peft.get_peft_model(model, settings, adapter_name=_ADAPTER).peft_config[_ADAPTER]
    model.eval()
    return settings


@contextlib.contextmanager
def adapter_off(model: Any) -> Iterator[None]:
    """The reference model. peft's own switch also changes `requires_grad`, which ZeRO must not see."""
    layers = [module for module in model.modules() if hasattr(module, "lora_A")]
    scales = [layer.scaling[_ADAPTER] for layer in layers]
    try:
        for layer in layers:
            layer.scaling[_ADAPTER] = 0.0
        yield
    finally:
        for layer, scale in zip(layers, scales, strict=True):
            layer.scaling[_ADAPTER] = scale


def merged_weights(model: Any, whole: Callable[[Tensor], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The model's weights under their names without an adapter; an adapted one is W + sBA, as a new tensor."""
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            continue
        tensor = whole(parameter)
        if name.endswith(".base_layer.weight"):
            layer = model.get_submodule(name.removesuffix(".base_layer.weight"))
            change = whole(layer.lora_B[_ADAPTER].weight) @ whole(layer.lora_A[_ADAPTER].weight)
            tensor = tensor + layer.scaling[_ADAPTER] * (change.T if layer.fan_in_fan_out else change)
        yield name.replace(".base_layer.", "."), tensor


def adapter_weights(model: Any, whole: Callable[[Tensor], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Under the names of peft's adapter files."""
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            yield f"base_model.model.{name.replace(f'.{_ADAPTER}.', '.')}", whole(parameter)
