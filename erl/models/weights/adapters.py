"""A peft adapter as the starting point: it is merged into its base, and the result is an ordinary model."""

from __future__ import annotations

from typing import Any

from erl.errors import InputError
from erl.models.locate import model_file, read_adapter_config
from erl.models.weights.stored_names import some_of

_NAME = "default"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def merge_adapter(base: Any, path: str) -> Any:
    """`base` with the adapter at `path` in its weights. peft alone would only warn of tensors that it cannot place."""
    import peft

    stored = read_adapter_config(path)
    if stored.get("peft_type") not in list(peft.PeftType):
        raise InputError(f"model.name: the adapter_config.json of {path} has no peft_type that peft knows.")
    if not any(model_file(path, name) for name in _WEIGHTS):
        raise InputError(f"model.name: the adapter in {path} has no {_WEIGHTS[0]}.")
    try:
        settings = peft.PeftConfig.from_peft_type(**stored)
        if settings.is_prompt_learning:
            raise ValueError("it adds tokens to the prompt, and changes no weights")
        settings.inference_mode = True
        adapted = peft.PeftModel(base, settings, _NAME)
        found = adapted.load_adapter(path, _NAME, torch_device="cpu")
        if found.missing_keys or found.unexpected_keys:
            raise ValueError(_misfit(found.missing_keys, found.unexpected_keys))
        return adapted.merge_and_unload().requires_grad_(True).eval()
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:400].rstrip(".")
        raise InputError(
            f"model.name: the adapter in {path} cannot be merged into its base, {base.name_or_path}: {reason}. "
            "Correct base_model_name_or_path in its adapter_config.json, or merge it where it was trained "
            "and name the result."
        ) from error


def _misfit(missing: list[str], unexpected: list[str]) -> str:
    if unexpected:
        return f"the base has no place for {some_of(unexpected)}"
    return f"it lacks {some_of(missing)}"
