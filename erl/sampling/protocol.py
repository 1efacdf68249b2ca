"""What a sampler is."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from erl.types import Completion, Constraint, Ids

if TYPE_CHECKING:
    from erl.models.weights.shards import LowRank, Tensors


@dataclass(frozen=True, slots=True)
class Request:
    prompt_ids: Ids
    max_tokens: int
    temperature: float  # 0 is greedy
    seed: int
    stop_ids: frozenset[int] = frozenset()
    top_p: float = 1.0
    top_k: int = 0
    constraint: Constraint | None = None


class Completer(Protocol):
    """All of a sampler that an episode uses."""

    async def sample(self, request: Request) -> Completion: ...


class Trained(Protocol):
    """All of the learner that a sampler uses. Every rank must ask for the same things, and read them to their end."""

    @property
    def revision(self) -> int:
        """While this stays the same, so do the weights."""

    def weights(self, *, checkpoint_format: bool, merged: bool = True) -> Tensors: ...

    def adapter(self, *, checkpoint_format: bool = False) -> dict[str, LowRank] | None: ...


class Sampler(Completer, Protocol):
    def session(self) -> AbstractAsyncContextManager[None]:
        """`sample` works inside this. A session starts with an empty cache, so it does not depend on earlier ones."""

    def sleep(self) -> None:
        """Give memory back until it next gets weights."""

    def follow(self, learner: Trained, version: int) -> int | None:
        """Wake with the learner's weights, of which it takes what it needs. Every rank must call it.

        A server's sampler returns the bytes that it has sent since the last call.
        """

    def load_weights(self, weights: Tensors, version: int) -> None:
        """Wake with new weights. Every rank must call it, and it reads all of `weights`."""

    def close(self) -> None: ...
