"""Attention over a prefix tree, for every model that uses transformers' attention interface.

The model runs on one flat sequence that holds each distinct token once. A `Chain` says which keys a run of those
tokens attends to. `Blocks` can compute any layer. A varlen kernel is quicker: `Sequences` on a GPU, `Tiles` on a CPU.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from erl.models.tree.blocks import Blocks, Scoring
from erl.models.tree.chains import Chain, positions_of
from erl.models.tree.rotary import mark_long
from erl.models.tree.segments import Segments, Snapshots
from erl.models.tree.sequences import Sequences
from erl.models.tree.tiles import Tiles
from erl.system.cuda import to_device

IMPLEMENTATION = "erl_tree"

_VARLEN_KEYS = 4  # times the keys that blocks gather, beyond which a path for each chain takes too much memory

# (layer, new keys, new values) -> all the keys and values that paths refer to, each [slots, heads, width]
Store = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


class TreeLayout:
    """How the tokens of one forward pass attend. With a `store`, paths index a cache, and not the pass's own tokens.

    Layers whose heads have the `varlen_width` take one call of that kernel, in place of one for each block.
    """

    def __init__(
        self,
        chains: Sequence[Chain],
        size: int,
        device: torch.device,
        store: Store | None = None,
        snapshots: Snapshots | None = None,
        varlen_width: int | None = None,
    ) -> None:
        self._chains = chains
        self._snapshots = snapshots or Snapshots()
        self._device = device
        self._store = store
        self._size = size
        self._varlen_width = varlen_width if varlen_width and self._varlen_fits() else None
        self.windows: set[int | None] = set()  # that the model's layers asked for
        self.positions = to_device(positions_of(chains), device)[None]

    @functools.cached_property
    def _blocks(self) -> Blocks:
        return Blocks(self._chains, self._size, self._device)

    @functools.cached_property
    def _varlen(self) -> Sequences | Tiles:
        return Tiles(self._chains) if self._device.type == "cpu" else Sequences(self._chains, self._device)

    def _varlen_fits(self) -> bool:
        """A GPU's kernel takes a copy of each chain's keys."""
        if self._device.type == "cpu":
            return True
        return sum(len(chain.path) for chain in self._chains) <= _VARLEN_KEYS * self._blocks.keys

    @functools.cached_property
    def segments(self) -> Segments:
        """The same tree, for recurrent layers."""
        return Segments(self._chains, self._snapshots, self._device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """From [1, heads, tokens, width] inputs, as models pass them, to a [1, tokens, heads, width] output."""
        scale, window, cap, sinks = scoring
        self.windows.add(window)
        dtype = value.dtype  # under autocast, rotary embeddings have widened the other two
        query, key, value = (each.squeeze(0).transpose(0, 1).to(dtype) for each in (query, key, value))
        if self._store is not None:
            key, value = self._store(layer, key, value)
        is_plain = cap is None and sinks is None
        if is_plain and query.shape[-1] == value.shape[-1] == self._varlen_width:
            return self._varlen.attend(query, key, value, scale, window)[None]
        return self._blocks.attend(query, key, value, scoring)[None]


def run_tree(
    model: Any,
    ids: Tensor,
    layout: TreeLayout,
    wanted: Tensor,
    long: Tensor | None = None,
    distinct: Tensor | None = None,
) -> Tensor:
    """The last hidden states, [wanted, width], of a model on the fast path. For `long`, see `mark_long`.

    `distinct` is `wanted.unique()`, which on a GPU would make the host wait.
    """
    positions = mark_long(layout.positions, long)
    output = model.base_model(
        input_ids=ids[None],
        position_ids=positions,
        use_cache=False,
        tree_layout=layout,
        wanted_tokens=(wanted, distinct),
    )
    return output[0].squeeze(0).index_select(0, wanted)


def _tree_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_layout: TreeLayout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return tree_layout.attend(id(module), query, key, value, Scoring(scale, sliding_window, softcap, s_aux)), None


AttentionInterface.register(IMPLEMENTATION, _tree_attention)
