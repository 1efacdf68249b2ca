"""Which weights get an adapter: from `model.lora_targets` to peft's settings."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from erl.errors import InputError, suggest
from erl.models.loading import language_modules

log = logging.getLogger(__name__)

# Their fused kernel reads the weight of `out_proj` and would miss an adapter, so peft refuses one there.
_MAMBA_TYPES = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj")}  # also found by the names of their parts


def target_settings(model: Any, targets: Sequence[str]) -> dict[str, Any]:
    """Arguments for `peft.LoraConfig`."""
    layers = _linear_layers(model)
    if not targets:
        head = model.get_output_embeddings()
        every = [name for name, module in model.named_modules() if _is_linear(module) and module is not head]
        return {"target_modules": "all-linear", "exclude_modules": sorted(set(every) - set(layers)) or None}
    experts = stacked_experts(model)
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


def say_what_is_left_out(model: Any, *, experts_adapted: bool) -> None:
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


def stacked_experts(model: Any) -> list[str]:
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
