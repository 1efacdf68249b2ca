"""The ranks and devices that a run will have."""

from __future__ import annotations

import os
from dataclasses import dataclass

from erl.config.schema import Config
from erl.system.hardware import gpu_memory, host_memory
from erl.system.processes.launch import launched


@dataclass(frozen=True)
class Hardware:
    ranks: int
    memory: int  # bytes for each rank
    gpu: bool
    host_memory: int | None = None  # bytes for each rank beside its GPU, where that is known

    @classmethod
    def here(cls, ranks: int) -> Hardware:
        on_this_node = int(os.environ.get("LOCAL_WORLD_SIZE", min(ranks, len(gpu_memory()) or ranks)))
        host_share = host_memory() // on_this_node
        if gpu_memory():
            return cls(ranks, min(gpu_memory()), gpu=True, host_memory=host_share)
        return cls(ranks, host_share, gpu=False)


def rank_count(config: Config) -> int:
    """How many ranks a command has, or will start."""
    if launched():
        return int(os.environ.get("WORLD_SIZE", 1))
    if config.train.ranks != "auto":
        return config.train.ranks
    if config.train.zero_stage == "none":
        return 1
    return max(1, len(gpu_memory()))
