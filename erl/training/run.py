"""A whole run, from its inputs to each step: its folder, its SFT stage, its parts, and the loop."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import traceback
from pathlib import Path

from erl.errors import InputError, RunError
from erl.evaluation.scores import summarise
from erl.planning.fingerprints import template_digest
from erl.planning.from_checkpoints import lessons_for
from erl.planning.memory.remedies import advice
from erl.planning.preflight import TrainingInputs, sft_stage
from erl.runs.callbacks import FinishedStep, call_back
from erl.runs.endings import Ending, Reason, budget_spent, ending_after
from erl.runs.folder import RunFolder
from erl.runs.scores import DIGEST, TRAINED_ON
from erl.runs.weights import MODEL, exported_step
from erl.sampling.protocol import Sampler
from erl.system.loops import Stopped
from erl.system.processes.ranks import Ranks
from erl.system.progress import report_progress
from erl.system.secrets import redact
from erl.training.monitor import Monitor
from erl.training.parts import Parts, open_parts, open_trainer
from erl.training.process import working
from erl.training.saver import Saver
from erl.training.step.metrics import Metrics, Stopwatch
from erl.training.step.trainer import StepResult, Trainer
from erl.training.stopping import Agreement, StopRequest, stop_requests

log = logging.getLogger(__name__)


def train(inputs: TrainingInputs) -> None:
    if not inputs.plan.fits:
        log.warning(f"By the plan that --dry-run prints, this run may not fit in memory. {advice(inputs.plan)}")
    with working(inputs) as (inputs, ranks):
        run(inputs, ranks)


def run(inputs: TrainingInputs, ranks: Ranks, sampler: Sampler | None = None) -> None:
    """Bring the run in `run.dir` to its last step. A `sampler` that is passed in is used, and left open."""
    with stop_requests(Path(inputs.config.run.dir)) as stop:
        _run(inputs, ranks, sampler, stop)


def _run(inputs: TrainingInputs, ranks: Ranks, sampler: Sampler | None, stop: StopRequest) -> None:
    config = inputs.config
    with contextlib.ExitStack() as stack:
        report_progress("opening the run folder")
        folder = RunFolder(config, ranks, inputs.fingerprints, inputs.eval_digest)
        stack.callback(folder.close)
        own = folder.rewind()
        saved = 0 if own is None else own.step
        folder.note_code(inputs.code, saved)
        if own is not None and _has_finished(inputs, folder, saved):
            return
        checkpoint = own
        if own is None and inputs.branch is not None:
            log.info(f"Starting {folder.path} from {inputs.branch.checkpoint}.")
            checkpoint = folder.adopt(inputs.branch)
        if config.sft.steps:
            inputs = _after_sft(inputs, ranks, stop)
        if own is not None:
            log.info(f"Resuming {folder.path} after step {saved}.")

        with stop.at_once():
            if ranks.any(stop.asked()):
                raise Stopped
            opening = open_parts(inputs, ranks, should_stop=stop.asked, sampler=sampler)
            parts = stack.enter_context(opening)
            folder.bind_template(template_digest(parts.chat.tokenizer.chat_template), resuming=own is not None)
            trainer = stack.enter_context(open_trainer(parts, checkpoint))
            folder.bind_model(trainer.learner.origin if trainer.learner else "", checkpoint)

        monitor = Monitor(config, trainer.done + 1, stack) if ranks.rank == 0 else None
        saver = stack.enter_context(Saver(folder, trainer, parts.chat, saved))
        Loop(parts, trainer, folder, saver, monitor).run()


def _has_finished(inputs: TrainingInputs, folder: RunFolder, step: int) -> bool:
    ending = ending_after(step, folder.tally(), inputs.config)
    if ending is None:
        return False
    exports = not inputs.config.algorithm.lessons_only
    if exports and folder.ranks.on_first(lambda: exported_step(folder.path)) != step:
        return False
    _fail_if_wanting(ending, folder, step)
    folder.note_ending(ending.reason, step)
    log.info(f"{folder.path} {ending.why}. {ending.way_on} to go on.")
    return True


def _fail_if_wanting(ending: Ending | None, folder: RunFolder, step: int) -> None:
    """For a run that is saved and exported. A script must not take one that could not learn for a success."""
    if ending is not None and ending.remedy:
        message = f"The run {ending.why}. {ending.remedy}"
        folder.note_ending(ending.reason, step, message)
        raise RunError(f"{message} {ending.way_on} to go on as it is.")


def _after_sft(inputs: TrainingInputs, ranks: Ranks, stop: StopRequest) -> TrainingInputs:
    """Once the stage has finished, its model is all that is read of it."""
    stage = sft_stage(inputs)
    folder = Path(stage.config.run.dir)
    if ranks.on_first(lambda: exported_step(folder)) != stage.config.train.steps:
        _run(stage, ranks, None, stop)
    return dataclasses.replace(inputs, model=str(folder / MODEL))


@dataclasses.dataclass
class Loop:
    """A run's steps: train, evaluate, record, save. However they end, what is finished and sound is saved."""

    parts: Parts[TrainingInputs]
    trainer: Trainer
    folder: RunFolder
    saver: Saver
    monitor: Monitor | None  # on rank 0

    def __post_init__(self) -> None:
        self._began = self.trainer.done  # the step that this start goes on from
        self._recorded = self.trainer.done
        self._unrecorded: StepResult | None = None  # a step that waits for its evaluation
        self._tally = self.folder.tally()

    def run(self) -> None:
        agreement = Agreement(self.parts.ranks)
        try:
            self._catch_up()
            reason = self._reason_to_end()
            while reason is None:
                reason = self._step()
            self.saver.save_checkpoint()
            self.saver.export()
        except KeyboardInterrupt:
            self.folder.note_ending(Reason.STOPPED, self._recorded)
            raise
        except Stopped:
            self.folder.note_ending(Reason.STOPPED, self.trainer.done)
            self._save_finished_steps()
            raise
        except BaseException as fault:
            self.folder.note_ending(Reason.FAILED, self.trainer.done, redact(str(fault) or type(fault).__name__))
            if self.trainer.done > self._saved and agreement.all_have_stopped(fault):
                self._save_after(fault)
            raise
        _fail_if_wanting(self._ending(), self.folder, self.trainer.done)
        self.folder.note_ending(reason, self.trainer.done)

    def _step(self) -> Reason | None:
        if self.parts.ranks.any(self.parts.should_stop()):
            raise Stopped
        result = self.trainer.step(self.saver.wait)
        self.saver.note_step_end()
        self._unrecorded = result
        self._tally = self.parts.ranks.on_first(lambda: self._tally.after_step(result.metrics))  # clocks differ
        metrics = result.metrics | (self._evaluate() if self._evaluation_due() else {})
        self._record(metrics, result)
        self.folder.note_edits(self.trainer.done)
        self.saver.keep_if_best(metrics.get("eval/success"))
        reason = self._reason_to_end()
        self.saver.wait()  # for an earlier step's checkpoint, if this one had no update to wait for it
        if reason is not None or self._checkpoint_due():
            self.saver.start_checkpoint()
        if self._call_back(metrics, result) and reason is None:
            log.info(f"A callback ended the run after step {self.trainer.done}.")
            return Reason.CALLBACK
        return reason

    def _ending(self) -> Ending | None:
        return ending_after(self.trainer.done, self._tally, self.trainer.config)

    def _reason_to_end(self) -> Reason | None:
        ending = self._ending()
        if ending is None:
            return None
        if ending.reason is not Reason.STEPS and not ending.remedy:
            log.info(f"The run {ending.why}.")
        return ending.reason

    def _catch_up(self) -> None:
        """The evaluation before the first step, or one that was cut short."""
        if self._evaluation_due() and not self.trainer.done:
            self._record({"step": 0} | self._evaluate(), None)
        elif self._evaluation_due() and "eval/success" not in (metrics := self.folder.last_metrics()):
            self.folder.amend_metrics(metrics | self._evaluate())
        self.saver.keep_if_best(self._tally.scores.get(self.trainer.done))

    def _checkpoint_due(self) -> bool:
        """A branch saves its first step, and from then on no longer needs the run that it began from."""
        every = self.trainer.config.run.checkpoint_every
        return self.saver.saved < self._began or (every > 0 and self.trainer.done % every == 0)

    def _evaluation_due(self) -> bool:
        config = self.trainer.config
        if not (config.eval.every and self.parts.inputs.eval_tasks):
            return False
        done = self.trainer.done
        return done % config.eval.every == 0 or budget_spent(done, self._tally, config) is not None

    def _evaluate(self) -> Metrics:
        inputs = self.parts.inputs
        clock = Stopwatch(self.parts.ranks.device)
        with clock("eval"):
            self.trainer.sync()
            lessons = None
            if self.trainer.config.algorithm.lessons_only:
                lessons = lessons_for(self.trainer.memory, inputs.eval_tasks)
            played = self.parts.play_evaluation(lessons)
        scores = summarise(played, self.trainer.config)
        self._tally = self._tally.after_evaluation(self.trainer.done, scores.get("eval/success"))
        self.folder.record_evaluation(self.trainer.done, played)
        return scores | {DIGEST: inputs.eval_digest, TRAINED_ON: inputs.trained_on} | clock.times

    def _record(self, metrics: Metrics, result: StepResult | None) -> None:
        """`result` is None for step 0, which is an evaluation alone."""
        self._unrecorded = None
        report_progress("recording")
        if result is not None and not self.trainer.config.algorithm.supervised:
            step = self.trainer.done
            self.folder.record_experience(step, result.episodes, result.samples, result.trained, result.remembered)
        self.folder.record_metrics(metrics)
        self._recorded = self.trainer.done
        self.parts.ranks.on_first(lambda: self.monitor.show(metrics, result) if self.monitor else None)

    def _call_back(self, metrics: Metrics, result: StepResult) -> bool:
        callbacks = self.trainer.config.run.callbacks
        if not callbacks:
            return False
        self.saver.wait()  # they may read the checkpoint
        finished = FinishedStep(self.trainer.done, dict(metrics), tuple(result.episodes), self.folder.path)
        return self.parts.ranks.on_first(lambda: call_back(callbacks, finished))

    @property
    def _saved(self) -> int:
        """The step that the same command would go on from."""
        return max(self._began, self.saver.saved)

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
