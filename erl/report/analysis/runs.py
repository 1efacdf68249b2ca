"""A run as the report knows it: its settings, its metrics by column, and how it ended."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from erl.config.load import read_yaml
from erl.config.schema import Config, SourceConfig
from erl.errors import InputError
from erl.report.analysis.wording import one_line, percent
from erl.runs.history import check_run, read_metrics, shareable_settings
from erl.runs.scores import success_by_step
from erl.system.given import is_unnamed
from erl.system.secrets import without_secrets

# The reason that run.json gives: a word for it, and what follows that word.
_ENDINGS = {
    "steps": ("Finished", "It ran all of its {planned:,} steps."),
    "goal": ("Finished", "Evaluation reached eval.stop_at ({goal}) at step {step:,} of at most {planned:,}."),
    "tokens": ("Finished", "It had spent train.max_tokens at step {step:,} of at most {planned:,}."),
    "seconds": ("Finished", "It had spent train.max_seconds at step {step:,} of at most {planned:,}."),
    "patience": ("Finished", "Evaluation had run out of eval.patience at step {step:,} of at most {planned:,}."),
    "solved": ("Finished", "By step {step:,} of at most {planned:,} it won so often that it had no gradient left."),
    "no_gradient": ("Failed", "It ended after step {step:,} of {planned:,}. {message}"),
    "callback": ("Finished", "A callback ended it after step {step:,} of {planned:,}."),
    "stopped": ("Stopped", "It was asked to, after step {step:,} of {planned:,}. The same command resumes."),
    "failed": ("Failed", "It ended after step {step:,} of {planned:,}. {message}"),
}
_NO_ENDING = ("Not finished", "It was at step {step:,} of {planned:,}, and is either running or was cut short.")


@dataclass(frozen=True)
class Run:
    folder: Path
    name: str
    settings: dict[str, Any]  # under dotted keys
    steps: np.ndarray  # ascending
    columns: dict[str, np.ndarray]  # a metric at each of `steps`; NaN where it was not measured
    compared: list[int]  # the steps whose evaluation may be compared with the latest
    facts: Mapping[str, Any] = field(default_factory=dict)  # of run.json

    @property
    def last_step(self) -> int:
        return int(self.steps[-1]) if len(self.steps) else 0

    def section(self, *keys: str) -> Mapping[str, Any]:
        """The object under these keys of run.json. Empty if there is none."""
        found = self.facts
        for key in keys:
            inner = found.get(key)
            found = inner if isinstance(inner, Mapping) else {}
        return found

    def measured(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """The steps at which a metric is finite, and its values there."""
        values = self.columns.get(key, np.full(len(self.steps), np.nan))
        finite = np.isfinite(values)
        return self.steps[finite], values[finite]

    def scores(self, key: str = "eval/success") -> tuple[np.ndarray, np.ndarray]:
        """As `measured`, of the evaluations that may be compared with the latest."""
        steps, values = self.measured(key)
        kept = np.isin(steps, self.compared)
        return steps[kept], values[kept]

    def at(self, step: int, key: str) -> float | None:
        steps, values = self.measured(key)
        return next(iter(values[steps == step].tolist()), None)

    def spent(self, *keys: str) -> np.ndarray:
        """The running total of these metrics at each of `steps`."""
        total = np.zeros(len(self.steps))
        for key in keys:
            if key in self.columns:
                total += np.nan_to_num(self.columns[key], posinf=0, neginf=0)
        return total.cumsum()


class History:
    """A run's metrics by column, to which a step is added cheaply."""

    def __init__(self, records: Iterable[Mapping[str, Any]]) -> None:
        self._steps = array("q")
        self._columns: dict[str, array[float]] = {}
        self._evaluations: list[dict[str, Any]] = []
        by_step = {record["step"]: record for record in records}
        for step in sorted(by_step):
            self.add(by_step[step])

    def add(self, record: Mapping[str, Any]) -> None:
        """The record of a later step than any so far."""
        numbers = {key: value for key, value in record.items() if _is_number(value) and key != "step"}
        for key in numbers:
            if key not in self._columns:
                self._columns[key] = array("d", [math.nan]) * len(self._steps)
        for key, column in self._columns.items():
            column.append(numbers.get(key, math.nan))
        self._steps.append(record["step"])
        if "eval/success" in numbers:
            self._evaluations.append(numbers | {"step": record["step"]})

    def as_run(self, folder: Path, name: str, settings: dict[str, Any]) -> Run:
        columns = {key: np.array(column) for key, column in self._columns.items()}
        return Run(folder, name, settings, np.array(self._steps), columns, list(success_by_step(self._evaluations)))


