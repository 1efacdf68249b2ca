"""Saving takes every rank, so after a fault the ranks must learn whether all of them have met one."""

from __future__ import annotations

import functools
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from erl.errors import InputError, RunError
from erl.system.processes.ranks import Ranks

_PATIENCE = timedelta(seconds=20)
_SHARED = (InputError, RunError, OSError)  # any other may have left a rank in the middle of a pass


class Agreement:
    """Made by all ranks together, while they are still in step."""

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
