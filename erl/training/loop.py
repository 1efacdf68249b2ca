"""A run's steps: train, evaluate, record, save. However they end, what is finished and sound is saved."""

from __future__ import annotations

import logging
import traceback
from dataclasses import dataclass, field

from erl.config.schema import Config
from erl.errors import InputError, RunError
from erl.evaluation.scores import summarise
from erl.planning.remembered_lessons import lessons_for
from erl.runs.callbacks import FinishedStep, call_back
from erl.runs.scores import DIGEST, TRAINED_ON
from erl.system.loops import Stopped
from erl.system.secrets import redact
from erl.training.agreement import Agreement
from erl.training.monitor import Monitor
from erl.training.parts import Parts
from erl.training.saving.recorder import Recorder
from erl.training.saving.saver import Saver
from erl.training.saving.store import Reason, Store
from erl.training.step.metrics import Metrics, Stopwatch
from erl.training.step.trainer import StepResult, Trainer

log = logging.getLogger(__name__)


def reason_to_end(config: Config, step: int, success: float | None) -> Reason | None:
    goal = config.eval.stop_at
    if goal is not None and success is not None and success >= goal:
        return "goal"
    return "steps" if step >= config.train.steps else None


@dataclass
class Loop:
    parts: Parts
    trainer: Trainer
    store: Store
    recorder: Recorder
    saver: Saver
    monitor: Monitor
    _began: int = field(init=False)  # the step that this start goes on from
    _recorded: int = field(init=False)
    _unrecorded: StepResult | None = None  # a step that waits for its evaluation

    def __post_init__(self) -> None:
        self._began = self.trainer.done
        self._recorded = self.trainer.done

    def run(self, metrics: Metrics) -> None:
        """`metrics` are those of the step that the run resumes after, if any."""
        agreement = Agreement(self.parts.ranks)
        try:
            reason = self._train(metrics)
            self.saver.save_checkpoint()
            self.saver.export()
        except KeyboardInterrupt:
            self.store.note_ending("stopped", self._recorded)
            raise
        except Stopped:
            self.store.note_ending("stopped", self.trainer.done)
            self._save_finished_steps()
            raise
        except BaseException as fault:
            self.store.note_ending("failed", self.trainer.done, redact(str(fault) or type(fault).__name__))
            if self.trainer.done > self._saved and agreement.all_have_stopped(fault):
                self._save_after(fault)
            raise
        self.store.note_ending(reason, self.trainer.done)

    @property
    def _saved(self) -> int:
        """The step that the same command would go on from."""
        return max(self._began, self.saver.saved)

    def _train(self, metrics: Metrics) -> Reason:
        reason = reason_to_end(self.trainer.config, self.trainer.done, self._catch_up(metrics))
        while reason is None:
            reason = self._step()
        return reason

    def _catch_up(self, metrics: Metrics) -> float | None:
        """The evaluation before the first step, or one that was cut short. Returns the score that may end the run."""
        if self._evaluation_due() and not self.trainer.done:
            self._record({"step": 0} | self._evaluate(), None)
        elif self._evaluation_due() and "eval/success" not in metrics:
            self.recorder.amend(metrics | self._evaluate())
        success = self.store.last_success()
        self.saver.keep_if_best(success)
        return success if self.trainer.done else None  # a run takes at least one step

    def _step(self) -> Reason | None:
        if self.parts.ranks.any(self.parts.should_stop()):
            raise Stopped
        result = self.trainer.step()
        self.saver.note_step_end()
        self._unrecorded = result
        metrics = result.metrics | (self._evaluate() if self._evaluation_due() else {})
        self._record(metrics, result)
        self.store.note_edits(self.trainer.done)
        self.saver.keep_if_best(metrics.get("eval/success"))
        reason = reason_to_end(self.trainer.config, self.trainer.done, metrics.get("eval/success"))
        self.saver.finish_checkpoint()  # an earlier step's, if this one made no update to wait for it
        if reason is not None or self._checkpoint_due():
            self.saver.start_checkpoint()
        if self._call_back(metrics, result) and reason is None:
            log.info(f"A callback ended the run after step {self.trainer.done}.")
            return "callback"
        return reason

    def _checkpoint_due(self) -> bool:
        """A branch saves its first step, and from then on no longer needs the run that it began from."""
        every = self.trainer.config.run.checkpoint_every
        return self.saver.saved < self._began or (every > 0 and self.trainer.done % every == 0)

    def _evaluation_due(self) -> bool:
        config = self.trainer.config
        if not (config.eval.every and self.parts.inputs.eval_tasks):
            return False
        return self.trainer.done % config.eval.every == 0 or self.trainer.done == config.train.steps

    def _evaluate(self) -> Metrics:
        clock = Stopwatch(self.parts.ranks.device)
        with clock("eval"):
            self.trainer.sync()
            parts = self.parts
            if self.trainer.config.algorithm.lessons_only:
                parts = parts.with_lessons(lessons_for(self.trainer.memory, parts.inputs.eval_tasks))
            played = parts.play_evaluation()
        scores = summarise(played, self.trainer.config)
        self.recorder.record_evaluation(self.trainer.done, played)
        return scores | {DIGEST: parts.inputs.eval_digest, TRAINED_ON: parts.inputs.trained_on} | clock.times

    def _record(self, metrics: Metrics, result: StepResult | None) -> None:
        self._unrecorded = None
        self.recorder.record(metrics, result)
        self._recorded = self.trainer.done
        self.monitor.step(metrics, result)

    def _call_back(self, metrics: Metrics, result: StepResult) -> bool:
        callbacks = self.trainer.config.run.callbacks
        if callbacks:
            self.saver.finish_checkpoint()  # they may read it
        finished = FinishedStep(self.trainer.done, dict(metrics), tuple(result.episodes), self.store.path)
        return bool(callbacks) and self.parts.ranks.on_first(lambda: call_back(callbacks, finished))

    def _save_finished_steps(self) -> None:
        """A step happened, whatever became of its evaluation. No checkpoint is ever newer than the records."""
        result = self._unrecorded
        if result is not None:
            self._record(result.metrics, result)
        if self._saved < self.trainer.done == self._recorded:
            self.saver.save_checkpoint()
        if result is not None:
            self._call_back(result.metrics, result)

    def _save_after(self, fault: BaseException) -> None:
        """The fault stays the news, even if this fails too."""
        done = self.trainer.done
        traceback.clear_frames(fault.__traceback__)  # they may hold a pass's activations
        if self.parts.ranks.any(not self.saver.is_sound):
            log.warning(f"The fault came after the weights had moved on from step {done}, so they are not saved.")
        else:
            try:
                self._save_finished_steps()
            except (InputError, RunError, OSError, RuntimeError, MemoryError) as error:
                log.warning(f"While saving step {done}: {error}")
        if self._saved == done:
            log.info(f"Saved step {done}. The same command resumes from there.")
        else:
            log.info(f"The same command resumes after step {self._saved}.")
