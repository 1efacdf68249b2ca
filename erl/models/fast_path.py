"""Finds out which of our shortcuts a model can take, by trying them against its own forward pass."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from erl.errors import warn_once
from erl.models.internals import attention_implementation, plain_kernels
from erl.models.kernels.efficient_layers import use_efficient_layers
from erl.models.shape import Sizes
from erl.models.tree import tiles
from erl.models.tree.attention import IMPLEMENTATION, TreeLayout, run_tree
from erl.models.tree.blocks import Scoring
from erl.models.tree.chains import Chain
from erl.models.tree.recurrent import follow_trees, recurrent_layers
from erl.models.tree.rotary import choose_frequencies_by_token, short_limit

log = logging.getLogger(__name__)


TOLERANCE = 2e-3  # on log-probabilities in float32; rounding gives about 1e-5
FAULTS = (TypeError, ValueError, RuntimeError, AttributeError, IndexError)  # of a model that is run in a way it rejects

_SLOW = {"learner": "padded rows", "sampler": "the model's own cache"}
_TREE_LAYERS = {"full_attention", "sliding_attention", "mlp", "moe"}


_VARLEN_TOLERANCE = 0.03  # on the error, as a share of the norm; bfloat16 gives a tenth of that
_TOKENS = 400
# A row, a long branch that leaves it, and a short one that leaves the branch.
_CHAINS = (
    Chain(np.arange(200), 200),
    Chain(np.r_[:150, 200:397], 197),
    Chain(np.r_[:150, 200:210, 397:400], 3),
)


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
    efficient_layers: bool = False
    long_after: int | None = None  # a longer prefix is read with LongRoPE's long frequencies

    def apply(self, model: Any) -> None:
        """Switch a float32 model of the architecture that was tried."""
        choose_frequencies_by_token(model)
        if self.tree:
            model.set_attn_implementation(IMPLEMENTATION)
            follow_trees(model)
        if self.efficient_layers:
            use_efficient_layers(model)


def enable_fast_path(model: Any, role: str, vllm_context: int | None = None) -> FastPath:
    """Switch a float32 model on the CPU to each shortcut that gives its own numbers, and say which do not.

    `vllm_context` is the longest input of the vLLM engine that samples for it, if one does. An engine that takes long
    inputs reads every input with LongRoPE's long frequencies, and so must the learner.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new shape, and ours are all new
    long_after = short_limit(model)
    if long_after is not None and (vllm_context or 0) > long_after:
        long_after = 0
    with plain_kernels(model), torch.no_grad():
        trial = _Trial(model)
        head = trial.rule if trial.head_agrees() else None
        reason = trial.tree_fault() if head else "it alters its logits in a way of its own"
        if reason is not None:
            log.warning(f"This model cannot share prefixes ({reason}), so the {role} falls back to {_SLOW[role]}.")
        fault = trial.efficient_fault(FastPath(head, reason is None, efficient_layers=True))
        if fault is not None:
            log.warning(f"This model cannot take our norms and MLPs ({fault}), so the {role} keeps the model's own.")
    fast = FastPath(head, reason is None, fault is None, long_after)
    fast.apply(model)
    return fast


class _Trial:
    """Two short rows that share their first four tokens. Every try leaves the model as it was."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.rule = LogitRule.of(model)
        vocabulary = model.get_input_embeddings().weight.shape[0]
        self._rows = torch.randint(vocabulary, (2, 9), generator=torch.Generator().manual_seed(0))
        self._rows[1, :4] = self._rows[0, :4]
        self._paths = np.array([range(9), [*range(4), *range(9, 14)]])
        self._layout = TreeLayout([Chain(self._paths[0], 9), Chain(self._paths[1], 5)], 14, self._rows.device)
        self._expected = self._own_logits().log_softmax(-1)

    def head_agrees(self) -> bool:
        if not isinstance(self._model.get_output_embeddings(), torch.nn.Linear):
            return False
        return self._fault(FastPath(self.rule, tree=False), self._base_logits) is None

    def tree_fault(self) -> str | None:
        fault = _beyond_a_short_test(self._model) or self._fault(FastPath(self.rule, tree=True), self._tree_logits)
        return fault or _dropped_window(self._model, self._layout)

    def efficient_fault(self, fast: FastPath) -> str | None:
        return self._fault(fast, self._tree_logits if fast.tree else self._own_logits)

    def _fault(self, fast: FastPath, logits: Callable[[], Tensor]) -> str | None:
        with _restored(self._model):
            try:
                fast.apply(self._model)
                gap = (logits().log_softmax(-1) - self._expected).abs().max()
                return None if gap < TOLERANCE else "it gives other numbers that way"
            except FAULTS as error:
                return f"trying it raised {type(error).__name__}: {error}"

    def _own_logits(self) -> Tensor:
        return self._model(input_ids=self._rows, use_cache=False).logits[:, 1::2].float()

    def _base_logits(self) -> Tensor:
        hidden = self._model.base_model(input_ids=self._rows, use_cache=False)[0]
        return self.rule(self._model.get_output_embeddings()(hidden[:, 1::2]))

    def _tree_logits(self) -> Tensor:
        """Only every other token is wanted, as the last MLP's shortcut skips the rest."""
        wanted = torch.from_numpy(self._paths[:, 1::2].flatten())
        hidden = run_tree(self._model, torch.cat([self._rows[0], self._rows[1, 4:]]), self._layout, wanted)
        return self.rule(self._model.get_output_embeddings()(hidden.unflatten(0, (2, -1))))


