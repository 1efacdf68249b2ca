"""The few figures at the top of a report."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from erl.report.analysis.measures import BEFORE, FIRST, LATEST, LOSS, MEASURES, RECENT, STEPS, TIME, TOKENS, Measure
from erl.report.analysis.runs import Run
from erl.report.analysis.wording import percent, plural
from erl.runs.scores import TRAINED_ON


@dataclass(frozen=True)
class Figure:
    value: str  # for several runs, their mean
    detail: str = ""  # for one run, its unit and what it is measured on; for several, the interval


def summary_of(run: Run) -> dict[str, Figure]:
    """Figures by label, with only those that were measured."""
    return {
        measure.label: Figure(measure.text(value), _DETAILS[measure.label](run))
        for measure in MEASURES
        for value in measure.values([run])
    }


def summary_across(runs: Sequence[Run]) -> dict[str, Figure]:
    """The same for the seeds of one experiment."""
    return {measure.label: figure_across(measure, runs) for measure in MEASURES if measure.values(runs)}


def figure_across(measure: Measure, runs: Sequence[Run]) -> Figure:
    values = measure.values(runs)
    estimate = measure.estimate(values)
    details = []
    if estimate.interval and len(set(values)) > 1:
        details.append(" to ".join(map(measure.text, estimate.interval)))
    if len(values) < len(runs):
        details.append(f"{len(values)} of {len(runs)} runs")
    return Figure(measure.text(estimate.value), ", ".join(details))


def _evaluation(run: Run, index: int) -> str:
    step = run.scores()[0][index]
    low = run.at(step, "eval/success_low")
    high = run.at(step, "eval/success_high")
    tasks = run.at(step, "eval/tasks")
    faults = run.at(step, "eval/errors")
    details = [f"success at step {step:,}"]
    if tasks and low is not None and high is not None:
        details.append(f"{percent(low)} to {percent(high)}: the 95% interval over {plural(int(tasks), 'task')}")
    if trained_on := run.at(step, TRAINED_ON):
        details.append(f"⚠\ufe0e not held out: {plural(int(trained_on), 'task')} in the training data")
    if faults:
        details.append(f"⚠\ufe0e {plural(int(faults), 'attempt')} ended by a fault")
    return "\n".join(details)


def _last_steps(run: Run, key: str) -> str:
    count = min(len(run.measured(key)[0]), RECENT)
    return f"the last {count} steps" if count > 1 else "one step"


_DETAILS: dict[str, Callable[[Run], str]] = {
    BEFORE.label: lambda run: _evaluation(run, 0),
    LATEST.label: lambda run: _evaluation(run, -1),
    FIRST.label: lambda run: f"success in training, over {_last_steps(run, 'success/first')}",
    LOSS.label: lambda run: f"nats a token, over {_last_steps(run, 'loss')}",
    STEPS.label: lambda run: f"of {run.settings['train.steps']:,} in train.steps",
    TOKENS.label: lambda run: "tokens sampled plus tokens trained",
    TIME.label: lambda run: "in training steps, without evaluation",
}
