"""An attempt's turns: its opening, the answer to each reply, and what the answers add up to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from erl.envs.protocol import Step, succeeded
from erl.envs.runtime.checks import CheckedStart
from erl.types import Attempt, Call, Crash, End, Message, Reply


def opening(system: str, history: Sequence[Message], observation: str) -> list[Message]:
    """All that comes before an attempt's first reply."""
    messages = [Message(role="system", content=system)] if system else []
    messages += history
    if observation or not history:  # a history may also end with a tool's result
        messages.append(Message(role="user", content=observation))
    return messages


@dataclass(frozen=True)
class Answer:
    texts: tuple[str, ...]  # the observation, or a result for each tool call
    steps: tuple[Step, ...]  # what `Env.step` returned, or those results that were an `erl.Step`
    tool_calls: int = 0
    tool_errors: int = 0  # calls that were malformed, or whose tool raised
    crash: Crash | None = None

    @property
    def observation(self) -> str:
        return "\n".join(self.texts)

    @property
    def reward(self) -> float:
        return float(sum(step.reward for step in self.steps))

    def messages(self, reply: Reply) -> list[Message]:
        """As the model reads it after `reply`."""
        if not reply.tool_calls:
            return [Message(role="user", content=self.observation)]
        results = zip(reply.tool_calls, self.texts, strict=False)  # calls after the one that ends the attempt have none
        return [Message(role="tool", name=call.name, content=text) for call, text in results]


class Outcome:
    """An attempt so far."""

    def __init__(self, start: CheckedStart, max_turns: int) -> None:
        self.start = start
        self._max_turns = max_turns
        self.turns = 0
        self.reward = 0.0
        self._tool_calls = 0
        self._tool_errors = 0
        self._crash: Crash | None = None
        self._last = Step()
        self._mistakes: list[int] = []
        self._metrics: dict[str, list[float]] = defaultdict(list)

    def add(self, answer: Answer) -> None:
        self.turns += bool(answer.texts)
        self.reward += answer.reward
        self._tool_calls += answer.tool_calls
        self._tool_errors += answer.tool_errors
        self._crash = answer.crash or self._crash
        for step in answer.steps:
            self._last = step
            if step.mistake is not None:
                self._mistakes.append(step.mistake)
            for name, value in step.metrics.items():
                self._metrics[name].append(value)

    @property
    def end(self) -> End | None:
        """None while the attempt goes on."""
        if self._last.done:
            return End.DONE
        return End.TURNS if self.turns >= self._max_turns else None

    def attempt(self, system: str, calls: tuple[Call, ...], end: End) -> Attempt:
        """`system` is the one that the model saw."""
        start = self.start
        return Attempt(
            system,
            start.observation,
            calls,
            end,
            self.success,
            self.feedback,
            start.gold,
            start.messages,
            self.metrics,
            mistake=min(self._mistakes, default=None),
            crash=None if self.success or self._tool_calls > self._tool_errors else self._crash,
        )

    @property
    def success(self) -> bool:
        return succeeded(self._last, self.reward)

    @property
    def feedback(self) -> str:
        return self._last.feedback

    @property
    def metrics(self) -> dict[str, float]:
        """Each one's mean over the steps that gave it, and the counts of tool calls."""
        means = {name: fmean(values) for name, values in self._metrics.items()}
        if not self.start.tools:
            return means
        return {"tool_calls": float(self._tool_calls), "tool_errors": float(self._tool_errors)} | means
