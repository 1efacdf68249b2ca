"""What a run's metrics say has gone wrong, in words."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from erl.errors import warn_once
from erl.report.analysis.figures import RECENT
from erl.report.analysis.retries import choice_after
from erl.report.analysis.runs import History, Run
from erl.report.analysis.wording import percent, plural
from erl.runs.endings import MOSTLY_WON
from erl.runs.scores import TRAINED_ON

# What rounding may explain, by the bits of the arithmetic. In float32 it gives about 1e-6, and the room above that is
# for GPU kernels that multiply in TF32.
MISMATCH_LIMITS = {32: 1e-4, 16: 0.1}

_ENOUGH_EPISODES = 256  # for a mean over fewer steps than that to be worth saying while a run goes on
_UNPAID = 0.25  # of what first attempts gain for the same cost
_CALM_DOWN = "Try a lower train.learning_rate or a higher algorithm.kl."

_TRUNCATIONS = [
    ("truncated/replies", 0.2, "of replies were cut at their token limit", "rollout.max_turn_tokens"),
    ("truncated/reflections", 0.2, "of reflections were cut at their token limit", "rollout.max_reflection_tokens"),
    ("truncated/context", 0.2, "of attempts ran out of context", "rollout.max_context_tokens"),
    ("truncated/turns", 0.9, "of attempts ran out of turns", "env.max_turns"),
]
_MISHAPS = [
    (
        "updates/non_finite",
        "Gradients that were not finite",
        "Updates dropped",
        "Look for huge rewards, and then try a lower train.learning_rate or model.dtype=float32.",
    ),
    (
        "episodes/errors",
        "Faults",
        "Attempts ended by a fault of the machinery, and left out",
        "Each one's cause is its feedback in the run's episodes/. If they ran out of time, raise env.timeout.",
    ),
    (
        "eval/errors",
        "Faults in evaluation",
        "Evaluation attempts ended by a fault",
        "Each one's cause is its feedback in the run's evaluations/. If they ran out of time, raise env.timeout.",
    ),
]


@dataclass(frozen=True)
class Finding:
    title: str
    fact: str
    remedy: str = ""  # with none it is no warning, and only worth knowing

    @property
    def warning(self) -> bool:
        return bool(self.remedy)

    @property
    def text(self) -> str:
        return f"{self.fact} {self.remedy}".strip()


def findings(run: Run, *, patient: bool = False) -> list[Finding]:
    """With `patient`, shares that rest on only a few episodes are not judged yet."""
    checks = [_taken_back, _collapse, _entropy_collapse, _mismatch, _mishaps, _unpaid_retries]
    enough = np.count_nonzero(run.steps) >= RECENT or run.measured("episodes/total")[1].sum() >= _ENOUGH_EPISODES
    if enough or not patient:
        checks += [_no_signal, _truncation, _malformed]
    return [finding for check in checks for finding in check(run)]


def caveats(run: Run) -> Iterator[Finding]:
    """What the page's reader must know of its scores and retries. Training says these in its own words."""
    steps, counts = run.scores(TRAINED_ON)
    if counts[-1:].any():
        tasks = plural(int(run.at(steps[-1], "eval/tasks") or 0), "evaluation task")
        fact = f"The training data has {counts[-1]:,.0f} of the {tasks}, so the score may be too high."
        yield Finding("Not held out", fact, "Take them out of one or the other.")
    others = np.setdiff1d(run.measured("eval/success")[0], run.compared)
    if len(others):
        yield Finding(
            "The evaluation changed",
            f"The scores of {_span(others)} are of other tasks than the latest, or had other sampling or code. "
            "The curves show them, and no figure or warning uses them.",
        )
    yield from _choice_of_retry(run)
    edits = run.facts.get("code_edits")
    for edit in edits if isinstance(edits, list) else ():
        if isinstance(edit, Mapping):
            when = "while the run went on" if edit.get("while_running") else "before a resume"
            files = ", ".join(map(str, edit.get("files") or ()))
            yield Finding("Edited code", f"After step {edit.get('step')}, {when}: {files}.")


class Alerts:
    """Says the warnings in the log as a run goes, each once."""

    def __init__(self, folder: Path, settings: dict[str, Any], earlier: Iterable[Mapping[str, Any]]) -> None:
        """`settings` have dotted keys, and `earlier` are the metrics of the steps before a resume."""
        self._folder = folder
        self._settings = settings
        self._history = History(earlier)

    def step(self, metrics: Mapping[str, Any]) -> None:
        self._history.add(metrics)
        self._say(patient=True)

    def finish(self) -> None:
        """Says what a short run gave too little evidence for on the way."""
        self._say(patient=False)

    def _say(self, patient: bool) -> None:
        run = self._history.as_run(self._folder, self._folder.name, self._settings)
        for finding in findings(run, patient=patient):
            if finding.warning:
                warn_once(f"{finding.title}. {finding.text}", topic=(finding.title, finding.remedy))


