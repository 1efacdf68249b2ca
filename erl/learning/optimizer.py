"""AdamW on float32 weights in one process. `zero.ZeroOptimizer` has the same methods for many."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from erl.config.schema import TrainConfig
from erl.models.weights.shards import Shard, StoredTensors
from erl.models.weights.starting_weights import StartingWeights

MOMENTS = ("exp_avg", "exp_avg_sq")
_CHUNK = 1 << 22  # elements whose step is computed again at once


@dataclass(frozen=True)
class Values:
    """Where a network's weights come from."""

    start: StartingWeights
    checkpoint: StoredTensors | None  # which has the trained ones

    def replace(self, parameter: Tensor) -> bool:
        """Whether what the parameter holds is not its value."""
        return self._is_stored(parameter) or not self.start.holds(parameter)

    def read(self, name: str, parameter: Tensor, start: int, stop: int) -> Tensor:
        """Those elements of the flattened parameter."""
        if self.checkpoint is not None and self._is_stored(parameter):
            return self.checkpoint.read(name, start, stop)
        return self.start.values(parameter).flatten()[start:stop]

    def whole(self, name: str, parameter: Tensor) -> Tensor:
        """In the parameter's type. A copy, off any mapped file, whose alignment changes how sums are rounded."""
        if self.checkpoint is not None and self._is_stored(parameter):
            return self.checkpoint[name]
        return self.start.values(parameter).to(parameter.dtype, memory_format=torch.contiguous_format, copy=True)

    def _is_stored(self, parameter: Tensor) -> bool:
        return self.checkpoint is not None and parameter.requires_grad


class Optimizer:
    def __init__(
        self, network: nn.Module, values: Values, config: TrainConfig, device: torch.device, moments: bool = True
    ) -> None:
        self.network = network
        self.trained = {name: each for name, each in network.named_parameters() if each.requires_grad}
        self._shapes = {name: tuple(each.shape) for name, each in self.trained.items()}
        self.steps = 0  # that were applied
        self.begun = 0  # steps that may have moved the weights, even if they failed half-way
        self._max_norm = config.max_grad_norm
        self._passed_over: set[Tensor] = set()  # by the last step, as they had no gradient
        self.forward: Any = self._place(values, config, device)
        if moments:  # now, and not amid the first update's freed activations, which would fragment memory
            self._allocate_moments()

    def _place(self, values: Values, config: TrainConfig, device: torch.device) -> Any:
        """Put the network on the device, make `_adam`, and return what runs the forward pass."""
        self._fill_whole(values)
        self.network.to(device)
        self._adam = torch.optim.AdamW(self.trained.values(), weight_decay=config.weight_decay, fused=True)
        return self.network

    def _fill_whole(self, values: Values) -> None:
        for name, parameter in self.trained.items():
            parameter.data = values.whole(name, parameter)

    def backward(self, loss: Tensor, last: bool) -> None:
        """Add the gradient of this rank's part of the loss. Every rank must call it equally often."""
        loss.backward()

    def step(self, learning_rate: float) -> float:
        """Clip and apply the gradient, and return its norm. If that is not finite, nothing changes."""
        self.begun += 1
        for group in self._adam.param_groups:
            group["lr"] = learning_rate
        norm = self._apply()
        if math.isfinite(norm):
            self.steps += 1
        return norm

    def _apply(self) -> float:
        parameters = list(self.trained.values())
        norm = torch.nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None], foreach=True)
        if norm.isfinite():
            if 0 < self._max_norm < norm:
                torch.nn.utils.clip_grads_with_norm_(parameters, self._max_norm, norm, foreach=True)
            self._passed_over = {each for each in parameters if each.grad is None}
            self._adam.step()
        self._adam.zero_grad()
        return norm.item()

    @torch.no_grad()
    def shorten(self, learning_rate: float) -> None:
        """Make the last step one of this lower rate, up to rounding. With 0 the weights are what they were.

        The moments do not depend on the rate, and the step follows from them, so no copy of the weights is needed.
        """
        (group,) = self._adam.param_groups
        taken = group["lr"]
        first_beta, second_beta = group["betas"]
        kept = (1 - learning_rate * group["weight_decay"]) / (1 - taken * group["weight_decay"])
        for parameter in self._stepped():
            if parameter in self._passed_over:
                continue
            state = self._adam.state[parameter]
            steps = state["step"].item()
            tensors = (parameter, *(state[name] for name in MOMENTS))
            for weights, first, second in zip(*(each.view(-1).split(_CHUNK) for each in tensors), strict=True):
                size = (second / (1 - second_beta**steps)).sqrt_().add_(group["eps"])
                weights.mul_(kept).addcdiv_(first, size, value=(kept * taken - learning_rate) / (1 - first_beta**steps))
        group["lr"] = learning_rate

    def whole(self, parameter: Tensor) -> Tensor:
        """A parameter in its full shape, valid until the next step. Every rank must ask in the same order."""
        return parameter.detach()

    def gathered(self, parameters: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
        """Inside this the parameters themselves have their full shapes, to be read. Every rank must enter it."""
        return contextlib.nullcontext()

    def shards(self) -> list[Shard]:
        """This rank's part of a checkpoint, as views that are valid until the next step. It waits for no other rank."""
        return list(self._held([None, *MOMENTS] if self.steps else [None]))

    def restore(self, steps: int, stored: StoredTensors) -> None:
        """Continue from the moments in `stored`. The network came with its weights."""
        self.steps = steps
        if steps:
            for state in self._adam.state.values():
                state["step"].fill_(steps)
            for shard in self._held(MOMENTS):
                shard.values.copy_(stored.read(shard.name, shard.start, shard.start + len(shard.values)))

    def _allocate_moments(self) -> None:
        for parameter in self._stepped():
            step = torch.zeros((), device=parameter.device)
            self._adam.state[parameter] = {"step": step, **{name: torch.zeros_like(parameter) for name in MOMENTS}}

    def _stepped(self) -> list[Tensor]:
        """The tensors that AdamW itself updates."""
        return list(self.trained.values())

    def _held(self, moments: Sequence[str | None]) -> Iterator[Shard]:
        """Views of what this rank holds of those moments, as `NAME.MOMENT`. None stands for the weights."""
        for name, parameter in self.trained.items():
            for moment in moments:
                start, values = self._part(parameter, moment)
                if len(values):
                    yield Shard(f"{name}.{moment}" if moment else name, self._shapes[name], start, values.detach())

    def _part(self, parameter: Tensor, moment: str | None) -> tuple[int, Tensor]:
        """The elements that this rank holds, and the index of the first."""
        return 0, (self._adam.state[parameter][moment] if moment else parameter).view(-1)

    def close(self) -> None:
        pass
