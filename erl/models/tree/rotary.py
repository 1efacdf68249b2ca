"""LongRoPE (Phi-3.5, Phi-4-mini), token by token.

Such a model has one set of rotary frequencies for short inputs and one for long ones, and transformers picks by the
longest row of a call. So a row's numbers would depend on its neighbours, and a token's on what follows it. Here a token
is predicted as the model would from its own prefix alone: once that is long, all of it is read with the long set.

Dynamic NTK scaling needs nothing: it starts beyond `max_position_embeddings`, which no row exceeds.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

_LONG = 1 << 30  # added to a position id, to ask for the long frequencies


def short_limit(model: Any) -> int | None:
    """The longest input that gets the short frequencies. None if the model has only one set."""
    return next(map(_limit, _embeddings(model)), None)


def mark_long(positions: Tensor, long: Tensor | None) -> Tensor:
    """Position ids for a model that has been through `choose_frequencies_by_token`."""
    return positions if long is None else torch.where(long, positions + _LONG, positions)


def choose_frequencies_by_token(model: Any) -> None:
    for module in _embeddings(model):
        module.forward = functools.partial(_rotary, module)


def _embeddings(model: Any) -> list[Any]:
    return [module for module in model.modules() if getattr(module, "rope_type", None) == "longrope"]


def _limit(module: Any) -> int:
    return module.config.rope_parameters["original_max_position_embeddings"]


def _rotary(module: Any, hidden: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
    own = functools.partial(type(module).forward, module, hidden)
    is_long = position_ids >= _LONG
    if not is_long.any():
        return own(position_ids)
    limit = _limit(module)
    positions = position_ids % _LONG
    short = own(positions.clamp(max=limit - 1))
    long = own(torch.nn.functional.pad(positions, (0, 1), value=limit))  # the added position makes the call a long one
    return tuple(torch.where(is_long[..., None], one[:, :-1], other) for one, other in zip(long, short, strict=True))
