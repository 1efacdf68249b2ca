"""How runs compare: which are seeds of one experiment, where they differ, and what a goal cost each."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from string import digits
from typing import Any

from erl.report.analysis.figures import COSTS, MEASURES, STEPS, Cost, Figure, Measure
from erl.report.analysis.runs import Run, state_of
from erl.runs.scores import DIGEST
from erl.system.text import printable

_NAMED_RUNS = 5  # in a label
_ROUND_GOALS = [percent / 100 for percent in range(5, 101, 5)]
_FORMULA = re.compile(r"\s*[=+@-]")
_NEGATIVE_NUMBER = re.compile(r"-[\d.]+(e[+-]?\d+)?")


@dataclass(frozen=True)
class Group:
    label: str
    runs: list[Run]


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Runs that began at one step, and whose configs differ only in `seed`, `run.*` and `train.steps`, are a group."""
    members: list[list[Run]] = []
    for run in runs:
        same = next((group for group in members if _experiment(group[0]) == _experiment(run)), None)
        if same is None:
            members.append([run])
        else:
            same.append(run)
    return [Group(_label([run.name for run in group]), group) for group in members]


def evaluated_apart(groups: Sequence[Group]) -> list[tuple[Group, Group]]:
    """Each group that shares no evaluation with the first, and that one. Generated tasks may differ by seed."""
    digests = [(group, {each for run in group.runs for each in run.scores(DIGEST)[1]}) for group in groups]
    known = [(group, own) for group, own in digests if own]
    return [(group, known[0][0]) for group, own in known[1:] if own.isdisjoint(known[0][1])]


def differing_keys(runs: Sequence[Run]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "run.dir")
    return [key for key in keys if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)]


def shared_settings(runs: Sequence[Run]) -> dict[str, str]:
    return {
        key: _setting_text(value)
        for key, value in runs[0].settings.items()
        if all(run.settings.get(key) == value for run in runs)
    }


def setting_among(runs: Sequence[Run], key: str) -> str:
    """The values that these runs have, each once."""
    return ", ".join(dict.fromkeys(_setting_text(run.settings.get(key)) for run in runs))


def _setting_text(value: Any) -> str:
    """As it would be typed in an override."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return f"[{', '.join(map(_setting_text, value))}]" if isinstance(value, list) else str(value)


def _experiment(run: Run) -> dict[str, Any]:
    ignored = {"seed"}
    if run.settings["train.schedule"] == "constant":  # any other stretches with the run's length
        ignored.add("train.steps")
    settings = {key: value for key, value in run.settings.items() if key not in ignored and not key.startswith("run.")}
    # Up to that step a branch's metrics are its parent's, whatever its own settings are.
    return settings | {"branched after": run.section("started_from").get("step")}


def _label(names: Sequence[str]) -> str:
    """Numbered names are put as a shell would take them: erl-{0,1,2}."""
    stem = names[0].rstrip(digits)
    more = ["…"] if len(names) > _NAMED_RUNS else []
    if len(names) > 1 and all(name != stem and name.rstrip(digits) == stem for name in names):
        numbers = [name.removeprefix(stem) for name in names[:_NAMED_RUNS]]
        return stem + "{" + ",".join(numbers + more) + "}"
    return ", ".join([*names[:_NAMED_RUNS], *more])


def default_goal(runs: Sequence[Run]) -> float:
    """The lowest `eval.stop_at`, if a run has reached it. Or the highest round goal that all have, or that any has."""
    stops = [stop for stop in _stops(runs) if count_reached(runs, stop)]
    if stops:
        return min(stops)
    by_all = [goal for goal in _ROUND_GOALS if count_reached(runs, goal) == len(runs)]
    by_any = [goal for goal in _ROUND_GOALS if count_reached(runs, goal)]
    return max(by_all or by_any, default=0.5)


def goals_on_offer(runs: Sequence[Run], chosen: float) -> list[float]:
    return sorted({*_ROUND_GOALS, *_stops(runs), chosen})


def count_reached(runs: Sequence[Run], goal: float) -> int:
    return len(STEPS.to_reach(goal).values(runs))


def costs_of(runs: Sequence[Run], goal: float) -> dict[str, Figure]:
    """For the seeds of one experiment."""
    reached = count_reached(runs, goal)
    figures = {"Reached by": Figure(f"{reached} of {len(runs)}")}
    for cost in COSTS:
        if reached == len(runs):
            figures[cost.label] = cost.to_reach(goal).across(runs)
        else:
            figures[cost.label] = Figure(f"over {cost.text(_lower_bound(cost, runs, goal))}")
    return figures


def _lower_bound(cost: Cost, runs: Sequence[Run], goal: float) -> float:
    """A mean over only the runs that got there would flatter. The others would need more than they have spent."""
    spent = [cost.to_reach(goal).values([run]) or cost.total.values([run]) or [0.0] for run in runs]
    return fmean(value for (value,) in spent)


def _stops(runs: Sequence[Run]) -> list[float]:
    return [run.settings["eval.stop_at"] for run in runs if run.settings["eval.stop_at"]]


def csv_of(groups: Sequence[Group], goal: float) -> str:
    """A row for each group, and under it a row for each of its runs. docs/formats.md describes the columns."""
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
    low, high = measure.interval(values) if len(values) > 1 else (None, None)
    mean = fmean(values) if values else None
    return {measure.column: mean, f"{measure.column}_low": low, f"{measure.column}_high": high}


def _inert(cell: Any) -> Any:
    """A spreadsheet would run a name that looks like a formula."""
    if isinstance(cell, float):
        return f"{cell:.12g}"
    if not isinstance(cell, str):
        return cell
    looks_like_formula = _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell)
    return printable(f"'{cell}" if looks_like_formula else cell)
