"""What a run's metrics say has gone wrong, in words. docs/report.md lists the thresholds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from erl.report.runs import Run
from erl.report.wording import percent

_RECENT = 10  # steps

_TRUNCATIONS = [
    ("truncated/replies", 0.2, "of replies were cut at their token limit", "rollout.max_turn_tokens"),
    ("truncated/reflections", 0.2, "of reflections were cut at their token limit", "rollout.max_reflection_tokens"),
    ("truncated/context", 0.2, "of attempts ran out of context", "rollout.max_context_tokens"),
    ("truncated/turns", 0.9, "of attempts ran out of turns", "env.max_turns"),
]


@dataclass(frozen=True)
class Finding:
    title: str
    text: str
    warning: bool = True  # otherwise only worth knowing


def findings(run: Run) -> list[Finding]:
    checks = (_collapse, _entropy_collapse, _no_signal, _truncation, _mismatch, _malformed, _faults)
    return [finding for check in checks for finding in check(run)]


def _collapse(run: Run) -> Iterator[Finding]:
    """Success is under half of its best, by more than chance would explain."""
    advice = "Try a lower train.learning_rate or a higher algorithm.kl."
    steps, success = run.measured("success/first")
    if (window := min(_RECENT, len(success) // 2)) >= 2:
        means = np.convolve(success, np.ones(window) / window, mode="valid")
        best, now = int(means.argmax()), means[-1]
        # Episodes of one task are alike, so a task counts as one draw.
        draws = window * (run.settings.get("train.tasks_per_step") or 1)
        error = np.sqrt(max(means[best] * (1 - means[best]) + now * (1 - now), 0) / draws)
        if now < means[best] / 2 and means[best] - now > max(0.1, 3 * error):
            yield Finding(
                "Collapse",
                f"First-attempt success fell from {percent(means[best])} in {_span(steps[best : best + window])} "
                f"to {percent(now)} in {_span(steps[-window:])}. {advice}",
            )
            return
    steps, success = run.measured("eval/success")
    lows, highs = run.measured("eval/success_low")[1], run.measured("eval/success_high")[1]
    if len(success) > 1 and len(lows) == len(highs) == len(success):
        best = int(success.argmax())
        if success[-1] < success[best] / 2 and highs[-1] < lows[best]:
            yield Finding(
                "Collapse",
                f"Evaluation success fell from {percent(success[best])} at step {steps[best]} "
                f"to {percent(success[-1])} at step {steps[-1]}. {advice}",
            )


def _entropy_collapse(run: Run) -> Iterator[Finding]:
    entropy, success = run.measured("entropy")[1], _recent(run, "success/first")
    if len(entropy) >= 2 * _RECENT and success is not None and success < 0.5:
        before, now = entropy[:_RECENT].mean(), entropy[-_RECENT:].mean()
        if now < before / 10:
            yield Finding(
                "Entropy collapse",
                f"Entropy fell from {before:.2g} to {now:.2g} nats while first-attempt success is {percent(success)}: "
                "the policy has stopped exploring. Try a lower train.learning_rate or a higher algorithm.kl.",
            )


def _no_signal(run: Run) -> Iterator[Finding]:
    share = _recent(run, "no_signal/first")
    if share is None or share < 0.8:
        return
    fact = (
        f"In {_recent_span(run, 'no_signal/first')}, {percent(share)} of the groups of first attempts had no signal: "
        "every advantage in them was 0."
    )
    if (_recent(run, "success/first") or 0) >= 0.8:
        yield Finding("Little left to learn", f"{fact} Most tasks are solved every time.", warning=False)
    elif (retry := _recent(run, "success/retry") or 0) >= 0.02:
        yield Finding("Learning from retries", f"{fact} Retries succeed {percent(retry)} of the time.", warning=False)
    else:
        advice = "Try a larger rollout.group_size, a denser reward, easier tasks, or SFT first (sft.steps)."
        yield Finding("Groups with no signal", f"{fact} {advice}")


def _truncation(run: Run) -> Iterator[Finding]:
    for key, limit, what, setting in _TRUNCATIONS:
        if (share := _recent(run, key)) is not None and share > limit:
            text = f"In {_recent_span(run, key)}, {percent(share)} {what}. Read some episodes, or raise {setting}."
            yield Finding("Heavy truncation", text)


def _mismatch(run: Run) -> Iterator[Finding]:
    steps, gaps = run.measured("sampler/mismatch")
    limit = 1e-3 if run.settings.get("model.dtype") == "float32" else 0.1
    if (gaps > limit).any():
        yield Finding(
            "Sampler mismatch",
            f"The sampler's and the learner's log-probabilities were more than {limit:g} apart in "
            f"{(gaps > limit).sum()} of {len(gaps)} steps, and {gaps.max():.2g} apart at step {steps[gaps.argmax()]}. "
            "What is trained is not quite what was sampled. Check that the sampler has the same weights and dtype.",
        )


def _malformed(run: Run) -> Iterator[Finding]:
    malformed, retried = _recent(run, "reflection/malformed"), _recent(run, "episodes/retried")
    if malformed and retried and malformed > retried / 2:
        yield Finding(
            "Malformed reflections",
            f"In {_recent_span(run, 'reflection/malformed')}, {percent(min(malformed / retried, 1))} of reflections "
            "had no usable lesson. With algorithm.lesson=append, any text that is not empty is a lesson.",
        )


def _faults(run: Run) -> Iterator[Finding]:
    for key, title, what in [
        ("updates/non_finite", "Gradients that were not finite", "Updates dropped"),
        ("episodes/errors", "Faults", "Attempts ended by a fault of the machinery, and left out"),
    ]:
        steps, counts = run.measured(key)
        if counts.any():
            yield Finding(title, f"{what}: {counts.sum():,.0f}, the last at step {steps[counts != 0][-1]}.")


def _recent(run: Run, key: str) -> float | None:
    """The mean over the run's last steps, if it was measured in any of them."""
    steps, values = run.measured(key)
    values = values[np.isin(steps, run.steps[-_RECENT:])]
    return float(values.mean()) if len(values) else None


def _recent_span(run: Run, key: str) -> str:
    return _span(np.intersect1d(run.measured(key)[0], run.steps[-_RECENT:]))


def _span(steps: np.ndarray) -> str:
    return f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
