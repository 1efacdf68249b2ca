"""Writes down what a step did: its metrics, its episodes, its evaluation and what it added to the memory."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from erl.config.schema import Config
from erl.evaluation.scores import Played
from erl.runs.episodes import episode_records
from erl.runs.folder import RunFolder
from erl.runs.history import EVALUATIONS, read_metrics
from erl.system.progress import report_progress
from erl.training.saving.store import Store
from erl.training.step.metrics import Metrics
from erl.training.step.trainer import StepResult
from erl.types import Episode


@dataclass(frozen=True)
class Recorder:
    store: Store
    config: Config

    def record(self, metrics: Metrics, result: StepResult | None) -> None:
        """`result` is None for step 0, which is an evaluation alone."""

        def write(folder: RunFolder) -> None:
            if result is not None and not self.config.algorithm.supervised:
                self._write_experience(folder, metrics["step"], result)
            folder.append("metrics.jsonl", [metrics])

        report_progress("recording")
        self.store.on_first(write)

    def record_evaluation(self, step: int, played: Played) -> None:
        def write(folder: RunFolder) -> None:
            episodes = [
                Episode(task, slot, member, attempt)
                for slot, (task, attempts) in enumerate(played)
                for member, attempt in enumerate(attempts)
            ]
            records = zip(episodes, episode_records(episodes, samples=[], trained=[]), strict=True)
            folder.write_episodes(step, [record | {"kind": each.task.kind} for each, record in records], EVALUATIONS)

        if self.config.run.episodes_every:
            report_progress("recording")
            self.store.on_first(write)

    def amend(self, metrics: Metrics) -> None:
        """Replace the last step's metrics."""
        self.store.on_first(lambda folder: folder.rewrite("metrics.jsonl", [*read_metrics(folder.path)[:-1], metrics]))

    def _write_experience(self, folder: RunFolder, step: int, result: StepResult) -> None:
        every = self.config.run.episodes_every
        if every and step % every == 0:
            folder.write_episodes(step, episode_records(result.episodes, result.samples, result.trained))
        if result.remembered:
            folder.append("memory.jsonl", [{"step": step, **dataclasses.asdict(each)} for each in result.remembered])
