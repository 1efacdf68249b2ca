"""The runs of a report, and which of them are seeds of one experiment."""

from __future__ import annotations

import math
import os
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from erl.config.load import read_yaml
from erl.runs.reading import check_run, read_metrics, shareable_settings

_LABELLED_KEYS = 4


@dataclass(frozen=True)
class Run:
    folder: Path
    name: str
    settings: dict[str, Any]  # under dotted keys
    steps: np.ndarray  # ascending
    columns: dict[str, np.ndarray]  # a metric at each of `steps`; NaN where it was not measured

    def measured(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """The steps at which a metric is finite, and its values there."""
        values = self.columns.get(key, np.full(len(self.steps), np.nan))
        finite = np.isfinite(values)
        return self.steps[finite], values[finite]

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

    def as_run(self, folder: Path, name: str, settings: dict[str, Any]) -> Run:
        columns = {key: np.array(column) for key, column in self._columns.items()}
        return Run(folder, name, settings, np.array(self._steps), columns)


@dataclass(frozen=True)
class Group:
    label: str
    runs: list[Run]


def load_runs(folders: Sequence[Path]) -> list[Run]:
    """Each folder once, named by as much of its path as tells it from the others."""
    distinct: dict[Path, Path] = {}
    for folder in folders:
        check_run(folder)
        distinct.setdefault(folder.resolve(), folder)
    paths = [Path(os.path.abspath(folder)) for folder in distinct.values()]
    common = os.path.commonpath([path.parent for path in paths])
    return [_load(folder, os.path.relpath(path, common)) for folder, path in zip(distinct.values(), paths, strict=True)]


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Runs whose configs differ only in `seed`, `run.*` and `train.steps` are one group."""
    members: list[list[Run]] = []
    for run in runs:
        same = next((group for group in members if _experiment(group[0]) == _experiment(run)), None)
        if same is None:
            members.append([run])
        else:
            same.append(run)
    keys = differing_keys([group[0] for group in members])
    return [Group(_label(group, keys), group) for group in members]


def differing_keys(runs: Sequence[Run]) -> list[str]:
    experiments = [_experiment(run) for run in runs]
    keys = dict.fromkeys(key for experiment in experiments for key in experiment)
    return [key for key in keys if any(other.get(key) != experiments[0].get(key) for other in experiments)]


def setting_text(value: Any) -> str:
    """As it would be typed in an override."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return f"[{', '.join(map(setting_text, value))}]" if isinstance(value, list) else str(value)


def _experiment(run: Run) -> dict[str, Any]:
    return {
        key: value
        for key, value in run.settings.items()
        if key not in ("seed", "train.steps") and not key.startswith("run.")
    }


def _label(runs: Sequence[Run], keys: Sequence[str]) -> str:
    if not keys:
        return runs[0].name if len(runs) == 1 else "all runs"
    keys = sorted(keys, key=lambda key: not key.endswith(".name"))
    label = " ".join(f"{key}={setting_text(runs[0].settings.get(key))}" for key in keys[:_LABELLED_KEYS])
    # The keys that are left out may be the only ones that tell two groups apart.
    return label if len(keys) <= _LABELLED_KEYS else f"{label} … (as {runs[0].name})"


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _load(folder: Path, name: str) -> Run:
    history = History(read_metrics(folder))
    return history.as_run(folder, name, shareable_settings(read_yaml(folder / "config.yaml")))
