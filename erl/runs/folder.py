"""Writing a run folder. Only rank 0 does, and only while it holds the lock."""

from __future__ import annotations

import json
import logging
import math
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from erl import __version__
from erl.config.load import read_stored_config, to_yaml
from erl.config.schema import Config, command_of
from erl.errors import InputError
from erl.runs.checkpoints import Checkpoint, Checkpoints
from erl.runs.history import (
    EPISODES,
    EVALUATIONS,
    FORMAT,
    check_run,
    episode_steps,
    episodes_path,
    read_memory,
    read_metrics,
)
from erl.runs.ownership import Listing, make_room, set_aside
from erl.runs.resumable import LOCK, check_resumable, has_trained
from erl.runs.scores import DIGEST, marked_if_changed
from erl.runs.weights import our_files
from erl.system.files import PARTIAL, flush, publish_folder, write_atomically
from erl.system.secrets import redacted

log = logging.getLogger(__name__)


class RunFolder:
    """Takes the lock, which the system releases however the process ends."""

    def __init__(self, config: Config, fingerprints: Mapping[str, str]) -> None:
        self.path = Path(config.run.dir)
        self.checkpoints = Checkpoints(self.path)
        self._config = config
        self._lock = filelock.FileLock(self.path / LOCK, thread_local=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"run.dir: another erl-train is using {self.path}.") from None
        except OSError as error:
            raise InputError(f"run.dir: cannot write to {self.path}: {error.strerror}.") from error
        try:
            check_resumable(config, fingerprints)
            self.facts: dict[str, Any] = {"format": FORMAT, "version": __version__}
            if not has_trained(self.path):
                self.facts["recipe"] = command_of(config).recipe
            self.note(**{"fingerprints": fingerprints} | self._lasting_facts())
            self.mark_other_evaluations(self.path)
            write_atomically(self.path / "config.yaml", to_yaml(config))
        except BaseException:
            self.close()
            raise

    def _lasting_facts(self) -> dict[str, Any]:
        if not (self.path / "run.json").is_file():
            return {}
        facts = check_run(self.path)
        if has_trained(self.path):
            return facts
        # A best/ from before the first step is still ours to replace, but it may be of other settings: of no step.
        return {"exports": {name: entry | {"step": None} for name, entry in facts.get("exports", {}).items()}}

    def note(self, **facts: Any) -> None:
        """Update run.json."""
        self.facts |= facts
        write_atomically(self.path / "run.json", json.dumps(self.facts, indent=1) + "\n")

    def mark_other_evaluations(self, run: Path) -> None:
        """Among the metrics that were made under the stored settings of `run`."""
        metrics = read_metrics(self.path)
        if any("eval/success" in record and DIGEST not in record for record in metrics):
            stored = read_stored_config(run / "config.yaml")
            self.rewrite("metrics.jsonl", marked_if_changed(metrics, stored, self._config))

    def note_code(self, code: Mapping[str, str], step: int) -> None:
        """Name the user's files that differ from those of the last start. One that has only moved does not."""
        before = {(Path(path).name, digest) for path, digest in self.facts.get("code", {}).items()}
        names = {name for name, _ in before}
        edited = [path for path in code if Path(path).name in names and (Path(path).name, code[path]) not in before]
        if edited:
            log.warning(f"Edited since the last start: {', '.join(edited)}. The new code runs from step {step + 1} on.")
            self.note_edit(edited, step, while_running=False)
        self.note(code=code)

    def note_edit(self, files: Sequence[str], step: int, *, while_running: bool) -> None:
        edit = {"step": step, "files": files, "while_running": while_running}
        self.note(code_edits=[*self.facts.get("code_edits", []), edit])

    def set_export_aside(self, name: str) -> Path:
        """It is the user's from then on."""
        aside = set_aside(self.path / name, "kept")
        self.note(exports={other: entry for other, entry in self.facts["exports"].items() if other != name})
        return aside

    def rewind(self) -> Checkpoint | None:
        """The checkpoint to continue from. Records newer than it, and half-written files, are dropped."""
        checkpoint = self.checkpoints.latest()
        if checkpoint is None and "exported_step" in self.facts:
            raise InputError(
                f"run.dir: {self.path} holds a finished run, but no checkpoint to go on from. To train its model "
                f"further, set model.name={self.path} and another run.dir."
            )
        last = -1 if checkpoint is None else checkpoint.step
        self.copy_history(self.path, last)
        for part in (EPISODES, EVALUATIONS):
            for step in episode_steps(self.path, part):
                if step > last:
                    episodes_path(self.path, step, part).unlink()
        for leftover in (*self.path.glob(f"*{PARTIAL}"), *self.path.glob(f"checkpoints/*{PARTIAL}")):
            if leftover.is_dir():
                shutil.rmtree(leftover)
            else:
                leftover.unlink()
        return checkpoint

    def copy_history(self, run: Path, last: int) -> None:
        """Make the metrics and the memory's changes those that `run` has up to step `last`."""
        for name, read in (("metrics.jsonl", read_metrics), ("memory.jsonl", read_memory)):
            self.rewrite(name, [record for record in read(run) if record["step"] <= last])

    def publish_export(self, name: str, partial: Path, files: Listing, **facts: Any) -> None:
        """Put a filled folder in the place of the last one. At every moment run.json lists what is ours in there."""
        make_room(self.path / name, our_files(self.path, self.facts, name, files), files)
        self.note(exports=self.facts.get("exports", {}) | {name: facts | {"files": files}})
        publish_folder(partial, self.path / name)

    def rewrite(self, name: str, records: Sequence[Mapping[str, Any]]) -> None:
        write_atomically(self.path / name, _lines(redacted([_finite(record) for record in records])))

    def append(self, name: str, records: Sequence[Mapping[str, Any]]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write(_lines(redacted([_finite(record) for record in records])))

    def write_episodes(self, step: int, records: Sequence[Mapping[str, Any]], part: str = EPISODES) -> None:
        path = episodes_path(self.path, step, part)
        path.parent.mkdir(exist_ok=True)
        path.write_text(_lines(records), encoding="utf-8")

    def flush_records(self) -> None:
        """Before a checkpoint, so that it is never newer than its records."""
        for name in ("metrics.jsonl", "memory.jsonl"):
            flush(self.path / name)

    def close(self) -> None:
        self._lock.release()


def _lines(records: Sequence[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


def _finite(record: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in record.items()
    }
