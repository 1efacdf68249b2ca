"""The run folder as all ranks see it. Rank 0 does the work, and every rank learns the result or the failure."""

from __future__ import annotations

import contextlib
import copy
import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

from erl.errors import InputError, RunError
from erl.planning.fingerprints import template_digest
from erl.planning.preflight import Inputs
from erl.runs.checkpoints import Checkpoint
from erl.runs.folder import RunFolder
from erl.runs.history import SFT_STAGE, Record, read_metrics
from erl.runs.ownership import Listing, checksum, file_names
from erl.runs.scores import comparable
from erl.runs.weights import whole_export
from erl.system.processes.ranks import Ranks
from erl.system.progress import report_progress
from erl.system.user_code import file_digest
from erl.training.step.metrics import Metrics

log = logging.getLogger(__name__)

T = TypeVar("T")

Reason = Literal["steps", "goal", "callback", "stopped", "failed"]  # for which a run has ended


class Store:
    def __init__(self, inputs: Inputs, ranks: Ranks) -> None:
        self.path = Path(inputs.config.run.dir)
        self.ranks = ranks
        self._config = inputs.config
        self.eval_digest = inputs.eval_digest
        self._unedited = dict(inputs.code)
        self._folder: RunFolder

        def open_folder() -> None:
            self._folder = RunFolder(inputs.config, inputs.fingerprints)

        ranks.on_first(open_folder)

    def on_first(self, action: Callable[[RunFolder], T]) -> T:
        return self.ranks.on_first(lambda: action(self._folder))

    def separate(self) -> Store:
        """For another thread, whose calls must not mix with this one's."""
        other = copy.copy(self)
        other.ranks = self.ranks.separate()
        return other

    @contextlib.contextmanager
    def explaining(self, what: str) -> Iterator[None]:
        """Around the writing of `what`, for when the disk refuses it."""
        try:
            yield
        except OSError as error:
            raise RunError(
                f"Could not write {what} in {self.path}: {error}. Earlier checkpoints are whole, and once there "
                "is room the same command resumes from the last."
            ) from error

    @contextlib.contextmanager
    def removing_on_failure(self, partial: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, RunError):
            if self.ranks.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)
            raise

    def list_files(self, folder: Path) -> Listing:
        """Each rank reads its share of them."""
        report_progress("checking the weights")
        names = self.ranks.on_first(lambda: file_names(folder))
        own = names[self.ranks.rank :: self.ranks.size]
        listings = self.ranks.on_each(lambda: {name: checksum(folder / name) for name in own})
        return dict(sorted(entry for listing in listings for entry in listing.items()))

    def rewind(self) -> Checkpoint | None:
        """The checkpoint to continue from. What is newer is dropped."""
        return self.on_first(RunFolder.rewind)

    def last_metrics(self) -> Metrics:
        """Those of the newest step, or none."""
        return self.ranks.on_first(lambda: (read_metrics(self.path) or [{}])[-1])

    def last_success(self) -> float | None:
        """Of the newest step, if it was evaluated on the tasks that this start evaluates."""

        def read() -> float | None:
            metrics = read_metrics(self.path)
            scored = comparable(metrics, self.eval_digest)
            return scored[-1]["eval/success"] if scored and scored[-1] is metrics[-1] else None

        return self.ranks.on_first(read)

    def note_edits(self, step: int) -> None:
        """Name, once each, the user's files that have been edited since this start. `step` has just been played."""

        def note(folder: RunFolder) -> None:
            edited = [path for path, digest in self._unedited.items() if file_digest(Path(path)) != digest]
            for path in edited:
                del self._unedited[path]
            if edited:
                log.warning(
                    f"Edited during step {step}: {', '.join(edited)}. Processes that start from now on run the new "
                    "code, and the others the old. Stop the run and resume it, so that all run the same."
                )
                folder.note_edit(edited, step - 1, while_running=True)

        self.on_first(note)

    def whole_export(self, name: str) -> Record | None:
        return self.on_first(lambda folder: whole_export(self.path, folder.facts, name))

    def bind_template(self, template: Any, resuming: bool) -> None:
        """The model's own may change too. A run that stored no digest is not held to one."""
        digest = template_digest(template)

        def bind(folder: RunFolder) -> None:
            if not resuming:
                folder.note(chat_template=digest)
            elif folder.facts.get("chat_template", digest) != digest:
                raise InputError(
                    f"model.name: its chat template has changed since the run in {self.path} began. Put it back, or "
                    "for a new run, set run.dir."
                )

        self.on_first(bind)

    def bind_model(self, origin: str, checkpoint: Checkpoint | None) -> None:
        """The reference and a LoRA base are loaded anew on every start, so they must be what they were."""
        model = self.path / SFT_STAGE if self._config.sft.steps else "model.name"

        def bind(folder: RunFolder) -> None:
            if checkpoint is not None and folder.facts.get("model") != origin:
                run = checkpoint.folder.parent.parent
                raise InputError(f"{model}: its weights have changed since the run in {run} began.")
            folder.note(model=origin, ending=None)

        self.on_first(bind)

    def note_ending(self, reason: Reason, step: int, message: str = "") -> None:
        """It waits for no rank and fails in silence, since whatever ended the run matters more."""
        if self.ranks.rank == 0:
            with contextlib.suppress(OSError):
                self._folder.note(ending={"reason": reason, "step": step, "message": message})

    def close(self) -> None:
        if self.ranks.rank == 0:
            self._folder.close()
