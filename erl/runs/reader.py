"""`erl.Run`: a run folder, as a program reads it."""

from __future__ import annotations

import logging
import os
from pathlib import Path

from erl import migrations
from erl.errors import InputError
from erl.runs import history
from erl.runs.history import Record
from erl.runs.weights import MODEL

log = logging.getLogger(__name__)


class Run:
    """The run in a folder, of this release or an earlier one. It may be going on, so every access reads anew."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser().absolute()
        history.check_run(self.folder)

    def __repr__(self) -> str:
        return f"erl.Run({str(self.folder)!r})"

    @property
    def metrics(self) -> list[Record]:
        """A dict for each step. Step 0, if there is one, is the evaluation before training."""
        return history.read_metrics(self.folder)

    def episodes(self, step: int) -> list[Record]:
        """Those that the step trained on, as docs/formats.md describes them."""
        kept = history.episode_steps(self.folder)
        if step not in kept:
            which = f"those of {len(kept)} steps, from {kept[0]} to {kept[-1]}" if kept else "none"
            raise InputError(f"{self.folder} has no episodes of step {step!r}. By run.episodes_every, it kept {which}.")
        return history.read_episodes(self.folder, int(step))

    @property
    def model(self) -> Path:
        """The folder of the trained model, for `from_pretrained` or a server."""
        step = migrations.exports_of(history.check_run(self.folder)).get(MODEL, {}).get("step")
        way_out = f"`erl-export {self.folder} OUT` writes the newest weights that it has saved."
        if step is None or not (self.folder / MODEL).is_dir():
            raise InputError(f"{self.folder} has no {MODEL}/, which is written when training ends. {way_out}")
        if step < (reached := history.last_step(self.folder)):
            log.warning(f"{self.folder / MODEL} holds step {step}, and the run has reached step {reached}. {way_out}")
        return self.folder / MODEL
