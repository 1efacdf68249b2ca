"""One training step, for every algorithm: collect, score, assign credit, update."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from erl.collection.feed import Feed
from erl.config.schema import Config
from erl.credit.rows import first_attempt_tokens, group_of
from erl.credit.shared_tokens import shared_token_drift
from erl.credit.terms import assign_credit, has_gradient, make_rows, no_signal, score, terms_of, without_gradient
from erl.experience.memory import Memory
from erl.learning.learner import Learner
from erl.sampling.protocol import Sampler
from erl.system.processes.ranks import Ranks
from erl.system.progress import report_progress
from erl.training.step.guards import Guards, spot_mismatch
from erl.training.step.metrics import (
    Metrics,
    Stopwatch,
    critic_metrics,
    episode_metrics,
    lag_metrics,
    mean,
    peak_memory_gb,
    update_metrics,
)
from erl.training.step.update_guard import UpdateGuard, witnesses_of
from erl.types import Episode, Remembered, Sample

# From the share of the steps after the warm-up that are done, to the share of the full rate.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


@dataclass(frozen=True)
class StepResult:
    metrics: Metrics
    episodes: list[Episode]
    samples: list[Sample]
    trained: list[Sample]
    remembered: list[Remembered]


@dataclass
class Trainer:
    config: Config
    context: int
    ranks: Ranks
    feed: Feed[Any]
    learner: Learner | None  # None in a run that trains nothing, whose sampler keeps the model's own weights
    sampler: Sampler | None
    guards: Guards
    update_guard: UpdateGuard
    memory: Memory = field(default_factory=Memory)
    done: int = 0  # steps, which is also the version of the learner's weights
    _synced: bool = False
    _sent: int | None = None  # bytes, to a server, in the last sync

    def step(self, before_update: Callable[[], None] = lambda: None) -> StepResult:
        """The learner's weights and moments stay as they are until `before_update` has returned."""
        step = self.done + 1
        clock = Stopwatch(self.ranks.device)
        with clock("step"):
            with clock("sync"):
                if not self.config.algorithm.supervised:
                    self.sync()
            with clock("collect"):
                episodes, measured = self._collect(step)
            if self.learner is None:
                result = StepResult({}, episodes, [], [], self.memory.update(episodes))
            else:
                result = self._learn(self.learner, episodes, step, clock, before_update)
        self.done = step
        costs = clock.times | {"memory/peak_gb": peak_memory_gb(self.ranks.device)}
        return replace(result, metrics={"step": step, "tokens/sampled": 0} | measured | result.metrics | costs)

    def sync(self) -> None:
        """Wake the sampler with the learner's weights, unless it has them."""
        if self.learner is not None and self.sampler is not None and not self._synced:
            report_progress("sending weights to the sampler")
            self.feed.pause()
            self._sent = self.sampler.follow(self.learner, self.done)
            self._synced = True

    def _collect(self, step: int) -> tuple[list[Episode], Metrics]:
        config = self.config
        episodes = self.feed.episodes(step, self.memory)
        if config.algorithm.supervised:
            return episodes, {}
        version = 0 if self.learner is None else self.done
        self.guards.check_episodes(episodes, version, config.rollout.max_staleness)
        metrics = episode_metrics(episodes, config.rollout)
        if self._sent is not None:
            metrics["sampler/sent_bytes"] = self._sent
        if config.rollout.max_staleness:
            metrics |= lag_metrics(episodes, version)
        return episodes, metrics | self.feed.groups.metrics(episodes)

    def _learn(
        self, learner: Learner, episodes: list[Episode], step: int, clock: Stopwatch, before_update: Callable[[], None]
    ) -> StepResult:
        config = self.config
        with clock("sync"):
            if self.sampler is not None:
                self.sampler.sleep()
            self._synced = False
        with clock("score"):
            rows = make_rows(episodes, config, self.context)
            samples = without_gradient(episodes, rows, config) if config.algorithm.kl and learner.is_untrained else None
            if samples is None:
                rows = score(rows, learner, config)
        with clock("credit"):
            if samples is None:
                samples = assign_credit(episodes, rows, config)
            remembered = self.memory.update(episodes)  # before the weights move: if it fails, they can be saved
        with clock("update"):
            before_update()
            metrics, trained = self._update(learner, episodes, rows, samples, step, clock)
        metrics |= {"model/bits": self.guards.bits}
        return StepResult(metrics | no_signal(episodes, samples), episodes, samples, trained, remembered)

    def _update(
        self,
        learner: Learner,
        episodes: list[Episode],
        rows: list[Sample],
        samples: list[Sample],
        step: int,
        clock: Stopwatch,
    ) -> tuple[Metrics, list[Sample]]:
        """Only on replies of the learner's own weights is a gap the sampler's fault. On older ones it is the lag."""
        fresh = spot_mismatch(self.feed.fresh, learner)
        self.guards.check_mismatch(fresh)
        metrics, trained = update(learner, episodes, rows, samples, self.update_guard, step, clock)
        if self.config.rollout.max_staleness:
            metrics |= {"sampler/mismatch": fresh, "lag/gap": metrics["sampler/mismatch"]}
        self.guards.check_mismatch(metrics["sampler/mismatch"])
        return metrics, trained


