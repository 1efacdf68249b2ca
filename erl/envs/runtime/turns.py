"""An attempt's turns: its opening, the answer to each reply, and what the answers add up to."""

from __future__ import annotations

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
        self.turns: list[tuple[Reply, Answer]] = []
        self.steps = [Step()]  # then those of the answers, and any that grades a full context

    @property
    def end(self) -> End | None:
        """None while the attempt goes on."""
        if self.steps[-1].done:
            return End.DONE
        return End.TURNS if len(self.turns) >= self._max_turns else None

    def attempt(self, system: str, calls: tuple[Call, ...], end: End) -> Attempt:
        """`system` is the one that the model saw."""
        start = self.start
        crashes = [answer.crash for _, answer in self.turns if answer.crash]
        any_tool_worked = any(answer.tool_calls > answer.tool_errors for _, answer in self.turns)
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
            mistake=min((step.mistake for step in self.steps if step.mistake is not None), default=None),
            crash=None if self.success or any_tool_worked or not crashes else crashes[-1],
        )

    @property
    def reward(self) -> float:
        return float(sum(step.reward for step in self.steps))

    @property
    def success(self) -> bool:
        return succeeded(self.steps[-1], self.reward)

    @property
    def feedback(self) -> str:
        return self.steps[-1].feedback

    @property
    def metrics(self) -> dict[str, float]:
        """Each one's mean over the steps that gave it, and the counts of tool calls."""
        given = [step.metrics for step in self.steps]
        names = dict.fromkeys(name for metrics in given for name in metrics)
        means = {name: fmean(metrics[name] for metrics in given if name in metrics) for name in names}
        if not self.start.tools:
            return means
        calls = sum(answer.tool_calls for _, answer in self.turns)
        errors = sum(answer.tool_errors for _, answer in self.turns)
        return {"tool_calls": float(calls), "tool_errors": float(errors)} | means
