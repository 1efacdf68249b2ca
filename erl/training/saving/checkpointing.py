"""Writes checkpoints while training goes on. Each rank writes its own shards, from the learner's own memory.

Nothing is copied first, since weights and moments stay as they are through all of the next step's sampling and scoring.
In return, the learner must `wait` before it changes them.
"""

from __future__ import annotations

import json
import logging
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from erl.errors import RunError
from erl.models.weights.shards import Shard, StoredTensors, write_shards
from erl.runs.checkpoints import Checkpoint
from erl.runs.folder import RunFolder
from erl.runs.ownership import Listing, checksum
from erl.system.files import flush
from erl.system.progress import report_progress
from erl.training.saving.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Contents:
    step: int
    memory: Any  # the memory's state
    feed: Any  # the feed's
    shards: Mapping[str, Sequence[Shard]]  # this rank's, by the stem of their files
    records: Mapping[str, Any]  # JSON, by file name


class CheckpointWriter:
    """One checkpoint at a time. Every rank must make it and `start` it; the other calls wait only for that write."""

    def __init__(self, store: Store, keep: int, saved: int) -> None:
        self._store = store
        self._in_thread = store.separate()
        self._keep = keep
        self._thread = ThreadPoolExecutor(1, "erl-checkpoint", _use_device, (store.ranks.device,))
        self._writing: Future[int] | None = None
        self._abandoned = threading.Event()
        self.saved = saved  # the step of the newest checkpoint that was waited for, so the same on every rank

    def start(self, contents: Contents) -> None:
        self.wait()
        with self._store.explaining(_named(contents)):
            partial = self._store.on_first(lambda folder: folder.checkpoints.begin(contents.step))
        self._writing = self._thread.submit(self._write, partial, contents)

    def wait(self) -> None:
        """Until the checkpoint is in place. If it could not be written, every rank raises the reason, once."""
        writing = self._writing
        if writing is None:
            return
        if not writing.done():
            report_progress("waiting for the checkpoint")
        try:
            self.saved = writing.result()
        finally:
            if writing.done():  # or Ctrl-C has broken off the wait
                self._writing = None

    def __enter__(self) -> CheckpointWriter:
        return self

    def __exit__(self, kind: object, fault: BaseException | None, traceback: object) -> None:
        """A fault lets the write finish, and stays the news if that fails too. A second Ctrl-C gives it up."""
        try:
            if fault is None:
                self.wait()
            elif not isinstance(fault, KeyboardInterrupt):
                self._wait_after_a_fault()
        finally:
            self._abandoned.set()
            self._thread.shutdown()

    def _wait_after_a_fault(self) -> None:
        try:
            self.wait()
        except (RunError, RuntimeError, MemoryError) as error:
            log.warning(f"The checkpoint that was being written is lost: {error}")

    def _write(self, partial: Path, contents: Contents) -> int:
        store = self._in_thread
        with store.explaining(_named(contents)), store.removing_on_failure(partial):
            listings = store.ranks.on_each(lambda: self._write_own(partial, contents))
            files = {name: entry for listing in listings for name, entry in listing.items()}
            store.on_first(lambda folder: self._commit(folder, partial, contents, files))
        return contents.step

    def _write_own(self, partial: Path, contents: Contents) -> Listing:
        files = {}
        for stem, shards in contents.shards.items():
            for path in write_shards(partial, stem, shards, self._store.ranks):
                if self._abandoned.is_set():
                    raise RunError(f"Stopped at once, without {_named(contents)}.")
                flush(path)
                files[path.name] = checksum(path)
        return files

    def _commit(self, folder: RunFolder, partial: Path, contents: Contents, files: Listing) -> None:
        for stem in contents.shards:
            StoredTensors(partial, stem).check_whole()
        for name, record in contents.records.items():
            (partial / name).write_text(json.dumps(record))
            files[name] = checksum(partial / name)
        folder.flush_records()
        folder.checkpoints.commit(Checkpoint(partial, contents.step, contents.memory, contents.feed), files, self._keep)


def _named(contents: Contents) -> str:
    return f"the checkpoint of step {contents.step}"


def _use_device(device: torch.device) -> None:
    """A new thread starts on the first card, and would take memory there."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
