"""When a run has finished, and why. It follows from the metrics alone, so a resume and a branch decide alike."""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from erl.config.schema import Config
from erl.runs.scores import Record, success_by_step


class Reason(enum.StrEnum):
    """As run.json has it."""

    STEPS = "steps"
    GOAL = "goal"
    TOKENS = "tokens"
    SECONDS = "seconds"
    PATIENCE = "patience"
    CALLBACK = "callback"
    STOPPED = "stopped"
    FAILED = "failed"


@dataclass(frozen=True)
class Tally:
    """A run so far. Its costs are those by which the report compares runs."""

    tokens: int = 0
    seconds: float = 0.0
    scores: Mapping[int, float] = field(default_factory=dict)  # `eval/success` by step, of today's evaluation tasks

    @classmethod
    def of(cls, metrics: Sequence[Record], eval_digest: int | None) -> Tally:
        return functools.reduce(cls.after_step, metrics, cls(scores=success_by_step(metrics, eval_digest)))

    def after_step(self, metrics: Record) -> Tally:
        tokens = (metrics.get("tokens/sampled") or 0) + (metrics.get("tokens/trained") or 0)
        return replace(self, tokens=self.tokens + tokens, seconds=self.seconds + (metrics.get("time/step") or 0))

    def after_evaluation(self, step: int, success: float | None) -> Tally:
        return self if success is None else replace(self, scores={**self.scores, step: success})

    @property
    def best_step(self) -> int:
        """Of equal scores, the first."""
        return max(self.scores, key=self.scores.__getitem__)


@dataclass(frozen=True)
class Ending:
    reason: Reason
    key: str  # the setting to raise, for the run to go on
    why: str  # follows the run's name


def ending_after(step: int, tally: Tally, config: Config) -> Ending | None:
    """None while the run goes on. It takes at least one step."""
    if not step:
        return None
    success = tally.scores.get(step)
    goal = config.eval.stop_at
    if goal is not None and success is not None and success >= goal:
        return Ending(Reason.GOAL, "eval.stop_at", f"has reached eval.stop_at={goal}")
    if spent := budget_spent(step, tally, config):
        return spent
    patience = config.eval.patience
    if patience is not None and success is not None:
        best = tally.best_step
        if sum(evaluated > best for evaluated in tally.scores) >= patience:
            why = (
                f"has run out of eval.patience={patience}, with no gain on the {tally.scores[best]:.1%} of step {best}"
            )
            return Ending(Reason.PATIENCE, "eval.patience", why)
    return None


def budget_spent(step: int, tally: Tally, config: Config) -> Ending | None:
    """An ending that is known before the step's evaluation."""
    train = config.train
    if step >= train.steps:
        return Ending(Reason.STEPS, "train.steps", f"has finished its {step} steps")
    if train.max_tokens is not None and tally.tokens >= train.max_tokens:
        why = f"has spent train.max_tokens={train.max_tokens}, with {tally.tokens:,} by step {step}"
        return Ending(Reason.TOKENS, "train.max_tokens", why)
    if train.max_seconds is not None and tally.seconds >= train.max_seconds:
        why = f"has spent train.max_seconds={train.max_seconds:g}, with {tally.seconds:,.1f} by step {step}"
        return Ending(Reason.SECONDS, "train.max_seconds", why)
    return None
