"""Weights under the names and shapes of published checkpoints, which is what vLLM reads."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from erl.models.internals import as_stored
from erl.models.weights.shards import Tensors

_LAYER = re.compile(r".*?\.\d+\.|.*")


def in_checkpoint_format(model: Any, weights: Tensors) -> Iterator[tuple[str, Tensor]]:
    """Undo, a layer at a time, the renaming and fusing (of experts, for one) that transformers does on loading."""
    for _, layer in itertools.groupby(weights, key=lambda pair: _LAYER.findall(pair[0])[0]):
        yield from as_stored(model, dict(layer)).items()
