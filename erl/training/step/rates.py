"""The learning rates of a step."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from erl.config.schema import Config

# From the share of the steps after the warm-up that are done, to the share of the full rate.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


@dataclass(frozen=True)
class Rates:
    policy: float
    critic: float


def learning_rates(config: Config, step: int, has_critic: bool) -> Rates:
    """A decaying rate is full on the first step after the warm-up, and would reach 0 one step after the last."""
    train = config.train
    critic = config.algorithm.critic
    waiting = critic.warmup_steps if has_critic else 0  # steps in which the policy stands still
    rise = min(1.0, max(0, step - waiting) / max(train.warmup_steps, 1))
    before_decay = waiting + train.warmup_steps
    done = max(0, step - 1 - before_decay) / max(train.steps - before_decay, 1)
    decay = SCHEDULES[train.schedule](done)
    critic_rate = critic.learning_rate or min(10 * train.learning_rate, 1e-3)
    return Rates(train.learning_rate * rise * decay, critic_rate * decay)
