"""Saves a trainer's weights: checkpoints to resume from, and the models to use.

A checkpoint is written while training goes on, from the learner's own memory. Nothing is copied first, since weights
and moments stay as they are through all of the next step's sampling and scoring. In return, its update must `wait`.
"""

from __future__ import annotations

import copy
import logging
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from erl.chat.chat import Chat
from erl.errors import RunError
from erl.runs.checkpoints import Contents
from erl.runs.folder import RunFolder
from erl.runs.weights import ADAPTER, MODEL
from erl.system.progress import report_progress
from erl.training.step.trainer import Trainer

log = logging.getLogger(__name__)


class Saver:
    """One checkpoint at a time. Every rank makes the same calls, but `wait` needs no other rank's."""

    def __init__(self, folder: RunFolder, trainer: Trainer, chat: Chat, saved: int) -> None:
        self.saved = saved  # the step of the newest checkpoint that was waited for, so the same on every rank
        self._folder = folder
        self._trainer = trainer
        self._chat = chat
        self._tried = saved
        self._thread = ThreadPoolExecutor(1, "erl-checkpoint", _use_device, (folder.ranks.device,))
        self._own_ranks = folder.ranks.separate()
        self._writing: Future[None] | None = None
        self._abandoned = threading.Event()
        if trainer.config.run.keep_best:
            folder.find_best()
        self.note_step_end()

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
        """Of the last step that ended, unless that has been tried."""
        step = self._trainer.done
        if step == self._tried:
            return
        self.wait()
        self._tried = step
        report_progress("saving")
        learner = self._trainer.learner
        shards = learner.shards() if learner else {}
        records = learner.records() | self._trainer.update_guard.records() if learner else {}
        contents = Contents(step, self._memory, self._feed, shards, records)
        self._writing = self._thread.submit(self._folder.write_checkpoint, contents, self._own_ranks, self._abandoned)

    def wait(self) -> None:
        """Until the checkpoint is in place. If it could not be written, every rank raises the reason, once."""
        writing = self._writing
        if writing is None:
            return
        if not writing.done():
            report_progress("waiting for the checkpoint")
        try:
            writing.result()
            self.saved = self._tried
        finally:
            if writing.done():  # or Ctrl-C has broken off the wait
                self._writing = None

    def save_checkpoint(self) -> None:
        self.start_checkpoint()
        self.wait()

    def keep_if_best(self, success: float | None) -> None:
        """`success` is that of the present weights, if they were evaluated."""
        if self._trainer.config.run.keep_best and success is not None:
            self._folder.export_if_best(self._write_model, self._trainer.done, success)

    def export(self) -> None:
        learner = self._trainer.learner
        step = self._trainer.done
        if learner is None:
            return
        self._folder.export(MODEL, self._write_model, step=step)
        if self._trainer.config.model.lora_rank:
            self._folder.export(ADAPTER, learner.export_adapter, step=step)
        self._folder.note_exported(step)

    def __enter__(self) -> Saver:
        return self

    def __exit__(self, kind: object, fault: BaseException | None, traceback: object) -> None:
        """A fault lets the write finish, and stays the news if that fails too. A second Ctrl-C gives it up."""
        try:
            if not isinstance(fault, KeyboardInterrupt):
                self.wait()
        except (RunError, RuntimeError, MemoryError) as error:
            if fault is None:
                raise
            log.warning(f"The checkpoint that was being written is lost: {error}")
        finally:
            self._abandoned.set()
            self._thread.shutdown()

    def _updates_begun(self) -> list[int]:
        learner = self._trainer.learner
        return [optimizer.begun for optimizer in learner.optimizers.values()] if learner else []

    def _write_model(self, folder: Path) -> None:
        assert self._trainer.learner is not None
        self._trainer.learner.export_model(folder, self._chat)


def _use_device(device: torch.device) -> None:
    """A new thread starts on the first card, and would take memory there."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
