"""Writes a run's weights: checkpoints to resume from, and the models to use."""

from __future__ import annotations

import copy
import functools
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from erl.errors import RunError
from erl.rollout.chat import Chat
from erl.runs.exports import ADAPTER, BEST, MODEL
from erl.runs.folder import RunFolder
from erl.system.files import begin_folder
from erl.system.progress import report_progress
from erl.training.metrics import Metrics
from erl.training.store import Store
from erl.training.trainer import Trainer


class Saver:
    def __init__(self, store: Store, trainer: Trainer, chat: Chat, saved: int) -> None:
        self._store = store
        self._trainer = trainer
        self._chat = chat
        self.saved = saved  # the step of the run's newest checkpoint
        self._tried = saved
        best = store.whole_export(BEST) if trainer.config.run.keep_best else None
        self._best_success = None if best is None else best["success"]
        self.note_step_end()

    def note_step_end(self) -> None:
        """What a checkpoint of this step holds. The next step may change the memory, and then fail."""
        self._memory = copy.deepcopy(self._trainer.memory.state())
        self._updates = self._updates_begun()

    @property
    def is_sound(self) -> bool:
        """Whether the weights are still those with which the last step ended."""
        return self._updates == self._updates_begun()

    def save_checkpoint(self) -> None:
        """Of the last step that ended, unless that has been tried."""
        step = self._trainer.done
        if step == self._tried:
            return
        self._tried = step

        def commit(partial: Path, folder: RunFolder) -> None:
            folder.flush_records()
            folder.checkpoints.commit(partial, step, self._memory, self._trainer.config.run.keep_checkpoints)

        report_progress("saving")
        self._fill(
            f"the checkpoint of step {step}",
            lambda folder: folder.checkpoints.begin(step),
            self._write_weights,
            commit,
        )
        self.saved = step

    def keep_if_best(self, metrics: Metrics) -> None:
        """`metrics` are those of the present weights. Of equal scores the first is kept."""
        success = metrics.get("eval/success")
        if not self._trainer.config.run.keep_best or success is None:
            return
        if self._best_success is None or success > self._best_success:
            self._export(BEST, self._write_model, success=success)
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

    def _write_weights(self, folder: Path) -> None:
        if self._trainer.learner is not None:
            self._trainer.learner.save(folder)

    def _write_model(self, folder: Path) -> None:
        assert self._trainer.learner is not None
        self._trainer.learner.export_model(folder, self._chat)

    def _export(self, name: str, write: Callable[[Path], None], **facts: Any) -> None:
        report_progress(f"writing {name}/")
        self._fill(
            f"{name}/",
            lambda folder: begin_folder(folder.path / name),
            write,
            lambda partial, folder: folder.publish_export(name, partial, step=self._trainer.done, **facts),
        )

    def _fill(
        self,
        what: str,
        begin: Callable[[RunFolder], Path],
        write: Callable[[Path], None],
        finish: Callable[[Path, RunFolder], None],
    ) -> None:
        partial = None
        try:
            partial = self._store.on_first(begin)
            write(partial)
            self._store.on_first(functools.partial(finish, partial))
        except OSError as error:
            if partial is not None and self._store.ranks.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)
            raise RunError(
                f"Could not write {what} in {self._store.path}: {error}. Earlier checkpoints are whole, and once there "
                "is room the same command resumes from the last."
            ) from error
