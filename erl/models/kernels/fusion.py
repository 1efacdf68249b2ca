"""Element-wise work as single kernels, through torch.compile. Nothing depends on a compiler being there."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from erl.system.torch_internals import allow_graphs

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 2e-2}  # on the error, as a share of the result's norm
_GRAPHS = 64  # of one function. Dynamo's own 8 run out with a policy and a teacher of two widths

_fusing = False  # no context variable, since a GPU's backward pass runs on another thread


@contextlib.contextmanager
def fusing(enabled: bool) -> Iterator[None]:
    """Within this, every `Fusable` runs compiled."""
    global _fusing
    before = _fusing
    _fusing = enabled
    try:
        yield
    finally:
        _fusing = before


class Fusable(Generic[P, T]):
    """A function that changes none of its inputs, and that autograd does not see.

    Its first compiled call with each kind of input is compared with the plain one, on the device and the data at hand.
    """

    def __init__(self, function: Callable[P, T]) -> None:
        self._plain = function
        self._compiled = functools.cache(self._compile)
        self._checked: set[tuple[Any, ...]] = set()
        self.fault: str | None = None

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> T:
        if not _fusing or self.fault is not None or any(map(_has_one_row, arguments)):
            return self._plain(*arguments, **keywords)
        deterministic = torch.are_deterministic_algorithms_enabled()
        kind = (deterministic, *map(_kind, arguments))
        try:
            allow_graphs(_GRAPHS)
            result = self._compiled(deterministic)(*arguments, **keywords)
            if kind in self._checked or _agree(result, self._plain(*arguments, **keywords), arguments):
                self._checked.add(kind)
                return result
            self.fault = "it gives other numbers"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a compiler's errors have no base class in common
            self.fault = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        log.warning(f"{self._plain.__name__} cannot be fused here ({self.fault}), so it runs as plain operations.")
        return self._plain(*arguments, **keywords)

    def _compile(self, deterministic: bool) -> Callable[P, T]:
        """Inductor's own flag is local to a thread. When it is set, kernels are not tuned."""
        return torch.compile(self._plain, dynamic=True, fullgraph=True, options={"deterministic": deterministic})


def _has_one_row(argument: Any) -> bool:
    """Dynamo would compile a graph for that size alone, in mid-run."""
    return isinstance(argument, Tensor) and argument.ndim == 2 and len(argument) == 1


def _kind(argument: Any) -> Any:
    return (argument.device, argument.dtype, argument.ndim) if isinstance(argument, Tensor) else argument


def _agree(found: Any, expected: Any, arguments: tuple[Any, ...]) -> bool:
    if isinstance(expected, tuple):
        return all(_agree(*pair, arguments) for pair in zip(found, expected, strict=True))
    if not expected.isfinite().all():  # the step will be dropped, and the kernel is not at fault
        return True
    dtypes = {each.dtype for each in (expected, *arguments) if isinstance(each, Tensor)}
    tolerance = max(_TOLERANCE.get(dtype, 0) for dtype in dtypes)
    return bool((found.float() - expected.float()).norm() <= tolerance * expected.float().norm() + 1e-6)
