"""Saves a run's weights: checkpoints to resume from, and the models to use."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from erl.chat.chat import Chat
from erl.runs.folder import RunFolder
from erl.runs.history import read_metrics
from erl.runs.scores import best_is_comparable
from erl.runs.weights import ADAPTER, BEST, MODEL
from erl.system.files import begin_folder
from erl.system.progress import report_progress
from erl.training.saving.checkpointing import CheckpointWriter, Contents
from erl.training.saving.store import Store
from erl.training.step.trainer import Trainer

log = logging.getLogger(__name__)


class Saver:
    def __init__(self, store: Store, trainer: Trainer, chat: Chat, writer: CheckpointWriter) -> None:
        self._store = store
        self._trainer = trainer
        self._chat = chat
        self._writer = writer
        self._tried = writer.saved
        if trainer.learner is not None:
            trainer.learner.before_change = writer.wait
        best = store.whole_export(BEST) if trainer.config.run.keep_best else None
        self._best_is_of_other_tasks = best is not None and not store.on_first(
            lambda folder: best_is_comparable(best, read_metrics(folder.path), store.eval_digest)
        )
        self._best_success = None if best is None or self._best_is_of_other_tasks else best["success"]
        self.note_step_end()

    @property
    def saved(self) -> int:
        """The step of the newest checkpoint that is known to be whole."""
        return self._writer.saved

    def note_step_end(self) -> None:
        """What a checkpoint of this step holds. The next step may change the memory and the feed, and then fail."""
        self._memory = copy.deepcopy(self._trainer.memory.state())
        self._feed = self._trainer.feed.state()
        self._updates = self._updates_begun()

    @property
    def is_sound(self) -> bool:
        """Whether the weights are still those with which the last step ended."""
        return self._updates == self._updates_begun()

    def start_checkpoint(self) -> None:
        """Of the last step that ended, unless that has been tried. It is written while the next step goes on."""
        step = self._trainer.done
        if step == self._tried:
            return
        self._writer.wait()
        self._tried = step
        report_progress("saving")
        learner = self._trainer.learner
        shards = learner.shards() if learner else {}
        records = learner.records() if learner else {}
        self._writer.start(Contents(step, self._memory, self._feed, shards, records))

    def finish_checkpoint(self) -> None:
        """Wait for the one that is being written, if any."""
        self._writer.wait()

    def save_checkpoint(self) -> None:
        self.start_checkpoint()
        self.finish_checkpoint()

    def keep_if_best(self, success: float | None) -> None:
        """`success` is that of the present weights, if they were evaluated. Of equal scores the first is kept."""
        if not self._trainer.config.run.keep_best or success is None:
            return
        if self._best_is_of_other_tasks:
            self._store.on_first(_set_best_aside)
            self._best_is_of_other_tasks = False
        if self._best_success is None or success > self._best_success:
            self._export(BEST, self._write_model, success=success, digest=self._store.eval_digest)
            self._best_success = success

    def export(self) -> None:
        if self._trainer.learner is None:
            return
        self._export(MODEL, self._write_model)
        if self._trainer.config.model.lora_rank:
            self._export(ADAPTER, self._trainer.learner.export_adapter)
        self._store.on_first(lambda folder: folder.note(exported_step=self._trainer.done))

    def _updates_begun(self) -> list[int]:
        learner = self._trainer.learner
        return [optimizer.begun for optimizer in learner.optimizers.values()] if learner else []

    def _write_model(self, folder: Path) -> None:
        assert self._trainer.learner is not None
        self._trainer.learner.export_model(folder, self._chat)

    def _export(self, name: str, write: Callable[[Path], None], **facts: Any) -> None:
        report_progress(f"writing {name}/")
        store = self._store
        with store.explaining(f"{name}/"):
            partial = store.on_first(lambda folder: begin_folder(folder.path / name))
            with store.removing_on_failure(partial):
                write(partial)
                files = store.list_files(partial)
                step = self._trainer.done
                store.on_first(lambda folder: folder.publish_export(name, partial, files, step=step, **facts))


def _set_best_aside(folder: RunFolder) -> None:
    """Its score cannot be compared with the new ones, and its weights may be nowhere else."""
    if (folder.path / BEST).exists():
        aside = folder.set_export_aside(BEST)
        log.warning(f"{BEST}/ was chosen on other tasks, or with other sampling or code. Moved it to {aside.name}.")
