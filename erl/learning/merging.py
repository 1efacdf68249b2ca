"""A checkpoint's model without a learner: its tensors are read, merged and handed on one at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from erl.config.schema import ModelConfig
from erl.learning import lora
from erl.learning.optimizer import Values
from erl.models.loading import freeze_towers
from erl.models.weights.export import Exporter, distinct_state
from erl.models.weights.shards import StoredTensors
from erl.models.weights.starting_weights import starting_weights


class CheckpointModel:
    """`base` is the model that the run began from, and `dtype` the type of its arithmetic."""

    def __init__(self, base: str, config: ModelConfig, dtype: torch.dtype, checkpoint: Path) -> None:
        start = starting_weights(base, config, dtype, whole=False)
        self._dtype = dtype
        self._model = start.model
        self.exporter = Exporter(self._model, base, config)
        self.origin = start.fingerprint()
        freeze_towers(self._model)
        if config.lora_rank:
            lora.add_adapter(self._model, config, seed=0, announce=False)
        self._values = Values(start, StoredTensors(checkpoint, "policy"))
        self._names = {tensor: f"model.{name}" for name, tensor in distinct_state(self._model)}  # as in a `Policy`

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """All that an export holds."""
        return self.exporter.tensors(lora.merged_weights(self._model, distinct_state(self._model), self, self._dtype))

    def whole(self, parameter: Tensor) -> Tensor:
        return self._values.whole(self._names[parameter], parameter)

    @torch.no_grad()
    def gathered(self, parameters: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
        for parameter in parameters:
            parameter.data = self.whole(parameter)
        return contextlib.nullcontext()
