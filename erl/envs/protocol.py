"""What an environment is."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Start:
    """How an attempt begins."""

    system: str = ""
    observation: str = ""
    gold: tuple[str, ...] = ()  # the task's right answers; only the leak guard reads them
    messages: Sequence[Mapping[str, Any]] = ()  # earlier turns, between the system prompt and the observation
    tools: Sequence[Callable[..., Any]] = ()  # plain functions that the model may call; each may return a Step
    schema: Mapping[str, Any] | None = None  # JSON Schema, which the text of every reply then follows


@dataclass(frozen=True)
class Step:
    """The answer to one reply."""

    observation: str = ""
    reward: float = 0.0
    done: bool = False
    success: bool | None = None  # None: the attempt succeeds if its rewards sum to 1 or more
    feedback: str = ""  # for the reflector, should the attempt end here
    metrics: Mapping[str, float] = field(default_factory=dict, hash=False)  # each one's mean is logged as env/NAME
    mistake: int | None = None  # the turn that went wrong, counted from 1, for `algorithm.retry_from=mistake`


def succeeded(last: Step, total_reward: float) -> bool:
    """Whether an attempt that ended with this step succeeded. Rewards meant to sum to 1 may fall short by rounding."""
    return total_reward >= 1 - 1e-9 if last.success is None else last.success


class Env:
    """One attempt at one task. Every attempt gets a new instance.

    Any method, and any tool, may be `async def`. docs/own-environment.md says how an exception ends the attempt.
    """

    def reset(self, task: Mapping[str, Any]) -> Start:
        """Begin the task. The same task must give the same start."""
        raise NotImplementedError

    def step(self, text: str) -> Step:
        """Answer a reply that calls no tool. Any text is a legal action."""
        raise NotImplementedError

    def on_full_context(self) -> Step | None:
        """The last answer left no room for another reply. A step, if what has been done so far is to be graded."""
        return None

    def expert(self) -> Sequence[str | Mapping[str, Any]] | None:
        """Replies that win the task from its start, for SFT, or None if none are known. Called right after `reset`.

        A tool call is written as `{"name": ..., "arguments": {...}}`.
        """
        return None

    def close(self) -> None:
        """Release what the attempt held."""
