"""Every name of transformers that we use and that it does not publish, with the reason."""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

_ROTATION = "apply_rotary_pos_emb"
_RECURRENT_KERNELS = (
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "mamba2_chunk_scan",
    "mamba2_selective_state_update",
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
)


def attention_implementation(model: Any) -> str:
    """`set_attn_implementation` has no public counterpart that reads it."""
    return model.config._attn_implementation


@contextlib.contextmanager
def plain_kernels(model: Any) -> Iterator[None]:
    """For running a model on the CPU. transformers would hand its tensors to GPU kernels, if any are installed."""
    with contextlib.ExitStack() as restore:
        for source in {inspect.getmodule(kind) for kind in set(map(type, model.modules()))}:
            for name in _RECURRENT_KERNELS:
                if hasattr(source, name):
                    restore.callback(setattr, source, name, getattr(source, name))
                    setattr(source, name, inspect.unwrap(getattr(source, name)))
        yield


def recurrent_kernel(layer: Any, name: str, device: torch.device) -> Callable[..., tuple[Tensor, Tensor]]:
    """The function that the layer itself calls. Only its module has it, and only it takes a first state."""
    kernel = getattr(inspect.getmodule(type(layer)), name)
    return kernel if device.type == "cuda" else inspect.unwrap(kernel)


def rotation_of(attention: Any) -> Callable[..., Any] | None:
    """The function with which an attention layer applies the rotary embedding: a global of the layer's module."""
    forward = type(attention).forward
    if "forward" in vars(attention) or not inspect.isfunction(forward) or _ROTATION not in forward.__code__.co_names:
        return None
    return forward.__globals__.get(_ROTATION)


def forward_with_rotation(attention: Any, rotation: Callable[..., Any]) -> Callable[..., Any]:
    """The layer's own code with another such function. Replacing the global would change every model of its kind."""
    own = type(attention).forward
    names = own.__globals__ | {_ROTATION: rotation}
    forward = types.FunctionType(own.__code__, names, own.__name__, own.__defaults__, own.__closure__)
    forward.__kwdefaults__ = own.__kwdefaults__
    return types.MethodType(forward, attention)


def as_stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo the renaming and fusing of loading. The public way, `save_pretrained`, needs the whole model at once."""
    return revert_weight_conversion(model, tensors)


def save_own_code(model: Any, folder: Path, config: Any) -> None:
    """Copy the code that came with a model, which otherwise only `save_pretrained` does."""
    from transformers.dynamic_module_utils import custom_object_save

    custom_object_save(model, folder, config=config)
