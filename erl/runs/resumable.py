"""Whether `run.dir` may be used: it must be empty, or hold this same run."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from erl.config.changes import changed_keys
from erl.config.load import read_stored_config
from erl.config.schema import Config
from erl.errors import InputError
from erl.runs.checkpoints import Checkpoints
from erl.runs.history import SFT_STAGE, check_run, read_metrics
from erl.system.files import PARTIAL

LOCK = ".lock"


def check_resumable(config: Config, fingerprints: Mapping[str, str]) -> None:
    folder = Path(config.run.dir)
    if not (folder / "run.json").is_file():
        if folder.is_file() or (folder.is_dir() and not all(map(_is_no_content, os.listdir(folder)))):
            raise InputError(f"run.dir: {folder} is neither empty nor a run folder, so it is left alone. Name another.")
        return
    facts = check_run(folder)
    if not has_trained(folder):
        return
    refuse_changes(read_stored_config(folder / "config.yaml"), config)
    for name, stored in facts.get("fingerprints", {}).items():  # an older run has fewer, and is held to those
        if fingerprints.get(name, stored) != stored:
            key, _, part = name.partition(":")
            raise InputError(
                f"{key}: the {part or 'data'} has changed since the run in {folder} began. For a new run, set run.dir."
            )


def refuse_changes(stored: Config, config: Config) -> None:
    changes = "; ".join(changed_keys(stored, config))
    if changes:
        raise InputError(f"{config.run.dir} holds a run with other settings: {changes}. For a new run, set run.dir.")


def has_trained(folder: Path) -> bool:
    """A run that failed before its first step ended binds no one to its settings."""
    if not (folder / "run.json").is_file():
        return False
    facts = check_run(folder)
    began = facts.get("started_from", {}).get("step", 0)
    stepped = any(record["step"] > began for record in read_metrics(folder))
    return stepped or bool(Checkpoints(folder).folders()) or has_trained(folder / SFT_STAGE)


def _is_no_content(name: str) -> bool:
    return name in (LOCK, "lost+found") or name.endswith(PARTIAL)
