"""Copies of the metrics for TensorBoard and Weights & Biases. metrics.jsonl is the record, so these may fail."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from erl.errors import require_extra
from erl.runs.history import shareable_settings
from erl.system.files import write_atomically

logger = logging.getLogger(__name__)


class Trackers:
    """The named trackers of one run, on rank 0. One that fails is dropped with a warning."""

    def __init__(self, names: Sequence[str], folder: Path, config: Mapping[str, Any]) -> None:
        self._trackers: dict[str, _TensorBoard | _Wandb] = {}
        for name in dict.fromkeys(names):
            kind = _KINDS[name]
            with self._guard(name):
                require_extra(name, name, "run.trackers")
                self._trackers[name] = kind(folder, shareable_settings(config))

    def log(self, metrics: Mapping[str, Any]) -> None:
        for name, tracker in list(self._trackers.items()):
            values = {key: value for key, value in metrics.items() if key != "step" and isinstance(value, int | float)}
            with self._guard(name):
                tracker.log(values, metrics["step"])

    def close(self) -> None:
        for name in list(self._trackers):
            with self._guard(name):
                self._trackers.pop(name).close()

    @contextlib.contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever a tracker's library raises, it is not worth a run
            logger.warning(
                f"The {name} tracker failed and is off for the rest of this run ({type(error).__name__}: {error}). "
                "metrics.jsonl still gets every step."
            )
            if (tracker := self._trackers.pop(name, None)) is not None:
                with contextlib.suppress(Exception):
                    tracker.close()


class _TensorBoard:
    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self._folder, self._settings = folder, settings
        self._tracker: Any = None

    def log(self, values: Mapping[str, float], step: int) -> None:
        if self._tracker is None:  # only now is the first step known
            from accelerate.tracking import TensorBoardTracker

            # purge_step hides what a killed run logged after its last checkpoint.
            tracker = TensorBoardTracker("tensorboard", self._folder, purge_step=step)
            tracker.start()
            self._tracker = tracker
            lines = (f"    {key}: {json.dumps(value, default=str)}" for key, value in self._settings.items())
            tracker.log({"config": "\n".join(lines)}, step=step)  # indented, as TensorBoard reads text as Markdown
        self._tracker.log(dict(values), step=step)

    def close(self) -> None:
        if self._tracker is not None:
            self._tracker.finish()


class _Wandb:
    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        from accelerate.tracking import WandBTracker

        self._tracker = WandBTracker(
            os.environ.get("WANDB_PROJECT") or "erl",
            id=_wandb_id(folder),
            resume="allow",
            name=os.environ.get("WANDB_NAME") or folder.absolute().name,
            dir=str(folder),
            config=dict(settings),
            settings={
                "console": "off",  # its capture of the streams would fight the live display for them
                "x_disable_meta": True,  # that holds the command line, which may set a credential
            },
        )
        self._tracker.start()
        # W&B drops values whose own step goes back, as it does after a resume. So ours is a metric, and the x axis.
        self._tracker.tracker.define_metric("*", step_metric="step")

    def log(self, values: Mapping[str, float], step: int) -> None:
        self._tracker.log({"step": step, **values})

    def close(self) -> None:
        self._tracker.finish()


def _wandb_id(folder: Path) -> str:
    """The same for every resumption of the run in this folder."""
    path = folder / "wandb" / "erl.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        run_id = os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:16]
        write_atomically(path, json.dumps({"format": 1, "id": run_id}))
    return json.loads(path.read_text())["id"]


_KINDS: dict[str, type[_TensorBoard | _Wandb]] = {"tensorboard": _TensorBoard, "wandb": _Wandb}
