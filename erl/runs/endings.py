"""When a run has finished, and why. It follows from the metrics alone, so a resume and a branch decide alike."""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from erl.config.schema import Config
from erl.runs.scores import Record, success_by_step

MOSTLY_WON = 0.8  # from this success on, groups with no signal mean that little is left to learn

# Steps with no gradient that end a run: half of `train.steps`, within these. A sparse reward may take long to find.
_FEWEST_IDLE = 20
_MOST_IDLE = 1000


class Reason(enum.StrEnum):
    """As run.json has it."""

    STEPS = "steps"
    GOAL = "goal"
    TOKENS = "tokens"
    SECONDS = "seconds"
    PATIENCE = "patience"
    SOLVED = "solved"
    NO_GRADIENT = "no_gradient"
    CALLBACK = "callback"
    STOPPED = "stopped"
    FAILED = "failed"


@dataclass(frozen=True)
class Idle:
    """The latest steps in a row that learned nothing from their episodes."""

    steps: int = 0
    success: float = 0.0  # summed over them
    updates: int = 0  # which had only a penalty or a bonus to follow
    non_finite: int = 0

    def after_step(self, metrics: Record) -> Idle:
        shares = [share for key, share in metrics.items() if key.startswith("no_signal/")]
        has_signal = metrics.get("updates/done") and not (shares and min(shares) == 1)
        if has_signal or not metrics.get("learning_rate"):  # with no rate, the policy is meant to stand still
            return Idle()
        return Idle(
            self.steps + 1,
            self.success + (metrics.get("success/first") or 0),
            self.updates + (metrics.get("updates/done") or 0),
            self.non_finite + (metrics.get("updates/non_finite") or 0),
        )


@dataclass(frozen=True)
class Tally:
    """A run so far. Its costs are those by which the report compares runs."""

    tokens: int = 0
    seconds: float = 0.0
    scores: Mapping[int, float] = field(default_factory=dict)  # `eval/success` by step, of today's evaluation tasks
    idle: Idle = Idle()

    @classmethod
    def of(cls, metrics: Sequence[Record], eval_digest: int | None, branched_at: int = 0) -> Tally:
        """A branch may have what its parent lacked for a gradient, so only its own steps count as idle."""
        tally = functools.reduce(cls.after_step, metrics, cls(scores=success_by_step(metrics, eval_digest)))
        own = [record for record in metrics if record["step"] > branched_at]
        return replace(tally, idle=functools.reduce(Idle.after_step, own, Idle()))

    def after_step(self, metrics: Record) -> Tally:
        tokens = (metrics.get("tokens/sampled") or 0) + (metrics.get("tokens/trained") or 0)
        seconds = metrics.get("time/step") or 0
        return Tally(self.tokens + tokens, self.seconds + seconds, self.scores, self.idle.after_step(metrics))

    def after_evaluation(self, step: int, success: float | None) -> Tally:
        return self if success is None else replace(self, scores={**self.scores, step: success})

    @property
    def best_step(self) -> int:
        """Of equal scores, the first."""
        return max(self.scores, key=self.scores.__getitem__)


@dataclass(frozen=True)
class Ending:
    reason: Reason
    key: str  # the setting to change, for the run to go on
    why: str  # follows the run's name
    remedy: str = ""  # where the ending is a failure

    @property
    def way_on(self) -> str:
        return "Set train.guard=false" if self.key == "train.guard" else f"Raise {self.key}"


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
    return _idle_too_long(tally.idle, config) if train.guard else None


def _idle_too_long(idle: Idle, config: Config) -> Ending | None:
    if idle.steps < min(max(config.train.steps // 2, _FEWEST_IDLE), _MOST_IDLE):
        return None
    if idle.updates and (config.algorithm.entropy_bonus or config.algorithm.loss_is_users):  # these need no advantage
        return None
    success = idle.success / idle.steps
    why = f"has had no gradient for {idle.steps} steps"
    if idle.non_finite:
        remedy = "Look for huge rewards, and then try a lower train.learning_rate or model.dtype=float32."
        return Ending(Reason.NO_GRADIENT, "train.guard", f"{why}, as its gradients were not finite", remedy)
    if success >= MOSTLY_WON:
        why = f"has little left to learn: it won {success:.0%} of its attempts in {idle.steps} steps with no gradient"
        return Ending(Reason.SOLVED, "train.guard", why)
    cause = f"it won {success:.0%} of its attempts" if success else "no attempt won"
    remedy = "Read some episodes. Try a larger rollout.group_size, a denser reward, easier tasks, or sft.steps."
    return Ending(Reason.NO_GRADIENT, "train.guard", f"{why}: {cause}, and none stood out in its group", remedy)
