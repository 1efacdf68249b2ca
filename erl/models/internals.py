"""Every name of transformers that we use and that it does not publish, with the reason."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion


def attention_implementation(model: Any) -> str:
    """`set_attn_implementation` has no public counterpart that reads it."""
    return model.config._attn_implementation


def as_stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo the renaming and fusing of loading. The public way, `save_pretrained`, needs the whole model at once."""
    return revert_weight_conversion(model, tensors)


def save_own_code(model: Any, folder: Path, config: Any) -> None:
    """Copy the code that came with a model, which otherwise only `save_pretrained` does."""
    from transformers.dynamic_module_utils import custom_object_save

    custom_object_save(model, folder, config=config)
