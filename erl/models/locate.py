"""From `model.name` to something that transformers loads. Imports no torch."""

import json
from pathlib import Path
from typing import Any

from erl.config.schema import DEMO_MODEL
from erl.errors import InputError
from erl.system.text import read_text


def locate_model(name: str) -> str:
    """A hub id or a model folder. A run folder stands for the model that it trained."""
    folder = Path(name)
    if name != DEMO_MODEL and (folder / "run.json").is_file():
        if not (folder / "model").is_dir():
            raise InputError(f"model.name: the run in {folder} has no model/ yet. Resume it to its end first.")
        return str(folder / "model")
    if not folder.is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise InputError(f"model.name: no such folder: {name}")
    return name


def read_model_config(model: str) -> dict[str, Any]:
    """The language model's part of config.json, from the folder, the local cache or the hub."""
    path = Path(model) / "config.json" if Path(model).is_dir() else _from_hub(model)
    try:
        config = json.loads(read_text(path))
    except ValueError as error:
        raise InputError(f"model.name: {path} is not JSON: {error}") from error
    return {**config, **(config.get("text_config") or {})}


def _from_hub(model: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, "config.json")
        return Path(cached if isinstance(cached, str) else hf_hub_download(model, "config.json"))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"model.name: {model} is not a folder, and the hub did not supply it: {reason}") from error
