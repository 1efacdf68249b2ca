"""How a run is cut short: the signals that ask it to save and stop, and the ranks' agreement after a fault."""

from __future__ import annotations

import contextlib
import functools
import signal
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from erl.errors import InputError, RunError
from erl.runs.checkpoints import Checkpoints
from erl.runs.history import SFT_STAGE
from erl.system.loops import Stopped
from erl.system.processes.ranks import Ranks
from erl.system.processes.signals import handling_stop_signals
from erl.terminal.screen import open_screen, reader_gone

_SAME_PRESS = 1.0  # seconds; a launcher may pass on a signal that the terminal has also sent
_PATIENCE = timedelta(seconds=20)
_SHARED = (InputError, RunError, OSError)  # any other may have left a rank in the middle of a pass


class StopRequest:
    """From a signal, or from a reader that has gone."""

    def __init__(self) -> None:
        self._signalled_at: float | None = None
        self._at_once = False

    def asked(self) -> bool:
        return self._signalled_at is not None or reader_gone()

    @property
    def cause(self) -> str:
        return "its output was closed" if self._signalled_at is None and reader_gone() else "a signal asked"

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """For work that leaves nothing to save, such as loading. A signal breaks it off, and `Stopped` is raised."""
        try:
            self._at_once = True
            yield
        except BaseException:
            if self._signalled_at is None:
                raise
            raise Stopped from None  # a library that is interrupted may fail in any way
        finally:
            self._at_once = False

    def receive(self, number: int) -> None:
        now = time.monotonic()
        if self._signalled_at is None:
            self._signalled_at = now
            if self._at_once:
                raise KeyboardInterrupt
        elif number == signal.SIGINT and now - self._signalled_at > _SAME_PRESS:
            raise KeyboardInterrupt


@contextlib.contextmanager
def stop_requests(run: Path) -> Iterator[StopRequest]:
    """Within this no print fails, and `Stopped` becomes a message. A second Ctrl-C stops at once, without saving."""
    request = StopRequest()
    with open_screen(), handling_stop_signals(request.receive):
        try:
            yield request
        except Stopped:
            raise RunError(f"{_saved_state(run)}, as {request.cause}. The same command resumes.") from None


def _saved_state(folder: Path) -> str:
    for run_folder, stage in ((folder, ""), (folder / SFT_STAGE, " of the SFT stage")):
        steps = Checkpoints(run_folder).folders()
        if steps:
            return f"Saved step {max(steps)}{stage} and stopped"
    return "Stopped before the first step ended"


class Agreement:
    """Saving takes every rank, so after a fault the ranks must learn whether all of them have met one.

    Made by all ranks together, while they are still in step.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._group = _own_group() if ranks.size > 1 else None

    def all_have_stopped(self, fault: BaseException) -> bool:
        if self._group is None:
            return True
        if not isinstance(fault, _SHARED):
            return False
        try:
            dist.monitored_barrier(self._group, _PATIENCE)  # for rank 0; the others wait as long as the group does
        except RuntimeError:  # a rank has gone, or is still at work
            return False
        return True


@functools.cache
def _own_group() -> Any:
    """In any other, a rank that has met no fault may be waiting for something else."""
    return dist.new_group(backend="gloo", timeout=_PATIENCE)
