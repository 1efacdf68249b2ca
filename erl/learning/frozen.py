"""Models that only score: the reference, or another model as teacher. Each class keeps the weights in another place."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from erl.learning.networks import Policy
from erl.learning.passes import Passes
from erl.learning.sharding import outermost_blocks, own_range, run_length
from erl.models.fast_path import FastPath
from erl.models.loading import freeze
from erl.models.weights.starting_weights import StartingWeights
from erl.system.processes.ranks import Ranks
from erl.types import Sample


class Frozen:
    """Whole, on each rank's device. `fast` has been applied to the model. All calls are collective."""

    def __init__(self, start: StartingWeights, fast: FastPath, dtype: torch.dtype, passes: Passes) -> None:
        self._passes = passes
        self._place(start, dtype, passes.ranks)
        self._network = Policy(start.model, fast, dtype)

    def logprobs(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        with self._ready():
            return self._passes.score(self._network, samples)

    def _place(self, start: StartingWeights, dtype: torch.dtype, ranks: Ranks) -> None:
        freeze(start.model, dtype)
        start.model.to(ranks.device)

    def _ready(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class Parked(Frozen):
    """Whole, in host memory, and on the card only while it scores. The sampler's cache gets its room."""

    def _place(self, start: StartingWeights, dtype: torch.dtype, ranks: Ranks) -> None:
        freeze(start.model, dtype)
        self._on_host = {parameter: parameter.data for parameter in start.model.parameters()}
        for parameter in self._on_host:
            parameter.data = parameter.new_empty(0)
        start.model.to(ranks.device)  # its buffers

    @contextlib.contextmanager
    def _ready(self) -> Iterator[None]:
        try:
            for parameter, values in self._on_host.items():
                parameter.data = values.to(parameter.device)
            yield
        finally:
            for parameter in self._on_host:
                parameter.data = parameter.new_empty(0)


class Sharded(Frozen):
    """Each rank holds a run of every matrix, and a layer is gathered while it runs, as under ZeRO-3."""

    def _place(self, start: StartingWeights, dtype: torch.dtype, ranks: Ranks) -> None:
        model = start.model.requires_grad_(False)
        units = {block: list(block.modules()) for block in outermost_blocks(model)}
        inside = {module for modules in units.values() for module in modules}
        units |= {module: [module] for module in model.modules() if module not in inside}
        # Gemma-4 reads the embeddings' matrix outside their own forward pass.
        units[model.base_model] += units.pop(model.get_input_embeddings())
        for unit, modules in units.items():
            runs = [run for module in modules for run in _shard(module, start, dtype, ranks)]
            if runs:
                _gather_while_it_runs(unit, runs)
        model.to(ranks.device)


class _Run:
    """This rank's part of one matrix, and the parameter that stands for the whole."""

    def __init__(self, values: Tensor, dtype: torch.dtype, ranks: Ranks) -> None:
        start, stop = own_range(values.numel(), ranks)
        self._own = torch.zeros(run_length(values.numel(), ranks), dtype=dtype, device=ranks.device)
        self._own[: stop - start] = values.flatten()[start:stop]
        self._shape = values.shape
        self._ranks = ranks
        self.parameter = nn.Parameter(self._own.new_empty(0), requires_grad=False)

    def gather(self) -> None:
        whole = self._own.new_empty(self._ranks.size, len(self._own))
        dist.all_gather(list(whole), self._own)
        self.parameter.data = whole.flatten()[: self._shape.numel()].view(self._shape)

    def release(self) -> None:
        self.parameter.data = self._own.new_empty(0)


def _shard(module: nn.Module, start: StartingWeights, dtype: torch.dtype, ranks: Ranks) -> Iterator[_Run]:
    """As in `freeze`, only linear layers are stored in the type of the arithmetic."""
    for name, parameter in list(module.named_parameters(recurse=False)):
        if parameter.ndim > 1:
            run = _Run(start.values(parameter), dtype if isinstance(module, nn.Linear) else torch.float32, ranks)
            setattr(module, name, run.parameter)
            yield run


def _gather_while_it_runs(unit: nn.Module, runs: Sequence[_Run]) -> None:
    def gather(*_: Any) -> None:
        for run in runs:
            run.gather()

    def release(*_: Any) -> None:
        for run in runs:
            run.release()

    unit.register_forward_pre_hook(gather)
    unit.register_forward_hook(release)
