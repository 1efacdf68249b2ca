"""LoRA through peft. The base weights are never written to.

This is the only file that looks inside peft's layers. Its public ways to merge an adapter and to switch one off write
to the base weights and to `requires_grad`, and its way to collect one does not gather from ZeRO-3.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from erl.config.schema import ModelConfig
from erl.errors import InputError, suggest
from erl.models.loading import language_modules
from erl.models.weights.rounding import rounded_without_bias
from erl.models.weights.shards import LowRank, Tensors

log = logging.getLogger(__name__)

_ADAPTER = "default"


# Their fused kernel reads the weight of `out_proj` and would miss an adapter, so peft refuses one there.
_MAMBA_TYPES = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj")}  # also found by the names of their parts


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
        **_target_settings(model, config.lora_targets),
    )
    experts = _stacked_experts(model)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        settings = peft.get_peft_model(model, settings, adapter_name=_ADAPTER).peft_config[_ADAPTER]
    model.eval()
    for layer in filter(_is_on_linear, adapted_weights(model).values()):
        layer.forward = functools.partial(_adapted_linear, layer)
    if announce and not config.lora_targets:
        _say_what_is_left_out(model, experts_adapted=adapted_weights(model).keys() >= set(experts))
    return settings


def _adapted_linear(layer: Any, rows: Tensor) -> Tensor:
    """peft's own widens the rows to float32, which autocast narrows again, and scales the wide output."""
    low = layer.lora_A[_ADAPTER](rows) * layer.scaling[_ADAPTER]
    return layer.base_layer(rows) + layer.lora_B[_ADAPTER](low)


def _is_on_linear(layer: Any) -> bool:
    return type(layer.base_layer) is nn.Linear


def narrow_base(model: Any, dtype: torch.dtype) -> None:
    """Store the adapted matrices in the type of the arithmetic, if that holds them exactly, as it does most models'."""
    for layer in filter(_is_on_linear, adapted_weights(model).values()):
        weight = layer.base_layer.weight
        narrow = weight.data.to(dtype)
        if torch.equal(narrow.float(), weight):
            weight.data = narrow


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


def base_weights(state: Tensors, holder: Holder) -> Iterator[tuple[str, Tensor]]:
    """The tensors of `state` that are no adapter's, whole, under the names that they had without one."""
    return ((plain_name(name), holder.whole(tensor)) for name, tensor in state if ".lora_" not in name)


def merged_weights(model: Any, state: Tensors, holder: Holder, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """The same, but that an adapted one is a new tensor, W + sBA, which arithmetic in `dtype` will not round away."""
    layers = adapted_weights(model)
    for name, whole in base_weights(state, holder):
        if name in layers:
            yield name, rounded_without_bias(whole + _change(layers[name], holder), dtype)
        else:
            yield name, whole


@torch.no_grad()
def _change(layer: Any, holder: Holder) -> Tensor:
    with holder.gathered([layer.lora_A[_ADAPTER].weight, layer.lora_B[_ADAPTER].weight]):
        return layer.get_delta_weight(_ADAPTER)


def low_rank_changes(model: Any, holder: Holder) -> dict[str, LowRank] | None:
    """None if there is no adapter, or if it is also on stacked experts or another kind of layer."""
    layers = adapted_weights(model)
    if not layers or not all(map(_is_on_linear, layers.values())):
        return None
    return {
        name: LowRank(
            holder.whole(layer.lora_A[_ADAPTER].weight),
            holder.whole(layer.lora_B[_ADAPTER].weight) * layer.scaling[_ADAPTER],
        )
        for name, layer in layers.items()
    }


def adapter_weights(model: Any, holder: Holder) -> Iterator[tuple[str, Tensor]]:
    """Under the names of peft's adapter files."""
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            yield f"base_model.model.{name.replace(f'.{_ADAPTER}.', '.')}", holder.whole(parameter)


def _target_settings(model: Any, targets: Sequence[str]) -> dict[str, Any]:
    """Arguments for `peft.LoraConfig`."""
    layers = _linear_layers(model)
    if not targets:
        head = model.get_output_embeddings()
        every = [name for name, module in model.named_modules() if _is_linear(module) and module is not head]
        return {"target_modules": "all-linear", "exclude_modules": sorted(set(every) - set(layers)) or None}
    experts = _stacked_experts(model)
    names = [*layers, *experts]
    for target in targets:
        if not any(_matches(target, name) for name in names):
            parts = sorted({part for name in names for part in name.split(".") if not part.isdigit()})
            raise InputError(
                f"model.lora_targets: no layer that can take an adapter is named {target}. {suggest(target, parts)}"
            )
    chosen = {name for name in names for target in targets if _matches(target, name)}
    return {
        "target_modules": [name for name in layers if name in chosen],
        "target_parameters": [name for name in experts if name in chosen] or None,
    }


def _say_what_is_left_out(model: Any, *, experts_adapted: bool) -> None:
    """For a model with the default targets. Those take in the experts of the families that peft knows."""
    if not experts_adapted:
        log.warning("LoRA leaves this model's experts as they are. To adapt them too, set model.lora_targets=[layers].")
    if model.config.model_type in _MAMBA_TYPES:
        log.warning("LoRA leaves out_proj in this model's state-space layers as it is: their kernel would miss it.")


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D)


def _linear_layers(model: Any) -> list[str]:
    """Those of the language model that can take an adapter."""
    head = model.get_output_embeddings()
    names = [name for name, module in language_modules(model) if _is_linear(module) and module is not head]
    if model.config.model_type in _MAMBA_TYPES:
        return [name for name in names if not name.endswith(".out_proj")]
    return names


def _stacked_experts(model: Any) -> list[str]:
    """transformers keeps a layer's experts stacked, as [experts, rows, columns]."""
    return [
        f"{prefix}.{name}"
        for prefix, module in language_modules(model)
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 3 and "experts" in prefix.split(".")
    ]


def _matches(target: str, name: str) -> bool:
    """A target is any run of a name's dotted parts, so it may name a weight or a block that holds it."""
    block, _, last = name.rpartition(".")
    spellings = [last, *_FUSED.get(last, ())]
    return any(f".{target}." in f".{block}.{spelling}." for spelling in spellings)
