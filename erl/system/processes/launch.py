"""Starts one process a rank on this node, and sees to it that they end together."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from erl.errors import InputError, RunError
from erl.system.hardware import cores, gpu_memory
from erl.system.processes.signals import handling_stop_signals

RENDEZVOUS = "ERL_RENDEZVOUS"  # a file through which our ranks meet, so that no port is opened for it
_MESSAGE = ".error"
_POLL = 0.05  # seconds
_GRACE = 15.0  # seconds for the other ranks to end by themselves after one has failed


def launched() -> bool:
    """Whether a launcher, ours or another, started this process as one of its ranks."""
    return "RANK" in os.environ


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def launch(module: str, arguments: Sequence[str], ranks: int) -> int:
    """Run `python -m module` as `ranks` processes. Returns 0, or the exit status of one that failed."""
    if 0 < len(gpu_memory()) < ranks:
        raise InputError(f"train.ranks is {ranks}, but {len(gpu_memory())} GPUs are visible.")
    with tempfile.TemporaryDirectory(prefix="erl-ranks-") as folder:
        shared = {
            "OMP_NUM_THREADS": str(max(1, cores() // ranks)),
            **os.environ,
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": "0",
            RENDEZVOUS: os.path.join(folder, "store"),
        }
        children = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", module, *arguments],
                env={**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                preexec_fn=_die_with_parent,
                process_group=0,  # so that Ctrl-C reaches a rank once, through us
            )
            for rank in range(ranks)
        ]

        forwarded: set[int] = set()

        def forward(number: int) -> None:
            forwarded.add(number)
            for child in children:
                child.send_signal(number)

        message = Path(shared[RENDEZVOUS] + _MESSAGE)
        try:
            with handling_stop_signals(forward):
                status = _watch(children, message, forwarded)
            if message.exists():
                raise (InputError if status == 2 else RunError)(message.read_text(encoding="utf-8"))
            return status
        finally:
            for child in children:
                child.kill()
                child.wait()


def hand_over(message: str) -> bool:
    """In a rank of ours, leave an error for the launcher, which shows the first that it gets. False anywhere else."""
    if RENDEZVOUS in os.environ:
        with (
            contextlib.suppress(FileExistsError),
            open(os.environ[RENDEZVOUS] + _MESSAGE, "x", encoding="utf-8") as file,
        ):
            file.write(message)
    return RENDEZVOUS in os.environ


def _watch(children: list[subprocess.Popen[bytes]], message: Path, forwarded: set[int]) -> int:
    """A rank that has left its message has failed, even if it then hangs on its way out."""
    while _any_running(children) and not any(child.returncode for child in children) and not message.exists():
        time.sleep(_POLL)
    for rank, child in enumerate(children):
        number = -(child.returncode or 0)
        if number in forwarded:  # it came while the ranks were starting
            raise RunError("Stopped, as a signal asked.")
        if number > 0:
            raise RunError(
                f"Rank {rank} was killed by {signal.Signals(number).name}, so the others were stopped. "
                "The machine may have run out of memory. The same command resumes from the last checkpoint."
            )
    deadline = time.monotonic() + _GRACE
    while time.monotonic() < deadline and _any_running(children):
        time.sleep(_POLL)
    failed = [child.returncode for child in children if (child.returncode or 0) > 0]  # 2, for wrong input, says more
    return max(failed, default=1 if message.exists() else 0)


def _any_running(children: list[subprocess.Popen[bytes]]) -> bool:
    return None in [child.poll() for child in children]


def _die_with_parent() -> None:
    set_parent_death_signal = 1  # from prctl.h
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