def _taken_back(run: Run) -> Iterator[Finding]:
    steps, rates = run.measured("guard/learning_rate")
    if len(steps):
        which = (
            f"An update of step {steps[-1]}"
            if len(steps) == 1
            else f"Updates of {len(steps)} steps, the last {steps[-1]},"
        )
        yield Finding(
            "Taken back",
            f"{which} made good replies far less likely. train.guard undid that, and lowered the learning rate.",
            f"It is now {rates[-1]:.3g}: start the next run no higher.",
        )


def _collapse(run: Run) -> Iterator[Finding]:
    """Success is under half of its best, by more than chance would explain."""
    steps, success = run.measured("success/first")
    window = min(RECENT, len(success) // 2)
    if window >= 2:
        means = np.convolve(success, np.ones(window) / window, mode="valid")
        best = int(means.argmax())
        now = means[-1]
        # Episodes of one task are alike, so a task counts as one draw.
        draws = window * (run.settings.get("train.tasks_per_step") or 1)
        error = np.sqrt(max(means[best] * (1 - means[best]) + now * (1 - now), 0) / draws)
        if now < means[best] / 2 and means[best] - now > max(0.1, 3 * error):
            yield Finding(
                "Collapse",
                f"First-attempt success fell from {percent(means[best])} in {_span(steps[best : best + window])} "
                f"to {percent(now)} in {_span(steps[-window:])}.",
                _CALM_DOWN,
            )
            return
    steps, success = run.scores()
    _, lows = run.scores("eval/success_low")
    _, highs = run.scores("eval/success_high")
    if len(success) > 1 and len(lows) == len(highs) == len(success):
        best = int(success.argmax())
        if success[-1] < success[best] / 2 and highs[-1] < lows[best]:
            yield Finding(
                "Collapse",
                f"Evaluation success fell from {percent(success[best])} at step {steps[best]} "
                f"to {percent(success[-1])} at step {steps[-1]}.",
                _CALM_DOWN,
            )


def _entropy_collapse(run: Run) -> Iterator[Finding]:
    _, entropy = run.measured("entropy")
    if len(entropy) < 2 * RECENT or not _stuck_low(run):
        return
    before = entropy[:RECENT].mean()
    now = entropy[-RECENT:].mean()
    if now < before / 10:
        yield Finding(
            "Entropy collapse",
            f"Entropy fell from {before:.2g} to {now:.2g} nats while first-attempt success stays at "
            f"{percent(_recent(run, 'success/first') or 0)}: the policy has stopped exploring.",
            _CALM_DOWN,
        )


def _stuck_low(run: Run) -> bool:
    """Entropy also falls when a policy learns, as when it first settles on a form for its replies."""
    _, success = run.measured("success/first")
    _, evaluated = run.scores()
    if len(success) < 2 * RECENT or (evaluated[-1:] >= 0.5).any():
        return False
    rises = [success[-span:].mean() - success[-2 * span : -span].mean() for span in (RECENT // 2, RECENT)]
    return success[-RECENT:].mean() < 0.5 and max(rises) < 0.1


def _no_signal(run: Run) -> Iterator[Finding]:
    share = _recent(run, "no_signal/first")
    if share is None or share < 0.8:
        return
    fact = (
        f"In {_recent_span(run, 'no_signal/first')}, {percent(share)} of the groups of first attempts had no signal: "
        "every advantage in them was 0."
    )
    retry = _recent(run, "success/retry")
    if (_recent(run, "success/first") or 0) >= MOSTLY_WON:
        yield Finding("Little left to learn", f"{fact} Most tasks are solved every time.")
    elif retry:
        yield Finding("Learning from retries", f"{fact} Retries succeed {percent(retry)} of the time.")
    else:
        advice = "Try a larger rollout.group_size, a denser reward, easier tasks, or SFT first (sft.steps)."
        yield Finding("Groups with no signal", fact, advice)


def _unpaid_retries(run: Run) -> Iterator[Finding]:
    """Over the whole run, since retries that got it started have paid, even if it no longer needs them."""
    first_gains, first_cost, gains, cost = (
        run.measured(key)[1].sum() for key in ("gain/first", "cost/first", "gain/retry", "cost/retry")
    )
    if run.settings.get("algorithm.reflection") == "auto" or not first_cost or not cost:
        return
    most_gained = (np.sqrt(gains + 1) + 1) ** 2  # these bounds on a count hold about 39 times in 40
    least_forgone = max(np.sqrt(first_gains) - 1, 0) ** 2 * cost / first_cost
    if most_gained < _UNPAID * least_forgone:
        also = " and algorithm.lesson=append" if run.settings.get("algorithm.lesson") == "replace" else ""
        yield Finding(
            "Retries do not pay",
            f"They took {percent(cost / (cost + first_cost))} of the run's cost in tokens, and gave a gradient at "
            f"{plural(int(gains), 'task')} with no first success. First attempts gave one at {first_gains:,.0f}.",
            f"Start a run with algorithm.reflection=auto{also}, which retries only as far as that pays.",
        )


def _choice_of_retry(run: Run) -> Iterator[Finding]:
    steps, searching = run.measured("auto/searching")
    if not len(steps):
        return
    keys = [key for key in run.columns if key.startswith("auto/")]
    choice = choice_after({key: run.at(steps[-1], key) for key in keys})
    assert choice is not None
    counts = {key.rpartition("/")[2]: run.measured(key)[1].sum() for key in keys if key.startswith("auto/chosen/")}
    counts |= {"each lesson in turn": searching.sum(), "no retry": len(steps) - searching.sum() - sum(counts.values())}
    history = ", ".join(f"{what} {count:,.0f}" for what, count in counts.items() if count)
    fact = f"After step {steps[-1]}, auto chose {choice.what}: {choice.why}. Steps by choice: {history}."
    yield Finding("Choice of retry", fact)


def _truncation(run: Run) -> Iterator[Finding]:
    for key, limit, what, setting in _TRUNCATIONS:
        share = _recent(run, key)
        if share is not None and share > limit:
            fact = f"In {_recent_span(run, key)}, {percent(share)} {what}."
            yield Finding("Heavy truncation", fact, f"Read some episodes, or raise {setting}.")


def _mismatch(run: Run) -> Iterator[Finding]:
    steps, gaps = run.measured("sampler/mismatch")
    limits = np.where(_ran_in_float32(run, steps), MISMATCH_LIMITS[32], MISMATCH_LIMITS[16])
    if (gaps > limits).any():
        worst = (gaps / limits).argmax()
        yield Finding(
            "Sampler mismatch",
            f"The sampler's and the learner's log-probabilities were further apart than rounding explains in "
            f"{(gaps > limits).sum()} of {len(gaps)} steps, and {gaps[worst]:.2g} apart at step {steps[worst]}, "
            f"where the limit is {limits[worst]:g}. What is trained is not quite what was sampled.",
            "Check that the sampler has the same weights and dtype.",
        )


def _ran_in_float32(run: Run, steps: np.ndarray) -> np.ndarray:
    """By step, since `auto` may choose otherwise on the machine that resumes. Older runs have only their setting."""
    recorded, bits = run.measured("model/bits")
    return np.isin(steps, recorded[bits == 32]) | (run.settings.get("model.dtype") == "float32")


def _malformed(run: Run) -> Iterator[Finding]:
    malformed = _recent(run, "reflection/malformed")
    written = (_recent(run, "episodes/retried") or 0) * (_recent(run, "episodes/rounds") or 1)
    if malformed and written and malformed > written / 2:
        yield Finding(
            "Malformed reflections",
            f"In {_recent_span(run, 'reflection/malformed')}, {percent(min(malformed / written, 1))} of reflections "
            "had no usable lesson.",
            "Read some, and raise rollout.max_reflection_tokens if they are cut. "
            "With algorithm.lesson=append, any text that is not empty is a lesson.",
        )


def _mishaps(run: Run) -> Iterator[Finding]:
    for key, title, what, remedy in _MISHAPS:
        steps, counts = run.measured(key)
        if counts.any():
            yield Finding(title, f"{what}: {counts.sum():,.0f}, the last at step {steps[counts != 0][-1]}.", remedy)


def _recent(run: Run, key: str) -> float | None:
    """The mean over the run's last steps, if it was measured in any of them."""
    steps, values = run.measured(key)
    values = values[np.isin(steps, run.steps[-RECENT:])]
    return float(values.mean()) if len(values) else None


def _recent_span(run: Run, key: str) -> str:
    return _span(np.intersect1d(run.measured(key)[0], run.steps[-RECENT:]))


def _span(steps: np.ndarray) -> str:
    return f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
