"""A request while it runs, and what a decoder does for it."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from erl.models.matchers import Matcher
from erl.sampling.protocol import Request
from erl.types import Ids

MAX_RUNNING = 256  # bounds the [requests, vocabulary] logits


@dataclass(slots=True, eq=False)
class Generation:
    number: int
    request: Request
    matcher: Matcher | None = None  # of the request's constraint
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    draft: Ids = ()  # guesses at its next tokens, for one pass
    state: Any = None  # the decoder's own

    @property
    def tokens(self) -> Ids:
        return (*self.request.prompt_ids, *self.ids)

    @property
    def length(self) -> int:
        return len(self.request.prompt_ids) + len(self.ids)

    @property
    def longest(self) -> int:
        return len(self.request.prompt_ids) + self.request.max_tokens

    def is_long(self, long_after: int | None) -> bool:
        """Whether its next token is predicted with LongRoPE's long frequencies."""
        return long_after is not None and self.length > long_after

    def turns_long(self, long_after: int | None) -> bool:
        """Whether that is new, so that all its tokens must be read again."""
        return self.length - 1 == long_after


class Decoder(Protocol):
    takes_drafts: bool

    def advance(self, running: list[Generation], queue: deque[Generation]) -> Tensor:
        """Move requests from `queue` to `running` while they fit, and drop drafts that do not.

        Returns logits for each running one in turn: after its last token, and after each token of its draft.
        """

    def release(self, generation: Generation) -> None:
        """It has ended."""

    def clear(self) -> None: ...


def forced_logits(decoder: Decoder, rows: Tensor, prompt_lengths: Sequence[int], steps: int) -> Tensor:
    """[steps, rows, vocabulary], as if it drew each row's own tokens. For trying a decoder that has room for all."""
    prompts = [tuple(row[:length]) for row, length in zip(rows.tolist(), prompt_lengths, strict=True)]
    queue = deque(Generation(number, Request(prompt, steps, 1.0, 0)) for number, prompt in enumerate(prompts))
    running: list[Generation] = []
    logits = []
    for _ in range(steps):
        for generation in running:
            generation.ids.append(int(rows[generation.number, generation.length]))
        logits.append(decoder.advance(running, queue))
    return torch.stack(logits)
