"""The DeepSpeed config: ours, with the user's JSON laid over it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from erl.config.schema import TrainConfig
from erl.errors import InputError
from erl.system.text import read_text

BUCKET_ELEMENTS = 50_000_000  # DeepSpeed's default, ten times this, costs 2 GB a buffer in float32

# What the trainer must decide itself for the gradient to be right, and the key that does it.
_OURS = {
    "optimizer": "train.learning_rate and train.weight_decay",
    "scheduler": "train.warmup_steps",
    "gradient_clipping": "train.max_grad_norm",
    **dict.fromkeys(("fp16", "bf16", "amp", "torch_autocast", "data_types"), "model.dtype"),
    **dict.fromkeys(
        (
            "train_batch_size",
            "train_micro_batch_size_per_gpu",
            "gradient_accumulation_steps",
            "managed_gradient_accumulation",
        ),
        "train.tasks_per_step and train.micro_batch_tokens",
    ),
}


def user_settings(config: TrainConfig) -> tuple[dict[str, Any], list[str]]:
    """The user's file without its "auto" values and the keys that are ours; and a warning for each of those."""
    if config.deepspeed_config is None:
        return {}, []
    path = Path(config.deepspeed_config)
    try:
        settings = json.loads(read_text(path), object_hook=lambda tree: {k: v for k, v in tree.items() if v != "auto"})
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: {error.msg}") from error
    except RecursionError:
        raise InputError(f"{path}: objects and lists are nested too deeply.") from None
    if not isinstance(settings, dict) or not isinstance(settings.setdefault("zero_optimization", {}), dict):
        raise InputError(f"{path}: expected a JSON object, with another under zero_optimization.")
    if "stage" in (zero := settings["zero_optimization"]):
        if type(stage := zero["stage"]) is not int or stage not in range(4):
            raise InputError(f"{path}: zero_optimization.stage must be 0, 1, 2 or 3, not {json.dumps(stage)}.")
        if config.zero_stage not in ("auto", stage):
            raise InputError(
                f"{path}: zero_optimization.stage is {stage}, but train.zero_stage is {config.zero_stage}."
            )
    ignored = [key for key in _OURS if settings.pop(key, None) not in (None, {}, {"enabled": False})]
    return settings, [f"{path}: `{key}` is ignored, as it follows {_OURS[key]}." for key in ignored]


def gathered_elements(elements: int) -> int:
    """How many ZeRO-3 may keep gathered for later use. Its default of a billion would be all of a smaller model."""
    return min(elements // 16, 5 * BUCKET_ELEMENTS)


def deepspeed_settings(config: TrainConfig, stage: int, trained_elements: int, elements: int) -> dict[str, Any]:
    bucket = min(BUCKET_ELEMENTS, trained_elements + 1024)
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": bucket, "allgather_bucket_size": BUCKET_ELEMENTS}
    if stage == 3:
        zero["stage3_max_reuse_distance"] = gathered_elements(elements)
        zero["stage3_max_live_parameters"] = max(gathered_elements(elements), 2 * BUCKET_ELEMENTS)
    if config.offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    user, _ = user_settings(config)
    return {
        "zero_force_ds_cpu_optimizer": False,  # torch's AdamW needs no compiler
        **user,
        "zero_optimization": zero | user.get("zero_optimization", {}),
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": config.max_grad_norm,
    }
