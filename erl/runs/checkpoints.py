"""Checkpoints: safetensors and JSON only, each with the checksums that tell whether it is whole."""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from erl.errors import InputError, RunError
from erl.runs.history import step_name, step_of
from erl.runs.ownership import Listing, checksum, is_as_written, make_room, remove_ours, set_aside
from erl.system.files import publish_folder
from erl.system.secrets import redacted

if TYPE_CHECKING:  # it needs torch
    from erl.models.weights.shards import Shard

log = logging.getLogger(__name__)

FORMAT = 2  # in 1, every stored tensor was whole; in 2, it may be in shards, in the files of several ranks
_STATE = "state.json"
_OPTIMIZERS = "optimizers.json"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    memory: Any  # the memory's state
    feed: Any = None  # the feed's state: which tasks were begun and not trained


@dataclass(frozen=True)
class Contents:
    """What a checkpoint is written from."""

    step: int
    memory: Any
    feed: Any
    shards: Mapping[str, Sequence[Shard]]  # this rank's, by the stem of their files
    records: Mapping[str, Any]  # JSON, by file name


class Damaged(Exception):
    """A checkpoint is not what was written."""


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self._root = run / "checkpoints"

    def folders(self) -> dict[int, Path]:
        """By step, oldest first. They may be damaged."""
        named = {step_of(path.name): path for path in self._root.glob("step-*")}
        steps = sorted(step for step in named if step is not None)
        return {step: named[step] for step in steps if _is_checkpoint(named[step], step)}

    def latest(self) -> Checkpoint | None:
        """The newest whole one. Damaged ones after it are set aside, with a warning."""
        damaged: dict[Path, Damaged] = {}
        for folder in reversed(self.folders().values()):
            try:
                checkpoint = read_checkpoint(folder)
            except Damaged as error:
                damaged[folder] = error
                continue
            for bad, problem in damaged.items():
                aside = set_aside(bad, "damaged")
                log.warning(f"{problem}. Moved it to {aside.name}; resuming from step {checkpoint.step}.")
            return checkpoint
        for problem in damaged.values():
            raise RunError(f"{problem}, and there is no whole one before it. Use another run.dir.")
        return None

    def folder_of(self, step: int) -> Path:
        return self._root / step_name(step)

    def commit(self, partial: Path, contents: Contents, files: Listing, keep: int) -> None:
        """Only once the new checkpoint is whole and on disk do old ones go. `files` are the shards in `partial`."""
        for name, record in contents.records.items():
            (partial / name).write_text(json.dumps(record))
            files = files | {name: checksum(partial / name)}
        memory = redacted(contents.memory)
        state = {"format": FORMAT, "step": contents.step, "memory": memory, "feed": contents.feed, "files": files}
        (partial / _STATE).write_text(json.dumps(state, indent=1))
        final = self.folder_of(contents.step)
        make_room(final, ours={}, coming=[*files, _STATE])
        publish_folder(partial, final)
        for folder in list(self.folders().values())[:-keep]:
            if not folder.is_symlink():
                with contextlib.suppress(Damaged):  # then nothing says which files are ours
                    remove_ours(folder, [*_read_state(folder)["files"], _STATE])


def read_checkpoint(folder: Path) -> Checkpoint:
    """Reads every byte, and raises `Damaged` if one is wrong."""
    state = _read_state(folder)
    for name in state["files"]:
        if not is_as_written(folder, name, state["files"]):
            raise Damaged(f"{folder} is damaged ({name} is not what was written)")
    return Checkpoint(folder, state["step"], state["memory"], state["feed"])


def read_memory_state(folder: Path) -> Any:
    """Without reading the weights."""
    return _read_state(folder)["memory"]


def has_critic(folder: Path) -> bool:
    return any(folder.glob("critic*.safetensors"))


def _read_state(folder: Path) -> dict[str, Any]:
    try:
        state = json.loads((folder / _STATE).read_text())
        if state["format"] > FORMAT:
            raise InputError(f"{folder} has format {state['format']}, and this erl reads up to {FORMAT}. Upgrade erl.")
        return {
            "step": int(state["step"]),
            "memory": state["memory"],
            "feed": state.get("feed"),
            "files": dict(state["files"]),
        }
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{folder} is damaged ({_STATE}: {error})") from error


def _is_checkpoint(folder: Path, step: int) -> bool:
    """It is none if it is a user's copy under another number, or holds only files of theirs."""
    if not ((folder / _STATE).is_file() or (folder / _OPTIMIZERS).is_file()):
        return False
    try:
        return _read_state(folder)["step"] == step
    except Damaged:
        return True
