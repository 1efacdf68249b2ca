"""Writing a run folder. Only rank 0 does, and only while it holds the lock."""

from __future__ import annotations

import fcntl
import json
import math
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from erl import __version__
from erl.config.changes import changed_keys
from erl.config.load import read_stored_config, to_yaml
from erl.config.schema import Config
from erl.errors import InputError
from erl.runs import reading
from erl.runs.checkpoints import Checkpoint, Checkpoints
from erl.system.files import PARTIAL, flush, write_atomically

_LOCK = ".lock"


def check_resumable(config: Config, fingerprints: Mapping[str, str]) -> None:
    """Refuse a `run.dir` that holds anything but this same run."""
    folder = Path(config.run.dir)
    if not (folder / "run.json").is_file():
        ours = {_LOCK, "lost+found", *(path.name for path in folder.glob(f"run.json*{PARTIAL}"))}
        if folder.is_file() or (folder.is_dir() and {path.name for path in folder.iterdir()} - ours):
            raise InputError(f"run.dir: {folder} is neither empty nor a run folder, so it is left alone. Name another.")
        return
    stored = reading.check_run(folder)
    if not _has_trained(folder):
        return
    if changes := changed_keys(read_stored_config(folder / "config.yaml"), config):
        raise InputError(f"{folder} holds a run with other settings: {'; '.join(changes)}. For a new run, set run.dir.")
    for key, fingerprint in fingerprints.items():
        if stored["fingerprints"].get(key) != fingerprint:
            raise InputError(
                f"{key}: the data has changed since the run in {folder} began. For a new run, set run.dir."
            )


def _has_trained(folder: Path) -> bool:
    """A run that failed before its first step ended binds no one to its settings."""
    stepped = any(record["step"] for record in reading.read_metrics(folder))
    return stepped or bool(Checkpoints(folder).folders()) or (folder / "sft" / "checkpoints").exists()


class RunFolder:
    """Takes the lock, which the system releases however the process ends."""

    def __init__(self, config: Config, fingerprints: Mapping[str, str]) -> None:
        self.path = Path(config.run.dir)
        self.checkpoints = Checkpoints(self.path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = (self.path / _LOCK).open("a")
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise InputError(f"run.dir: cannot write to {self.path}: {error.strerror}.") from error
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            check_resumable(config, fingerprints)
            self.facts: dict[str, Any] = reading.check_run(self.path) if _has_trained(self.path) else {}
            self.note(**{"format": reading.FORMAT, "version": __version__, "fingerprints": fingerprints} | self.facts)
            write_atomically(self.path / "config.yaml", to_yaml(config))
        except BaseException as error:
            self.close()
            if isinstance(error, BlockingIOError):
                raise InputError(f"run.dir: another erl-train is using {self.path}.") from None
            raise

    def note(self, **facts: Any) -> None:
        """Update run.json."""
        self.facts |= facts
        write_atomically(self.path / "run.json", json.dumps(self.facts, indent=1) + "\n")

    def rewind(self) -> Checkpoint | None:
        """The checkpoint to continue from. Records newer than it, and half-written files, are dropped."""
        checkpoint = self.checkpoints.latest()
        if checkpoint is None and "exported_step" in self.facts:
            raise InputError(
                f"run.dir: {self.path} holds a finished run, but no checkpoint to go on from. To train its model "
                f"further, set model.name={self.path} and another run.dir."
            )
        last = -1 if checkpoint is None else checkpoint.step
        for name, read in (("metrics.jsonl", reading.read_metrics), ("memory.jsonl", reading.read_memory)):
            self.rewrite(name, [record for record in read(self.path) if record["step"] <= last])
        for step in reading.episode_steps(self.path):
            if step > last:
                reading.episodes_path(self.path, step).unlink()
        for leftover in (
            *self.path.glob(f"*{PARTIAL}"),
            *self.path.glob(f"*/*{PARTIAL}"),
            *self.path.glob("weights-*"),
        ):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        return checkpoint

    def rewrite(self, name: str, records: Sequence[Mapping[str, Any]]) -> None:
        write_atomically(self.path / name, _lines(records))

    def append(self, name: str, records: Sequence[Mapping[str, Any]]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write(_lines([{key: _finite(value) for key, value in record.items()} for record in records]))

    def write_episodes(self, step: int, records: Sequence[Mapping[str, Any]]) -> None:
        path = reading.episodes_path(self.path, step)
        path.parent.mkdir(exist_ok=True)
        path.write_text(_lines(records), encoding="utf-8")

    def flush_records(self) -> None:
        """Before a checkpoint, so that it is never newer than its records."""
        for name in ("metrics.jsonl", "memory.jsonl"):
            flush(self.path / name)

    def close(self) -> None:
        self._lock.close()


def _lines(records: Sequence[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
