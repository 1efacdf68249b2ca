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
from erl.report.curves import charts_of, clock_of, drawn_keys, series_of
from erl.report.excerpts import embedded, episodes_of, memory_of
from erl.report.findings import Finding, findings
from erl.report.runs import Group, Run, differing_keys, group_runs, load_runs, setting_text
from erl.report.summary import summary_of
from erl.system.files import write_atomically
from erl.system.text import printable

_HERE = Path(__file__).parent
_SCRIPTS = ("elements.js", "series.js", "charts.js", "memory.js", "episodes.js")

# Shared among the runs, to keep the page under 20 MB.
_EPISODE_BYTES = 8_000_000
_MEMORY_BYTES = 1_000_000
_POINTS = 200_000  # of about 20 bytes
_POINTS_A_LINE = 240


def write_report(runs: Sequence[Path], output: Path) -> None:
    """Write the page for these run folders. A reader sees the old page or the new one, never a part of one."""
    write_atomically(output, _render(load_runs(runs)))


def _render(runs: list[Run]) -> str:
    groups, charts = group_runs(runs), charts_of(runs)
    keys = drawn_keys(charts)
    points = max(3, min(_POINTS_A_LINE, _POINTS // (len(runs) * (len(keys) + 6))))
    recorded: dict[str, dict[str, Any]] = {
        run.name: {
            "name": printable(run.name),
            "clock": clock_of(run, 4 * points),
            "series": {printable(key): series for key, series in series_of(run, keys, points).items()},
            "episodes": episodes_of(run, _EPISODE_BYTES // len(runs)),
            "memory": memory_of(run.folder, _MEMORY_BYTES // len(runs)),
        }
        for run in runs
    }
    data = {
        "charts": [
            dataclasses.asdict(chart)
            | {"lines": [[printable(key), printable(label)] for key, label in chart.lines.items()]}
            for chart in charts
        ],
        "groups": [
            {"label": printable(group.label), "runs": [recorded[run.name] for run in group.runs]} for group in groups
        ],
    }
    template, script, style = _assets()
    return template.render(
        title=runs[0].name if len(runs) == 1 else f"{len(runs)} runs",
        subtitle=_subtitle(runs),
        version=__version__,
        written=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        runs=runs,
        groups=[(group, summary_of(group)) for group in groups],
        findings=_gathered_findings(runs),
        sections={chart.section for chart in charts},
        thinned_to=points if any(len(run.steps) > points for run in runs) else None,
        has_memory=any(run["memory"]["changes"] for run in recorded.values()),
        has_episodes=any(run["episodes"]["steps"] for run in recorded.values()),
        differences=_settings(groups, differing_keys(runs)),
        settings=_shared_settings(runs),
        data=embedded(data),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=style,
    )


def _subtitle(runs: Sequence[Run]) -> str:
    shared = dict(_shared_settings(runs))
    algorithm, model = shared.get("algorithm.name"), shared.get("model.name", "")
    mixed = dict.fromkeys(key.split(".")[2] for key in shared if key.startswith("env.mix."))
    parts = {
        "algorithm": algorithm,
        "estimator": None if is_supervised(algorithm) else shared.get("algorithm.estimator"),
        "environment": ", ".join(mixed) or shared.get("env.name", "").rpartition(":")[2],
        "model": Path(model).name if os.path.isabs(model) else model,
    }
    return " · ".join(f"{label} {value}" for label, value in parts.items() if value)


def _gathered_findings(runs: Sequence[Run]) -> list[list[tuple[str, Finding]]]:
    """Findings of one kind together, each with its run's name; warnings first."""
    kinds: dict[str, list[tuple[str, Finding]]] = {}
    for run in runs:
        for finding in findings(run):
            kinds.setdefault(finding.title, []).append((run.name, finding))
    return sorted(kinds.values(), key=lambda kind: not kind[0][1].warning)


def _settings(groups: Sequence[Group], keys: Sequence[str]) -> list[tuple[str, list[str]]]:
    return [(key, [setting_text(group.runs[0].settings.get(key)) for group in groups]) for key in keys]


def _shared_settings(runs: Sequence[Run]) -> list[tuple[str, str]]:
    return [
        (key, setting_text(value))
        for key, value in runs[0].settings.items()
        if all(run.settings.get(key) == value for run in runs)
    ]


@functools.cache
def _assets() -> tuple[jinja2.Template, str, str]:
    def read(name: str) -> str:
        return (_HERE / name).read_text(encoding="utf-8")

    def shown(value: Any) -> Any:
        return printable(value) if type(value) is str else value  # not Markup, which is our own

    environment = jinja2.Environment(
        autoescape=True, finalize=shown, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    script = '"use strict";\n' + "\n".join(map(read, _SCRIPTS))
    return environment.from_string(read("page.html")), script, read("page.css")
