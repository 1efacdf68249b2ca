"""Writes a run's weights: checkpoints to resume from, and the models to use."""

from __future__ import annotations

import functools
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from erl.errors import RunError
from erl.rollout.chat import Chat
from erl.runs.folder import RunFolder
from erl.system.files import begin_folder, publish_folder
from erl.system.progress import report_progress
from erl.training.store import Store
from erl.training.trainer import Trainer


@dataclass(frozen=True)
class Saver:
    store: Store
    trainer: Trainer
    chat: Chat

    def save_checkpoint(self) -> None:
        trainer = self.trainer

        def commit(partial: Path, folder: RunFolder) -> None:
            folder.flush_records()
            folder.checkpoints.commit(
                partial, trainer.done, trainer.memory.state(), trainer.config.run.keep_checkpoints
            )

        report_progress("saving")
        partial = self.store.on_first(lambda folder: folder.checkpoints.begin(trainer.done))
        self._fill(f"the checkpoint of step {trainer.done}", partial, trainer.learner.save, commit)

    def export(self) -> None:
        report_progress("exporting")
        learner = self.trainer.learner
        self._export("model", lambda folder: learner.export_model(folder, self.chat))
        if self.trainer.config.model.lora_rank:
            self._export("adapter", learner.export_adapter)
        self.store.on_first(lambda folder: folder.note(exported_step=self.trainer.done))

    def _export(self, name: str, write: Callable[[Path], None]) -> None:
        partial = self.store.on_first(lambda folder: begin_folder(folder.path / name))
        self._fill(f"{name}/", partial, write, lambda partial, _: publish_folder(partial))

    def _fill(
        self, what: str, partial: Path, write: Callable[[Path], None], finish: Callable[[Path, RunFolder], None]
    ) -> None:
        try:
            write(partial)
            self.store.on_first(functools.partial(finish, partial))
        except OSError as error:
            if self.store.ranks.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)
            raise RunError(
                f"Could not write {what} in {self.store.path}: {error}. Earlier checkpoints are whole, and once there "
                "is room the same command resumes from the last."
            ) from error
