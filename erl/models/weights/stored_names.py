"""Whether a checkpoint's tensors were those of its model. transformers fills any gap with random weights."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from erl.errors import InputError

log = logging.getLogger(__name__)

_WAY_OUT = "Save it again with save_pretrained, with any adapter merged, and without quantisation."


def check_loaded(path: str, model: nn.Module, report: Mapping[str, Any]) -> None:
    """`report` is what `from_pretrained` gives with `output_loading_info`."""
    kind = type(model).__name__
    unused = report["unexpected_keys"]
    if report["missing_keys"]:
        missing = some_of(report["missing_keys"])
        instead = f" It has others, {some_of(unused)}." if unused else ""
        raise InputError(f"model.name: {path} lacks weights that {kind} needs: {missing}.{instead} {_WAY_OUT}")
    if report["mismatched_keys"]:
        name, stored, needed = min(report["mismatched_keys"])
        raise InputError(
            f"model.name: {path} stores {name} with the shape {list(stored)}, but its config.json asks for "
            f"{list(needed)}. Use the config.json that was saved with these weights."
        )
    # A scale, a bias or an adapter beside a weight changes what that weight means.
    linear = tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, nn.Linear))
    if misread := [name for name in unused if name.startswith(linear)]:
        raise InputError(f"model.name: {path} has weights that {kind} would ignore: {some_of(misread)}. {_WAY_OUT}")
    if unused:
        log.warning(f"{path} has weights that {kind} does not use: {some_of(unused)}.")


def some_of(names: Collection[str]) -> str:
    first, *others = sorted(names)
    return f"{first} and {len(others)} more" if others else first
