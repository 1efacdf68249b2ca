"""Which charts a report has, and a run's metrics thinned to fit them."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from erl.report.analysis.figures import TIME, TOKENS
from erl.report.analysis.runs import Run


@dataclass(frozen=True)
class Chart:
    section: str
    title: str
    lines: dict[str, str]  # metric: label
    unit: Literal["share", "seconds", "number"] = "number"
    note: str = ""
    stacked: bool = False  # its lines are parts of a whole


SECTIONS = ("learning", "environment", "health", "cost")

_TERMS = {"first": "first attempt", "second": "retry", "distill": "distillation", "on_policy": "on-policy"}
_PHASES = ("collect", "score", "credit", "update", "sync")
_INTERVAL = ["eval/success_low", "eval/success_high"]
_ENVIRONMENT_CHARTS = 24


def charts_of(runs: Sequence[Run]) -> list[Chart]:
    """The charts that have something to show, with only the lines that do."""
    keys = dict.fromkeys(key for run in runs for key in run.columns)
    present = [key for key in keys if _worth_a_line(key, np.concatenate([run.measured(key)[1] for run in runs]))]
    with_lessons = any(run.settings.get("algorithm.lessons_only") for run in runs)
    charts = []
    for chart in [*_learning(present, with_lessons), *_environment(present), *_health(present), *_cost(present)]:
        lines = {key: label for key, label in chart.lines.items() if key in present}
        if lines:
            charts.append(dataclasses.replace(chart, lines=lines))
    return charts


def _worth_a_line(key: str, values: np.ndarray) -> bool:
    if key.startswith("loss/"):
        return bool(values.any())
    if key == "learning_rate":
        return len(set(values)) > 1
    return len(values) > 0 and key != "eval/pass@1"  # which is eval/success


def _learning(present: Sequence[str], with_lessons: bool) -> list[Chart]:
    note = "First attempts; a run of lessons only reads its lessons." if with_lessons else "First attempts, no lesson."
    training = {"success/first": "first attempt", "success/retry": "retry"}
    sets = _family(sorted(present), r"eval/(.+)/success")
    return [
        Chart("learning", "Evaluation success", {"eval/success": "evaluation"}, "share", note),
        Chart("learning", "Training success", training, "share", "Retries are counted over retried episodes only."),
        Chart("learning", "Success by set", sets, "share"),
    ]


def _environment(present: Sequence[str]) -> list[Chart]:
    """One for each named reward or metric, since each has a scale of its own."""
    names = sorted(set(_family(present, r"(?:eval_)?env/(.+)").values()))
    return [
        Chart(
            "environment",
            name,
            {f"env/{name}": "training", f"eval_env/{name}": "evaluation"},
            note="Mean in a first attempt.",
        )
        for name in names[:_ENVIRONMENT_CHARTS]
    ]


def _health(present: Sequence[str]) -> list[Chart]:
    rewards = {"reward/first": "first attempt", "reward/retry": "retry", "eval/reward": "evaluation"}
    critic = {"critic/loss": "loss", "critic/explained_variance": "explained variance"}
    # With no success to show, as under SFT, the loss is the learning curve.
    loss_section = "health" if "success/first" in present else "learning"
    return [
        Chart("health", "Reward", rewards, note="Mean in an attempt."),
        Chart(loss_section, "Loss", {"loss": "total"} | _terms(present, "loss")),
        Chart("health", "KL to the reference", {"kl": "KL"}, note="Nats a sampled token, by the k3 estimate."),
        Chart("health", "KL to the teacher", {"teacher/kl": "KL"}, note="Nats, at the tokens that it scored."),
        Chart("health", "Entropy", {"entropy": "entropy"}, note="Nats, at sampled tokens."),
        Chart("health", "Sampler mismatch", {"sampler/mismatch": "mismatch"}, note="Mean gap in log-probability."),
        Chart("health", "Groups with no signal", _terms(present, "no_signal"), "share"),
        Chart("health", "Truncation", _family(present, "truncated/(.+)"), "share"),
        Chart(
            "health", "Gradient norm", {"grad_norm": "policy", "critic/grad_norm": "critic"}, note="Before clipping."
        ),
        Chart("health", "Learning rate", {"learning_rate": "rate"}, note="The policy's."),
        Chart("health", "Fall of good replies", {"guard/fall": "fall"}, note="Above 1, the update is taken back."),
        Chart("health", "Turns", {"episodes/turns": "turns"}, note="In a first attempt."),
        Chart("health", "Retries begun afresh", _family(present, "replay/(unnamed|abandoned)"), "share"),
        Chart("health", "Logs", {"logs/failed": "logged failures", "logs/revisions_kept": "revisions kept"}, "share"),
        Chart("health", "Critic", critic),
        Chart("health", "Evaluation pass@k", _family(present, r"eval/(pass@\d+)"), "share"),
    ]


def _cost(present: Sequence[str]) -> list[Chart]:
    phases = {f"time/{phase}": phase for phase in _PHASES}
    tokens = {
        "tokens/sampled": "sampled",
        "tokens/trained": "trained",
        "replay/tokens": "replayed",
        "tokens/reflector": "outside reflector",
    }
    yields = _family(present, "auto/yield/(.+)")
    shared = {"tokens/distinct": "distinct", "tokens/total": "total"}
    return [
        Chart("cost", "Time by phase", phases, "seconds", "In a step.", stacked=True),
        Chart("cost", "Tokens", tokens, note="In a step."),
        Chart("cost", "Yield by kind of retry", yields, note="Tasks with a gradient, for a thousand tokens."),
        Chart("cost", "Distinct against total tokens", shared, note="The learner computes a shared prefix once."),
    ]


def _family(present: Sequence[str], pattern: str) -> dict[str, str]:
    """The metrics that match, each labelled by the pattern's group."""
    matches = (re.fullmatch(pattern, key, re.DOTALL) for key in present)
    return {match[0]: match[1] for match in matches if match}


def _terms(present: Sequence[str], prefix: str) -> dict[str, str]:
    return {key: _TERMS.get(term, term) for key, term in _family(present, f"{prefix}/(.+)").items()}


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
        "tokens": TOKENS.by_step(run)[kept].tolist(),
        "time": _rounded(TIME.by_step(run)[kept], 7),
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
