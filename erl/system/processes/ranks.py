"""The processes of a run: who am I, and how do we gather and agree."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import patch_environment

from erl.errors import InputError, RunError
from erl.system.processes.launch import RENDEZVOUS, launched

T = TypeVar("T")

_PATIENCE = timedelta(hours=12)  # a rank waits here while the slowest episode of another one ends


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device
    _group: Any = None  # gloo, for Python objects

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def on_first(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0. Every rank gets its result, or raises its error."""
        return self.on_each(lambda: action() if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def on_each(self, action: Callable[[], T]) -> list[T]:
        """Run `action` on every rank. Each gets all the results, or raises the first error."""
        result = None
        failure = None
        try:
            result = action()
        except (InputError, RunError, OSError) as error:
            failure = error
        results, failures = zip(*self.gather((result, failure)), strict=True)
        for rank, each in enumerate(failures):
            if each is not None:
                raise failure if failure and rank == self.rank else each  # a copy has lost its cause
        return list(results)

    def separate(self) -> Ranks:
        """The same ranks on a group of their own, for another thread. Every rank must call it, in the same order."""
        return self if self.size == 1 else replace(self, _group=dist.new_group(backend="gloo", timeout=_PATIENCE))

    def as_launched(self) -> contextlib.AbstractContextManager[None]:
        """DeepSpeed and vLLM want a process group and a launcher's variables, even on one rank."""
        if not dist.is_initialized():
            _start_group(store=dist.HashStore(), rank=0, world_size=1)
        alone = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
        return _unless_set(alone)

    def with_local_rank(self) -> contextlib.AbstractContextManager[None]:
        """That variable alone, for a long time: with RANK, the programs that we start would pass for ranks."""
        return _unless_set({"LOCAL_RANK": 0})


@contextlib.contextmanager
def joined_ranks() -> Iterator[Ranks]:
    """`join_ranks` for one job. After a failure this rank exits without waiting for the others."""
    try:
        yield join_ranks()
    except BaseException:
        # Under NCCL, destroying the group is collective, and the others are waiting in some other collective.
        if dist.is_initialized() and dist.get_backend() == "nccl" and dist.get_world_size() > 1:
            atexit.unregister(_destroy_group)
        raise


@functools.cache
def join_ranks() -> Ranks:
    """Join the ranks of whichever launcher started this process, or stand alone."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    cuda = torch.cuda.is_available()
    if launched() and not dist.is_initialized():
        if cuda:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        meeting = f"file://{os.environ[RENDEZVOUS]}" if RENDEZVOUS in os.environ else "env://"
        _start_group(init_method=meeting, rank=int(os.environ["RANK"]), world_size=size)
    with patch_environment(OMP_NUM_THREADS=torch.get_num_threads()):  # or accelerate picks a number of its own
        state = PartialState(cpu=not cuda)
    device = torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu")
    if state.num_processes != size:
        raise RunError(f"WORLD_SIZE is {size}, but accelerate sees {state.num_processes} ranks. Check the launcher.")
    group = dist.new_group(backend="gloo", timeout=_PATIENCE) if size > 1 else None
    return Ranks(state.process_index, size, device, group)


def _start_group(**meeting: Any) -> None:
    if os.environ.get("LOCAL_WORLD_SIZE", "1") == str(meeting["world_size"]):  # one node: listen on loopback only
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", timeout=timedelta(hours=1), **meeting)
    atexit.register(_destroy_group)


def _destroy_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _unless_set(variables: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    return patch_environment(**{name: value for name, value in variables.items() if name not in os.environ})
