"""A whole run: resume, step, evaluate, save, export."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from dataclasses import dataclass

from erl.config.schema import Config
from erl.errors import RunError
from erl.evaluation.scores import summarise
from erl.experience.collect import Stopped
from erl.planning.preflight import Inputs, sft_stage
from erl.sampling.protocol import Sampler
from erl.system.ranks import Ranks
from erl.training.interrupts import stop_requests
from erl.training.metrics import Metrics, Stopwatch
from erl.training.monitor import Monitor
from erl.training.parts import Parts, open_parts, open_trainer
from erl.training.recorder import Recorder
from erl.training.saving import Saver
from erl.training.store import Store
from erl.training.trainer import StepResult, Trainer

log = logging.getLogger(__name__)


def run(inputs: Inputs, ranks: Ranks, sampler: Sampler | None = None) -> None:
    """Bring the run in `run.dir` to its last step. A `sampler` that is passed in is used, and left open."""
    config = inputs.config
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(contextlib.closing(Store(inputs, ranks)))
        checkpoint = store.rewind()
        last_metrics = store.last_metrics()
        if checkpoint is not None and _finished(config, last_metrics) and store.exported_step() == checkpoint.step:
            log.info(f"{store.path} has finished its {checkpoint.step} steps. Raise train.steps to go on.")
            return
        if config.sft.steps:
            inputs = _after_sft(inputs, ranks)
        if checkpoint is not None:
            log.info(f"Resuming {store.path} after step {checkpoint.step}.")

        monitor = Monitor(config, ranks)
        should_stop = stack.enter_context(stop_requests())
        parts = stack.enter_context(open_parts(inputs, ranks, training=True, should_stop=should_stop, sampler=sampler))
        trainer = stack.enter_context(open_trainer(parts, checkpoint))
        store.bind_model(trainer.learner.origin, resuming=checkpoint is not None)
        stack.enter_context(monitor.showing(trainer.done + 1))
        saver = Saver(store, trainer, parts.chat)
        _Loop(parts, trainer, Recorder(store, config), saver, monitor, saved=trainer.done).run(last_metrics)
        saver.export()


def _after_sft(inputs: Inputs, ranks: Ranks) -> Inputs:
    stage = sft_stage(inputs)
    run(stage, ranks)
    return dataclasses.replace(inputs, model=f"{stage.config.run.dir}/model")


def _finished(config: Config, metrics: Metrics) -> bool:
    goal = config.eval.stop_at
    reached_goal = goal is not None and metrics.get("eval/success", 0) >= goal
    return reached_goal or metrics.get("step", 0) >= config.train.steps


@dataclass
class _Loop:
    parts: Parts
    trainer: Trainer
    recorder: Recorder
    saver: Saver
    monitor: Monitor
    saved: int  # the step of the newest checkpoint

    def run(self, metrics: Metrics) -> None:
        """`metrics` are those of the step that the run resumes after, if any."""
        try:
            metrics = self._catch_up(metrics)
            while not _finished(self.trainer.config, metrics):
                metrics = self._step()
        except Stopped:
            self._save()
            done = self.trainer.done
            state = f"Saved step {done} and stopped" if done else "Stopped before the first step ended"
            raise RunError(f"{state}, as a signal asked. The same command resumes.") from None

    def _catch_up(self, metrics: Metrics) -> Metrics:
        """The evaluation before the first step, or one that a signal cut short."""
        if self._evaluation_due() and not self.trainer.done:
            self._record({"step": 0} | self._evaluate(), None)
        elif self._evaluation_due() and "eval/success" not in metrics:
            metrics = metrics | self._evaluate()
            self.recorder.amend(metrics)
        return metrics

    def _step(self) -> Metrics:
        config = self.trainer.config
        if self.parts.ranks.any(self.parts.should_stop()):
            raise Stopped
        result = self.trainer.step()
        metrics = result.metrics
        try:
            if self._evaluation_due():
                metrics = metrics | self._evaluate()
        finally:  # the step happened, whatever became of its evaluation
            self._record(metrics, result)
        every = config.run.checkpoint_every
        if _finished(config, metrics) or (every and self.trainer.done % every == 0):
            self._save()
        return metrics

    def _evaluation_due(self) -> bool:
        config = self.trainer.config
        if not (config.eval.every and self.parts.inputs.eval_tasks):
            return False
        return self.trainer.done % config.eval.every == 0 or self.trainer.done == config.train.steps

    def _evaluate(self) -> Metrics:
        clock = Stopwatch(self.parts.ranks.device)
        with clock("eval"):
            self.trainer.sync()
            played = self.parts.play_evaluation()
        return summarise(played, self.trainer.config) | clock.times

    def _record(self, metrics: Metrics, result: StepResult | None) -> None:
        self.recorder.record(metrics, result)
        self.monitor.step(metrics, result)

    def _save(self) -> None:
        if self.saved < self.trainer.done:
            self.saver.save_checkpoint()
            self.saved = self.trainer.done
