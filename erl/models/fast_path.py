"""Finds out whether a model can take tree attention and a separate output layer, by trying both."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from erl.models.attention import IMPLEMENTATION, Chain, TreeLayout, run_tree

log = logging.getLogger(__name__)

_TOLERANCE = 2e-3  # on log-probabilities in float32; rounding gives about 1e-5


@dataclass(frozen=True)
class LogitRule:
    """What a model does to the result of its output layer."""

    scale: float
    cap: float | None

    @classmethod
    def of(cls, model: Any) -> LogitRule:
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.float() if self.scale == 1 else logits.float() * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


@dataclass(frozen=True)
class FastPath:
    head: LogitRule | None  # None: only the model's own forward pass gives its logits
    tree: bool


@torch.no_grad()
def enable_fast_path(model: Any, role: str) -> FastPath:
    """Switch a float32 model to tree attention if that gives its own numbers on two short rows, and say so if not."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    rows = torch.randint(vocabulary, (2, 9), generator=torch.Generator().manual_seed(0))
    rows[1, :4] = rows[0, :4]
    expected = model(input_ids=rows, use_cache=False).logits.float().log_softmax(-1)
    rule, head = LogitRule.of(model), model.get_output_embeddings()

    def agrees(hidden: Tensor) -> bool:
        return bool((rule(head(hidden)).log_softmax(-1) - expected).abs().max() < _TOLERANCE)

    if not isinstance(head, torch.nn.Linear) or not agrees(model.base_model(input_ids=rows, use_cache=False)[0]):
        log.warning(f"This model alters its logits in a way of its own, so the {role} falls back to {_SLOW[role]}.")
        return FastPath(head=None, tree=False)

    paths = np.array([range(9), [*range(4), *range(9, 14)]])
    layout = TreeLayout([Chain(paths[0], 9), Chain(paths[1], 5)], 14, rows.device)
    own = model.config._attn_implementation
    reason = _beyond_a_short_test(model)
    if reason is None:
        model.set_attn_implementation(IMPLEMENTATION)
        try:
            hidden = run_tree(model, torch.cat([rows[0], rows[1, 4:]]), layout, torch.from_numpy(paths).flatten())
            same = agrees(hidden.unflatten(0, paths.shape))
            reason = _dropped_window(model, layout) if same else "it gives other numbers that way"
        except (TypeError, ValueError, RuntimeError, AttributeError, IndexError) as error:
            reason = f"trying it raised {type(error).__name__}: {error}"
    if reason is not None:
        model.set_attn_implementation(own)
        log.warning(f"This model cannot share prefixes ({reason}), so the {role} falls back to {_SLOW[role]}.")
    return FastPath(head=rule, tree=reason is None)


_SLOW = {"learner": "padded rows", "sampler": "one request at a time"}


def _beyond_a_short_test(model: Any) -> str | None:
    config = model.config.get_text_config()
    if other := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(other))} layers"
    if not model.is_backend_compatible():
        return "it does not use transformers' attention interface"
    return None


def _dropped_window(model: Any, layout: TreeLayout) -> str | None:
    config = model.config.get_text_config()
    sliding = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if sliding and getattr(config, "sliding_window", None) and not any(layout.windows):
        return "its sliding window is only in its mask"
    return None