def load_runs(folders: Sequence[Path]) -> list[Run]:
    """Each folder once, named by as much of its path as tells it from the others."""
    distinct: dict[Path, Path] = {}
    for folder in folders:
        check_run(folder)
        distinct.setdefault(folder.resolve(), folder)
    paths = [Path(os.path.abspath(folder)) for folder in distinct.values()]
    common = os.path.commonpath([path.parent for path in paths])
    return [_load(folder, os.path.relpath(path, common)) for folder, path in zip(distinct.values(), paths, strict=True)]


def _load(folder: Path, name: str) -> Run:
    run = History(read_metrics(folder)).as_run(folder, name, _settings(folder / "config.yaml"))
    run = dataclasses.replace(run, facts=check_run(folder))
    return dataclasses.replace(run, settings=run.settings | _object_digests(run))


def _object_digests(run: Run) -> dict[str, str]:
    """A program's rows and functions have no path to tell them apart, and others must not pass for further seeds."""
    rows = {key: digest for key, digest in run.section("fingerprints").items() if is_unnamed(run.settings.get(key))}
    code = {name.partition(" of ")[2]: digest for name, digest in run.section("code").items() if is_unnamed(name)}
    return {f"{key}.digest": str(digest)[:8] for key, digest in (rows | code).items()}


def _settings(path: Path) -> dict[str, Any]:
    """Keys that are newer than the run get their defaults, or it would differ from a new run for lack of them."""
    stored = shareable_settings(read_yaml(path))
    defaults = dataclasses.asdict(Config())
    defaults["env"]["mix"] = dict.fromkeys(mixed_sources(stored), dataclasses.asdict(SourceConfig()))
    settings = shareable_settings(json.loads(json.dumps(defaults))) | stored  # with lists for tuples, as YAML has
    for key in ("train.steps", "train.tasks_per_step", "eval.stop_at"):  # which the report reckons with
        if not _is_number(settings[key] or 0):
            raise InputError(f"{path}: {key} must be a number.")
    return settings


def mixed_sources(settings: Mapping[str, Any]) -> list[str]:
    return list(dict.fromkeys(key.split(".")[2] for key in settings if key.startswith("env.mix.")))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


@dataclass(frozen=True)
class State:
    word: str
    why: str

    @property
    def finished(self) -> bool:
        return self.word == "Finished"


def state_of(run: Run) -> State:
    ending = run.section("ending")
    word, why = _ENDINGS.get(str(ending.get("reason") or _reason_by_export(run)), _NO_ENDING)
    facts = {
        "step": run.last_step,
        "planned": run.settings["train.steps"],
        "goal": percent(run.settings["eval.stop_at"] or 0),
        "message": one_line(without_secrets(str(ending.get("message") or "")), 600),
    }
    return State(word, " ".join([why.format(**facts).strip(), *_remarks(run)]))


def _reason_by_export(run: Run) -> str | None:
    """The first release recorded no ending, but exported a model only when it had finished."""
    if run.facts.get("exported_step") != run.last_step:
        return None
    if run.last_step >= run.settings["train.steps"]:
        return "steps"
    goal = run.settings["eval.stop_at"]
    _, success = run.measured("eval/success")
    return "goal" if goal and len(success) and success[-1] >= goal else None


def _remarks(run: Run) -> list[str]:
    remarks = []
    parent = run.section("started_from")
    if parent:
        remarks.append(f"It branched from {parent.get('run')} after step {parent.get('step')}.")
    best = run.section("exports", "best")
    if best:
        remarks.append(f"best/ holds step {best.get('step')}.")
    return remarks
