"""Checkpoints: safetensors and JSON only, each with the checksums that tell whether it is whole."""

from __future__ import annotations

import json
import logging
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from erl.errors import InputError, RunError
from erl.system.files import begin_folder, discard_folder, publish_folder

log = logging.getLogger(__name__)

FORMAT = 1
_STATE = "state.json"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    memory: Any  # the memory's state


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self._root = run / "checkpoints"

    def folders(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self._root.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))

    def latest(self) -> Checkpoint | None:
        """The newest whole one. Damaged ones after it are set aside, with a warning."""
        damaged: dict[Path, str] = {}
        for folder in reversed(self.folders()):
            try:
                checkpoint = _read(folder)
            except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
                damaged[folder] = str(error)
                continue
            for bad, reason in damaged.items():
                aside = bad.with_suffix(".damaged")
                log.warning(
                    f"{bad} is damaged ({reason}). Moved it to {aside.name}; resuming from step {checkpoint.step}."
                )
                discard_folder(aside)
                bad.rename(aside)
            return checkpoint
        for bad, reason in damaged.items():
            raise RunError(f"{bad} is damaged ({reason}), and there is no whole one before it. Use another run.dir.")
        return None

    def begin(self, step: int) -> Path:
        return begin_folder(self._root / f"step-{step:06d}")

    def commit(self, partial: Path, step: int, memory: Any, keep: int) -> None:
        """Only once the new checkpoint is whole and on disk do old ones go."""
        files = {path.name: _checksum(path) for path in sorted(partial.iterdir())}
        state = {"format": FORMAT, "step": step, "memory": memory, "files": files}
        (partial / _STATE).write_text(json.dumps(state, indent=1))
        publish_folder(partial)
        for folder in self.folders()[:-keep]:
            discard_folder(folder)


def _read(folder: Path) -> Checkpoint:
    state = json.loads((folder / _STATE).read_text())
    if state["format"] > FORMAT:
        raise InputError(f"{folder} has format {state['format']}, and this erl reads up to {FORMAT}. Upgrade erl.")
    for name, expected in state["files"].items():
        if _checksum(folder / name) != expected:
            raise ValueError(f"{name} is not what was written")
    return Checkpoint(folder, state["step"], state["memory"])


def _checksum(path: Path) -> dict[str, int]:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
        return {"bytes": file.tell(), "crc32": crc}