@contextlib.contextmanager
def _restored(model: Any) -> Iterator[None]:
    """Undoes `FastPath.apply`, all of whose changes are to the attention function and to modules' `forward`."""
    attention = attention_implementation(model)
    forwards = {module: vars(module).get("forward") for module in model.modules()}
    try:
        yield
    finally:
        if attention_implementation(model) != attention:
            model.set_attn_implementation(attention)
        for module, forward in forwards.items():
            vars(module).pop("forward", None)
            if forward is not None:
                module.forward = forward


def _beyond_a_short_test(model: Any) -> str | None:
    recurrent = recurrent_layers(model)
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if other := kinds - _TREE_LAYERS - {layer.layer_type for layer in recurrent}:
        return f"it has {', '.join(sorted(other))} layers"
    if not recurrent and not model.is_backend_compatible():
        return "it does not use transformers' attention interface"
    return None


def _dropped_window(model: Any, layout: TreeLayout) -> str | None:
    config = model.config.get_text_config()
    sliding = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if sliding and getattr(config, "sliding_window", None) and not any(layout.windows):
        return "its sliding window is only in its mask"
    return None


def varlen_width(model: Any, device: torch.device, dtype: torch.dtype) -> int | None:
    """The width of the model's heads, if the device has a varlen kernel for them that passes its check."""
    sizes = Sizes(model.config.get_text_config().to_dict())
    has_kernel = dtype == torch.bfloat16 and (device.type == "cuda" or tiles.suit(sizes.head))
    return sizes.head if has_kernel and _varlen_agrees(sizes, device, dtype) else None


def _varlen_agrees(sizes: Sizes, device: torch.device, dtype: torch.dtype) -> bool:
    """With our blocks, forward and backward."""
    generator = torch.Generator().manual_seed(0)
    counts = [width // sizes.head for width in (sizes.queries, sizes.keys, sizes.keys, sizes.queries)]
    tensors = [torch.randn(1, heads, _TOKENS, sizes.head, generator=generator).to(device, dtype) for heads in counts]
    try:
        errors = [
            (found - expected).norm() / expected.norm()
            for window in (None, 5)
            for found, expected in zip(
                _attend(tensors, window, sizes.head), _attend(tensors, window, None), strict=True
            )
        ]
        if all(error < _VARLEN_TOLERANCE for error in errors):
            return True
        reason = "it gives other numbers"
    except FAULTS as fault:
        reason = f"trying it raised {type(fault).__name__}: {str(fault)[:200]}"
    warn_once(f"Varlen attention does not work here ({reason}), so each block of rows gets a call of its own.")
    return False


@torch.enable_grad()
def _attend(tensors: list[Tensor], window: int | None, varlen_width: int | None) -> list[Tensor]:
    """The output, and the gradients of the query, the key and the value."""
    *inputs, upstream = tensors
    query, key, value = (each.clone().requires_grad_() for each in inputs)
    layout = TreeLayout(_CHAINS, _TOKENS, query.device, varlen_width=varlen_width)
    output = layout.attend(0, query, key, value, Scoring(query.shape[-1] ** -0.5, window))
    gradients = torch.autograd.grad(output, (query, key, value), upstream.transpose(1, 2))
    return [each.float() for each in (output.detach(), *gradients)]
