"""Which charts a report has, and a run's metrics thinned to fit them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from erl.report.runs import Run


@dataclass(frozen=True)
class Chart:
    section: str
    title: str
    lines: dict[str, str]  # metric: label
    unit: Literal["share", "seconds", "number"] = "number"
    note: str = ""
    stacked: bool = False  # its lines are parts of a whole


_TERMS = {"first": "first attempt", "second": "retry", "reflection": "reflection"}
_LOSSES = _TERMS | {"distill": "distillation", "on_policy": "on-policy"}
_PHASES = ("collect", "score", "credit", "update", "sync")

_CHARTS = [
    Chart("learning", "Evaluation success", {"eval/success": "evaluation"}, "share", "First attempts, no lesson."),
    Chart(
        "learning",
        "Training success",
        {"success/first": "first attempt", "success/retry": "retry"},
        "share",
        "Retries are counted over retried episodes only.",
    ),
    Chart("health", "Reward", {"reward/first": "first attempt", "reward/retry": "retry", "eval/reward": "evaluation"}),
    Chart("health", "Loss", {f"loss/{term}": label for term, label in _LOSSES.items()} | {"loss": "total"}),
    Chart("health", "KL to the reference", {"kl": "KL"}, note="Mean k3 estimate at sampled tokens."),
    Chart("health", "Entropy", {"entropy": "entropy"}, note="Nats, at sampled tokens."),
    Chart("health", "Sampler mismatch", {"sampler/mismatch": "mismatch"}, note="Mean gap in log-probability."),
    Chart("health", "Groups with no signal", {f"no_signal/{term}": label for term, label in _TERMS.items()}, "share"),
    Chart(
        "health",
        "Truncation",
        {f"truncated/{limit}": limit for limit in ("replies", "turns", "reflections", "context")},
        "share",
    ),
    Chart("health", "Gradient norm", {"grad_norm": "policy", "critic/grad_norm": "critic"}, note="Before clipping."),
    Chart("health", "Turns", {"episodes/turns": "turns"}, note="In a first attempt."),
    Chart("health", "Critic", {"critic/loss": "loss", "critic/explained_variance": "explained variance"}),
    Chart("cost", "Time by phase", {f"time/{phase}": phase for phase in _PHASES}, "seconds", "In a step.", True),
    Chart("cost", "Tokens", {"tokens/sampled": "sampled", "tokens/trained": "trained"}, note="In a step."),
    Chart(
        "cost",
        "Distinct against total tokens",
        {"tokens/distinct": "distinct", "tokens/total": "total"},
        note="The learner computes a shared prefix once.",
    ),
]
_INTERVAL = ("eval/success_low", "eval/success_high")


def charts_of(runs: Sequence[Run]) -> list[Chart]:
    """The charts that have something to show, with only the lines that do."""
    present = {key for run in runs for key, values in run.columns.items() if np.isfinite(values).any()}
    present -= {"eval/pass@1"}  # it is eval/success
    present -= {
        key for key in present if key.startswith("loss/") and not any(run.measured(key)[1].any() for run in runs)
    }
    sets = {
        key: key.removeprefix("eval/").removesuffix("/success")
        for key in sorted(present)
        if key.startswith("eval/") and key.endswith("/success") and key != "eval/success"
    }
    passes = {key: key.removeprefix("eval/") for key in sorted(present) if key.startswith("eval/pass@")}
    extra = [Chart("health", "Evaluation pass@k", passes, "share"), Chart("learning", "Success by set", sets, "share")]
    charts = []
    for chart in _CHARTS + extra:
        if lines := {key: label for key, label in chart.lines.items() if key in present}:
            # With no success to show, as under SFT, the loss is the learning curve.
            section = "learning" if "loss" in lines and "success/first" not in present else chart.section
            charts.append(Chart(section, chart.title, lines, chart.unit, chart.note, chart.stacked))
    return charts


def drawn_keys(charts: Sequence[Chart]) -> list[str]:
    return [*(key for chart in charts for key in chart.lines), *_INTERVAL]


def series_of(run: Run, keys: Sequence[str], points: int) -> dict[str, Any]:
    """For each metric that the run has, at most `points` steps and values."""
    series = {}
    for key in keys:
        steps, values = run.measured(key)
        if len(steps):
            series[key] = {"steps": _rounded(thinned(steps, points), 8), "values": _rounded(thinned(values, points), 4)}
    return series


def clock_of(run: Run, points: int) -> dict[str, list[float]]:
    """The tokens and seconds spent by the end of some steps, from which the page places the others."""
    kept = evenly(len(run.steps), points)
    return {
        "steps": run.steps[kept].tolist(),
        "tokens": run.spent("tokens/sampled", "tokens/trained")[kept].tolist(),
        "time": _rounded(run.spent("time/step")[kept], 7),
    }


def thinned(values: np.ndarray, points: int) -> np.ndarray:
    """The first and last value as they are, and means of neighbours between them."""
    if len(values) <= points:
        return values
    edges = np.concatenate([[0], np.linspace(1, len(values) - 1, points - 1).astype(int), [len(values)]])
    return np.add.reduceat(values / np.repeat(np.diff(edges), np.diff(edges)), edges[:-1])


def evenly(length: int, count: int) -> list[int]:
    """Up to `count` ascending indices, with the last and, given room, the first."""
    return sorted({round(index) for index in np.linspace(length - 1, 0, min(count, length)).tolist()})


def _rounded(values: np.ndarray, digits: int) -> list[float]:
    return [float(f"{value:.{digits}g}") for value in values.tolist()]
