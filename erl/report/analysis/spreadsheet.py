"""The comparison of runs as CSV. docs/report.md describes the columns."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from erl.report.analysis.experiments import Group, differing_keys, setting_among
from erl.report.analysis.goals import count_reached
from erl.report.analysis.measures import COSTS, MEASURES, Measure
from erl.report.analysis.runs import Run
from erl.report.analysis.state import state_of
from erl.system.text import printable

_FORMULA = re.compile(r"\s*[=+@-]")
_NEGATIVE_NUMBER = re.compile(r"-[\d.]+(e[+-]?\d+)?")


def csv_of(groups: Sequence[Group], goal: float) -> str:
    """A row for each group, and under it a row for each of its runs."""
    keys = differing_keys([run for group in groups for run in group.runs])
    rows = []
    for group in groups:
        rows.append({"level": "group", "group": group.label, "run": ""} | _cells(group.runs, keys, goal))
        for run in group.runs:
            rows.append({"level": "run", "group": group.label, "run": run.name} | _cells([run], keys, goal))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_inert, rows[0]))
    writer.writerows(map(_inert, row.values()) for row in rows)
    return text.getvalue()


def _cells(runs: Sequence[Run], keys: Sequence[str], goal: float) -> dict[str, Any]:
    cells: dict[str, Any] = {"runs": len(runs), "finished": sum(state_of(run).finished for run in runs)}
    for measure in MEASURES:
        cells |= _estimate(measure, measure.values(runs))
    cells |= {"goal": goal, "reached": count_reached(runs, goal)}
    for cost in COSTS:
        measure = cost.to_reach(goal)
        cells |= _estimate(measure, measure.values(runs) if cells["reached"] == len(runs) else [])
    return cells | {key: setting_among(runs, key) for key in keys}


def _estimate(measure: Measure, values: Sequence[float]) -> dict[str, float | None]:
    cells: dict[str, float | None] = dict.fromkeys(measure.column + end for end in ("", "_low", "_high"))
    if values:
        estimate = measure.estimate(values)
        cells.update(zip(list(cells), [estimate.value, *(estimate.interval or ())], strict=False))
    return cells


def _inert(cell: Any) -> Any:
    """A spreadsheet would run a name that looks like a formula."""
    if isinstance(cell, float):
        return f"{cell:.12g}"
    if not isinstance(cell, str):
        return cell
    looks_like_formula = _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell)
    return printable(f"'{cell}" if looks_like_formula else cell)
