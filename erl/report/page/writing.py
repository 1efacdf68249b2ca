"""One self-contained HTML page for one run or several."""

from __future__ import annotations

import base64
import dataclasses
import functools
import hashlib
import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2

from erl import __version__
from erl.config.schema import is_supervised
from erl.report.analysis.comparison import (
    Group,
    costs_of,
    csv_of,
    default_goal,
    differing_keys,
    evaluated_apart,
    goals_on_offer,
    group_runs,
    setting_among,
    shared_settings,
)
from erl.report.analysis.figures import summary_across, summary_of
from erl.report.analysis.findings import Finding, caveats, findings
from erl.report.analysis.runs import Run, load_runs, mixed_sources, state_of
from erl.report.page.curves import SECTIONS, Chart, charts_of, clock_of, drawn_keys, series_of
from erl.report.page.evaluations import evaluations_of
from erl.report.page.excerpts import embedded, episodes_of, memory_of
from erl.runs.history import EPISODES, EVALUATIONS, Record
from erl.system.files import write_atomically
from erl.system.secrets import redact
from erl.system.text import printable

_HERE = Path(__file__).parent
_SCRIPTS = ("page", "charts", "memory", "episodes", "changes")

# Shared among the runs, to keep the page under 20 MB.
_EPISODE_BYTES = {EPISODES: 9_000_000, EVALUATIONS: 4_000_000}
_MEMORY_BYTES = 1_000_000
_POINTS = 200_000  # of about 20 bytes
_POINTS_A_LINE = 240


def write_report(runs: Sequence[Path], output: Path) -> None:
    """Write the page for these run folders. A reader sees the old page or the new one, never a part of one."""
    write_atomically(output, page_of(load_runs(runs)))


def page_of(runs: Sequence[Run], goal: float | None = None) -> str:
    """The page opens on the cost of reaching `goal`. With none given, only an overlay has such costs."""
    groups = group_runs(runs)
    charts = charts_of(runs)
    keys = drawn_keys(charts)
    points = max(3, min(_POINTS_A_LINE, _POINTS // (len(runs) * (len(keys) + 6))))
    recorded = {run.name: _recorded(run, keys, points, len(runs)) for run in runs}
    data = {
        "charts": [_chart(chart) for chart in charts],
        "groups": [
            {"label": printable(group.label), "runs": [recorded[run.name] for run in group.runs]} for group in groups
        ],
    }
    compares_costs = goal is not None or len(runs) > 1
    template, script, style = _assets()
    page = template.render(
        title=runs[0].name if len(runs) == 1 else f"{len(runs)} runs",
        subtitle=_subtitle(runs),
        version=__version__,
        written=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        runs=runs,
        groups=groups,
        states={run.name: state_of(run) for run in runs},
        finished=[sum(state_of(run).finished for run in group.runs) for group in groups],
        summaries=[summary_of(runs[0])] if len(runs) == 1 else [summary_across(group.runs) for group in groups],
        seed_summaries={run.name: summary_across([run]) for run in runs},
        goals=_goals(groups, runs, goal or default_goal(runs)) if compares_costs else [],
        evaluated="eval/success" in keys,
        findings=_gathered_findings(runs, groups),
        sections=[name for name in SECTIONS if any(chart.section == name for chart in charts)],
        thinned_to=points if any(len(run.steps) > points for run in runs) else None,
        has_memory=any(run["memory"]["admitted"] for run in recorded.values()),
        has_changes=any(run[EVALUATIONS]["changes"] for run in recorded.values()),
        has_episodes=any(run[part]["steps"] for run in recorded.values() for part in _EPISODE_BYTES),
        differences={key: [setting_among(group.runs, key) for group in groups] for key in differing_keys(runs)},
        settings=shared_settings(runs),
        data=embedded(data),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=style,
    )
    return redact(page)  # an older run's records may hold secrets


def _recorded(run: Run, keys: Sequence[str], points: int, among: int) -> Record:
    return {
        "name": printable(run.name),
        "clock": clock_of(run, 4 * points),
        "series": {printable(key): series for key, series in series_of(run, keys, points).items()},
        "memory": memory_of(run, _MEMORY_BYTES // among),
        EPISODES: episodes_of(run, _EPISODE_BYTES[EPISODES] // among),
        EVALUATIONS: evaluations_of(run, _EPISODE_BYTES[EVALUATIONS] // among),
    }


def _chart(chart: Chart) -> Record:
    lines = [[printable(key), printable(label)] for key, label in chart.lines.items()]
    return dataclasses.asdict(chart) | {"title": printable(chart.title), "lines": lines}


def _goals(groups: Sequence[Group], runs: Sequence[Run], chosen: float) -> list[Record]:
    return [
        {
            "value": f"{goal:g}",
            "label": f"{100 * goal:g}%",
            "chosen": goal == chosen,
            "costs": [costs_of(group.runs, goal) for group in groups],
            "seed_costs": {run.name: costs_of([run], goal) for run in runs},
            "csv": base64.b64encode(csv_of(groups, goal).encode()).decode(),
        }
        for goal in goals_on_offer(runs, chosen)
    ]


def _subtitle(runs: Sequence[Run]) -> str:
    shared = shared_settings(runs)
    algorithm = shared.get("algorithm.name")
    model = shared.get("model.name", "")
    parts = {
        "algorithm": algorithm,
        "estimator": None if is_supervised(algorithm) else shared.get("algorithm.estimator"),
        "environment": ", ".join(mixed_sources(shared)) or shared.get("env.name", "").rpartition(":")[2],
        "model": Path(model).name if os.path.isabs(model) else model,
    }
    return " · ".join(f"{label} {value}" for label, value in parts.items() if value)


def _gathered_findings(runs: Sequence[Run], groups: Sequence[Group]) -> list[list[tuple[str, Finding]]]:
    """Findings of one kind together, each with its run's name; warnings first."""
    kinds: dict[str, list[tuple[str, Finding]]] = {}
    for run in runs:
        for finding in (*findings(run), *caveats(run)):
            kinds.setdefault(finding.title, []).append((run.name, finding))
    for group, other in evaluated_apart(groups):
        fact = f"was evaluated on other tasks than {other.label}, or with other sampling or code."
        finding = Finding("Scores that cannot be compared", fact, "Score them alike with erl-eval.")
        kinds.setdefault(finding.title, []).append((group.label, finding))
    return sorted(kinds.values(), key=lambda kind: not kind[0][1].warning)


@functools.cache
def _assets() -> tuple[jinja2.Template, str, str]:
    def read(name: str) -> str:
        return (_HERE / name).read_text(encoding="utf-8")

    def shown(value: Any) -> Any:
        return printable(value) if type(value) is str else value  # not Markup, which is our own

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(read),
        autoescape=True,
        finalize=shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = "\n".join(['"use strict";', *(read(f"{name}.js") for name in _SCRIPTS)])
    return environment.get_template("page.html"), script, read("page.css")
