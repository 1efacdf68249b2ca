"""Which runs are seeds of one experiment, and how the experiments differ."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from string import digits
from typing import Any

from erl.report.analysis.runs import Run
from erl.runs.scores import DIGEST

_NAMED_RUNS = 5  # in a label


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
