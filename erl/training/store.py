"""The run folder as all ranks see it. Rank 0 does the work, and every rank learns the result or the failure."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from erl.errors import InputError
from erl.planning.preflight import Inputs
from erl.runs.checkpoints import Checkpoint
from erl.runs.folder import RunFolder
from erl.runs.reading import read_metrics
from erl.system.ranks import Ranks
from erl.training.metrics import Metrics

T = TypeVar("T")


class Store:
    def __init__(self, inputs: Inputs, ranks: Ranks) -> None:
        self.path = Path(inputs.config.run.dir)
        self.ranks = ranks
        self._folder: RunFolder

        def open_folder() -> None:
            self._folder = RunFolder(inputs.config, inputs.fingerprints)

        ranks.on_first(open_folder)

    def on_first(self, action: Callable[[RunFolder], T]) -> T:
        return self.ranks.on_first(lambda: action(self._folder))

    def rewind(self) -> Checkpoint | None:
        """The checkpoint to continue from. What is newer is dropped."""
        return self.on_first(RunFolder.rewind)

    def last_metrics(self) -> Metrics:
        """Those of the newest step, or none."""
        return self.ranks.on_first(lambda: (read_metrics(self.path) or [{}])[-1])

    def exported_step(self) -> int | None:
        return self.on_first(
            lambda folder: folder.facts.get("exported_step") if (self.path / "model").is_dir() else None
        )

    def bind_model(self, origin: str, resuming: bool) -> None:
        """The reference and a LoRA base are loaded anew on every start, so they must be what they were."""

        def bind(folder: RunFolder) -> None:
            if resuming and folder.facts.get("model") != origin:
                raise InputError(f"model.name: its weights have changed since the run in {self.path} began.")
            folder.note(model=origin)

        self.on_first(bind)

    def close(self) -> None:
        if self.ranks.rank == 0:
            self._folder.close()
