"""From `model.name` or `algorithm.teacher` to something that transformers loads. Imports no torch."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from erl.config.schema import DEMO_MODEL
from erl.errors import InputError
from erl.system.text import read_text

_CONFIG = "config.json"
_ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def locate_model(name: str) -> str:
    """A hub id, a model folder or an adapter folder. A run folder stands for the model that it trained."""
    folder = Path(name)
    if name != DEMO_MODEL and (folder / "run.json").is_file():
        if not (folder / "model").is_dir():
            raise InputError(f"model.name: the run in {folder} has no model/ yet. Resume it to its end first.")
        return str(folder / "model")
    if _is_missing_folder(name):
        raise InputError(f"model.name: no such folder: {name}")
    return name


def read_model_config(model: str) -> dict[str, Any]:
    """The language model's part of config.json, from the folder, the local cache or the hub."""
    base = base_model(model)
    config = _read_object(Path(base) / _CONFIG if Path(base).is_dir() else _config_from_hub(base))
    return {**config, **(config.get("text_config") or {})}


def check_trainable(model: str) -> None:
    """Quantised weights can be evaluated, but not trained."""
    scheme = read_model_config(model).get("quantization_config")
    if scheme:
        method = scheme.get("quant_method", "by its quantization_config")
        raise InputError(
            f"model.name: {base_model(model)} is quantised ({method}), and training needs plain weights. "
            "Name its release in bfloat16, or a copy that you have dequantised (docs/models.md)."
        )


def base_model(model: str) -> str:
    """The model that has the config and the whole weights: `model` itself, unless it is an adapter."""
    return lineage(model)[0]


def lineage(model: str) -> list[str]:
    """A whole model, and then the adapters that make `model` of it, in the order in which they apply."""
    models = [model]
    while file := _adapter_config(models[0]):
        base = _read_object(file).get("base_model_name_or_path")
        if not isinstance(base, str) or not base or base in models:
            raise InputError(f"model.name: {file} must name the adapter's base, under base_model_name_or_path.")
        if _is_missing_folder(base):
            raise InputError(f"model.name: the adapter's base, {base}, is not there. Correct the path in {file}.")
        if any((file.parent / name).exists() for name in _WEIGHTS):
            raise InputError(
                f"model.name: {models[0]} holds both a model and an adapter, which may or may not be merged into it. "
                "Move the adapter's files to a folder of their own, and name the folder that you mean."
            )
        models.insert(0, base)
    return models


def read_adapter_config(adapter: str) -> dict[str, Any]:
    """For one of the adapters in a `lineage`."""
    file = _adapter_config(adapter)
    assert file is not None
    return _read_object(file)


def model_file(model: str, name: str) -> Path | None:
    """A file that a model may have, from the folder, the local cache or the hub."""
    if Path(model).is_dir():
        path = Path(model) / name
        return path if path.is_file() else None
    try:
        return _from_hub(model, name)
    except (OSError, ValueError):
        return None


def _is_missing_folder(name: str) -> bool:
    return not Path(name).is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1)


def _adapter_config(model: str) -> Path | None:
    if Path(model).is_dir() or not _cached(model, _CONFIG):
        return model_file(model, _ADAPTER_CONFIG)
    return _cached(model, _ADAPTER_CONFIG)  # a model that has been used before needs no network


def _read_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except ValueError as error:
        raise InputError(f"model.name: {path} is not JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"model.name: {path} must hold a JSON object.")
    return content


def _config_from_hub(model: str) -> Path:
    try:
        return _from_hub(model, _CONFIG)
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"model.name: {model} is not a folder, and the hub did not supply it: {reason}") from error


def _from_hub(model: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return _cached(model, name) or Path(hf_hub_download(model, name))


def _cached(model: str, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):  # not a hub id, which the download will say
        found = try_to_load_from_cache(model, name)
        if isinstance(found, str):
            return Path(found)
    return None


def locate_teacher(name: str) -> str:
    if name == DEMO_MODEL:
        raise InputError("algorithm.teacher: the demo's model has no folder of its own. Name a run that trained it.")
    with blaming_the_teacher():
        path = locate_model(name)
        check_trainable(path)
    return path


@contextlib.contextmanager
def blaming_the_teacher() -> Iterator[None]:
    """Whatever finds or loads a model names `model.name` in its errors."""
    try:
        yield
    except InputError as error:
        raise InputError(f"algorithm.teacher: {str(error).removeprefix('model.name: ')}") from error
