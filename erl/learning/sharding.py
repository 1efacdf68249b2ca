"""How a network is divided among ranks: each tensor, flattened, into equal runs of elements, as ZeRO-3 does.

Left alone, ZeRO-3 starts a collective for every submodule, in the order in which autograd reaches them. That order
depends on a rank's rows: on the experts that they choose, and on which operation first needs a recomputed activation.
Ranks then wait in different collectives. With each decoder layer as one leaf, every rank has the same order.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from erl.models.weights.shards import Shard
from erl.system.processes.ranks import Ranks


def run_length(elements: int, ranks: Ranks) -> int:
    """The last runs are padded to it."""
    return math.ceil(elements / ranks.size)


def own_range(elements: int, ranks: Ranks) -> tuple[int, int]:
    """Where this rank's run starts and stops, without padding. It may be empty."""
    length = run_length(elements, ranks)
    return min(ranks.rank * length, elements), min((ranks.rank + 1) * length, elements)


def own_part(whole: Shard, ranks: Ranks) -> list[Shard]:
    """This rank's run of a tensor that every rank has whole, if it gets one."""
    start, stop = own_range(len(whole.values), ranks)
    return [dataclasses.replace(whole, start=start, values=whole.values[start:stop])] if start < stop else []


def prepare_leaves(network: nn.Module) -> list[nn.Module]:
    """The decoder layers, and any block of experts outside them, each made ready to be marked as a leaf."""
    uses = Counter(id(parameter) for _, parameter in network.named_parameters(remove_duplicate=False))
    leaves = outermost_blocks(network)
    # A leaf's gradients are reduced once its own backward pass ends, which is too early for a weight that others share.
    leaves = [leaf for leaf in leaves if all(uses[id(parameter)] == 1 for parameter in leaf.parameters())]
    for leaf in leaves:
        leaf.register_forward_pre_hook(_with_input_gradient, with_kwargs=True)
    return leaves


def outermost_blocks(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, GradientCheckpointingLayer) or hasattr(module, "experts"):
        return [module]
    return [block for child in module.children() for block in outermost_blocks(child)]


def _with_input_gradient(
    leaf: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """DeepSpeed takes a leaf's backward pass for ended when its positional input has a gradient.

    With no such input, as above frozen embeddings, it reduces zeros before the pass begins, and the leaf never trains.
    """
    hidden, *rest = arguments or [keywords.pop("hidden_states")]
    if torch.is_grad_enabled() and not hidden.requires_grad:
        hidden = hidden.detach().requires_grad_()
    return (hidden, *rest), keywords
