"""One training step, for every algorithm: collect, score, assign credit, update."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from erl.collection.feed import Feed
from erl.config.schema import Config
from erl.credit.terms import assign_credit, make_rows, no_signal, score, without_gradient
from erl.experience.memory import Memory, NoMemory
from erl.learning.learner import Learner
from erl.sampling.protocol import Sampler
from erl.system.processes.ranks import Ranks
from erl.system.progress import report_progress
from erl.training.step.guards import Guards, spot_mismatch
from erl.training.step.metrics import Metrics, Stopwatch, episode_metrics, lag_metrics, peak_memory_gb, replay_metrics
from erl.training.step.updates import update
from erl.types import Episode, Remembered, Sample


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
    learner: Learner | None  # None under `algorithm.lessons_only`, where the sampler keeps the model's own weights
    sampler: Sampler | None
    guards: Guards
    memory: Memory = field(default_factory=NoMemory)
    done: int = 0  # steps, which is also the version of the learner's weights
    _synced: bool = False

    def step(self) -> StepResult:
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
                result = self._learn(self.learner, episodes, step, clock)
        self.done = step
        costs = clock.times | {"memory/peak_gb": peak_memory_gb(self.ranks.device)}
        return replace(result, metrics={"step": step, "tokens/sampled": 0} | measured | result.metrics | costs)

    def sync(self) -> None:
        """Wake the sampler with the learner's weights, unless it has them."""
        if self.learner is not None and self.sampler is not None and not self._synced:
            report_progress("sending weights to the sampler")
            self.feed.pause()
            weights = self.learner.weights(checkpoint_format=self.sampler.reads_checkpoint_format)
            self.sampler.load_weights(weights, self.done)
            self._synced = True

    def _collect(self, step: int) -> tuple[list[Episode], Metrics]:
        config = self.config
        episodes = self.feed.episodes(step, self.memory)
        if config.algorithm.supervised:
            return episodes, {}
        version = 0 if self.learner is None else self.done
        self.guards.check_episodes(episodes, version, config.rollout.max_staleness)
        metrics = episode_metrics(episodes, config.rollout)
        if config.rollout.max_staleness:
            metrics |= lag_metrics(episodes, version)
        if config.algorithm.name == "erl" and config.algorithm.retry_from == "mistake":
            metrics |= replay_metrics(episodes)
        return episodes, metrics

    def _learn(self, learner: Learner, episodes: list[Episode], step: int, clock: Stopwatch) -> StepResult:
        config = self.config
        with clock("sync"):
            self._rest_sampler()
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
            metrics, trained = self._update(learner, episodes, rows, samples, step)
        metrics |= {"model/bits": self.guards.bits}
        return StepResult(metrics | no_signal(episodes, samples), episodes, samples, trained, remembered)

    def _update(
        self, learner: Learner, episodes: list[Episode], rows: list[Sample], samples: list[Sample], step: int
    ) -> tuple[Metrics, list[Sample]]:
        """Only on replies of the learner's own weights is a gap the sampler's fault. On older ones it is the lag."""
        fresh = spot_mismatch(self.feed.fresh, learner)
        self.guards.check_mismatch(fresh)
        metrics, trained = update(learner, episodes, rows, samples, self.config, step)
        if self.config.rollout.max_staleness:
            metrics |= {"sampler/mismatch": fresh, "lag/gap": metrics["sampler/mismatch"]}
        self.guards.check_mismatch(metrics["sampler/mismatch"])
        return metrics, trained

    def _rest_sampler(self) -> None:
        if self.sampler is not None:
            self.sampler.sleep()
        self._synced = False
