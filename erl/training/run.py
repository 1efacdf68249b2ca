"""A whole run: its SFT stage, its parts, and its steps from where it left off."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from pathlib import Path

from erl.errors import RunError
from erl.planning.preflight import Inputs, sft_stage
from erl.runs.branching import Branch, adopt, adopt_sft_stage
from erl.runs.checkpoints import Checkpoint, Checkpoints
from erl.runs.history import SFT_STAGE, check_run
from erl.runs.weights import MODEL, is_run, whole_export
from erl.sampling.protocol import Sampler
from erl.system.loops import Stopped
from erl.system.processes.ranks import Ranks
from erl.system.progress import report_progress
from erl.training.interrupts import StopRequest, stop_requests
from erl.training.loop import Loop, reason_to_end
from erl.training.monitor import Monitor
from erl.training.parts import open_parts, open_trainer
from erl.training.saving.checkpointing import CheckpointWriter
from erl.training.saving.recorder import Recorder
from erl.training.saving.saver import Saver
from erl.training.saving.store import Store

log = logging.getLogger(__name__)


def run(inputs: Inputs, ranks: Ranks, sampler: Sampler | None = None) -> None:
    """Bring the run in `run.dir` to its last step. A `sampler` that is passed in is used, and left open."""
    with stop_requests() as stop:
        try:
            _run(inputs, ranks, sampler, stop)
        except Stopped:
            state = _saved_state(Path(inputs.config.run.dir))
            raise RunError(f"{state}, as {stop.cause}. The same command resumes.") from None


def _run(inputs: Inputs, ranks: Ranks, sampler: Sampler | None, stop: StopRequest) -> None:
    config = inputs.config
    with contextlib.ExitStack() as stack:
        report_progress("opening the run folder")
        store = stack.enter_context(contextlib.closing(Store(inputs, ranks)))
        own = store.rewind()
        store.on_first(lambda folder: folder.note_code(inputs.code, 0 if own is None else own.step))
        if own is not None and _has_finished(inputs, store, own):
            log.info(f"{store.path} has finished its {own.step} steps. Raise train.steps to go on.")
            return
        checkpoint = own
        if own is None and inputs.branch is not None and config.run.start_from is not None:
            checkpoint = _branch_off(inputs, store, inputs.branch)
        if config.sft.steps:
            inputs = _after_sft(inputs, ranks, stop)
        if own is not None:
            log.info(f"Resuming {store.path} after step {own.step}.")

        with stop.at_once():
            if ranks.any(stop.asked()):
                raise Stopped
            opening = open_parts(inputs, ranks, training=True, should_stop=stop.asked, sampler=sampler)
            parts = stack.enter_context(opening)
            store.bind_template(parts.chat.tokenizer.chat_template, resuming=own is not None)
            trainer = stack.enter_context(open_trainer(parts, checkpoint))
            store.bind_model(trainer.learner.origin if trainer.learner else "", checkpoint)

        monitor = Monitor(config, ranks)
        stack.enter_context(monitor.showing(trainer.done + 1))
        writer = CheckpointWriter(store, config.run.keep_checkpoints, saved=0 if own is None else own.step)
        saver = Saver(store, trainer, parts.chat, stack.enter_context(writer))
        Loop(parts, trainer, store, Recorder(store, config), saver, monitor).run(store.last_metrics())


def _has_finished(inputs: Inputs, store: Store, checkpoint: Checkpoint) -> bool:
    reason = reason_to_end(inputs.config, checkpoint.step, store.last_success())
    if reason is None:
        return False
    exports = not inputs.config.algorithm.lessons_only
    if exports and store.ranks.on_first(lambda: _exported_step(store.path)) != checkpoint.step:
        return False
    store.note_ending(reason, checkpoint.step)
    return True


def _branch_off(inputs: Inputs, store: Store, branch: Branch) -> Checkpoint:
    log.info(f"Starting {store.path} from {branch.checkpoint}.")
    checkpoint = store.on_first(functools.partial(adopt, branch=branch))
    if inputs.config.sft.steps:
        report_progress("copying the SFT stage's model")
        store.on_first(functools.partial(adopt_sft_stage, branch=branch))
    return checkpoint


def _after_sft(inputs: Inputs, ranks: Ranks, stop: StopRequest) -> Inputs:
    """Once the stage has finished, its model is all that is read of it."""
    stage = sft_stage(inputs)
    folder = Path(stage.config.run.dir)
    if ranks.on_first(lambda: _exported_step(folder)) != stage.config.train.steps:
        _run(stage, ranks, None, stop)
    return dataclasses.replace(inputs, model=str(folder / MODEL))


def _exported_step(folder: Path) -> int | None:
    """The step of the run's last export, if model/ still holds that."""
    facts = check_run(folder) if is_run(str(folder)) else {}
    model = whole_export(folder, facts, MODEL)
    return model["step"] if model is not None and model["step"] == facts.get("exported_step") else None


def _saved_state(folder: Path) -> str:
    for run_folder, stage in ((folder, ""), (folder / SFT_STAGE, " of the SFT stage")):
        steps = Checkpoints(run_folder).folders()
        if steps:
            return f"Saved step {max(steps)}{stage} and stopped"
    return "Stopped before the first step ended"