def update(
    learner: Learner,
    episodes: Sequence[Episode],
    rows: Sequence[Sample],
    samples: Sequence[Sample],
    guard: UpdateGuard,
    step: int,
    clock: Stopwatch,
) -> tuple[Metrics, list[Sample]]:
    """The optimiser steps of one batch. Returns the metrics, and the samples that the policy was trained on."""
    config = guard.config
    rate, critic_rate = learning_rates(config, step, has_critic="critic" in learner.optimizers)
    trained = _with_gradient(samples, rate, config)
    measures_mismatch = any(sample.sampler_logprobs is not None for sample in trained)
    spot = None if measures_mismatch else spot_mismatch(rows, learner, most=2)  # a broken sampler makes such steps

    policy_updates = []
    critic_updates = []
    drifts = []
    minibatches = _minibatches(episodes, samples, config.train.minibatches)
    for number in range(config.train.updates_per_step):
        minibatch, tokens = minibatches[number % len(minibatches)]
        valued = [sample for sample in minibatch if sample.returns is not None and len(sample.positions)]
        if valued:
            critic_updates.append((learner.update_critic(valued, tokens, critic_rate), tokens))
        if number:
            for term in terms_of(config):
                minibatch = term.reweigh(episodes, minibatch, learner)
        minibatch = _with_gradient(minibatch, rate, config)
        if minibatch:
            result = learner.update(minibatch, tokens, rate)
            policy_updates.append((result, tokens))
            drifts.append(shared_token_drift(episodes, minibatch, result.first_weights))
            if config.train.guard and math.isfinite(result.grad_norm):
                fresh = [] if number or config.rollout.max_staleness else samples
                with clock("guard"):
                    rate = guard.check(learner, witnesses_of(episodes, minibatch, result.outputs, fresh), rate)
    learner.end_step()

    metrics = update_metrics(policy_updates, config) | critic_metrics(critic_updates, samples) | guard.end_step()
    metrics["learning_rate"] = rate
    metrics["shared_token_drift"] = mean(drift for drift in drifts if drift is not None)
    if spot is not None:
        metrics["sampler/mismatch"] = spot
    return metrics, trained


def _with_gradient(samples: Sequence[Sample], rate: float, config: Config) -> list[Sample]:
    return [sample for sample in samples if rate and has_gradient(sample, config.algorithm)]


def _minibatches(episodes: Sequence[Episode], samples: Sequence[Sample], count: int) -> list[tuple[list[Sample], int]]:
    """Each part's samples and N. A task's group stays whole."""
    places = {group: index % count for index, group in enumerate(dict.fromkeys(map(group_of, episodes)))}
    place = [places[group_of(episode)] for episode in episodes]
    return [
        (
            [sample for sample in samples if place[sample.episode] == part],
            first_attempt_tokens([episode for index, episode in enumerate(episodes) if place[index] == part]),
        )
        for part in range(count)
    ]


def learning_rates(config: Config, step: int, has_critic: bool) -> tuple[float, float]:
    """The policy's and the critic's.

    A decaying rate is full on the first step after the warm-up, and would reach 0 one step after the last.
    """
    train = config.train
    critic = config.algorithm.critic
    waiting = critic.warmup_steps if has_critic else 0  # steps in which the policy stands still
    rise = min(1.0, max(0, step - waiting) / max(train.warmup_steps, 1))
    before_decay = waiting + train.warmup_steps
    done = max(0, step - 1 - before_decay) / max(train.steps - before_decay, 1)
    decay = SCHEDULES[train.schedule](done)
    critic_rate = critic.learning_rate or min(10 * train.learning_rate, 1e-3)
    return train.learning_rate * rise * decay, critic_rate * decay
