"""An environment's answer to a reply, and what the answers of an attempt add up to."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from erl.envs.protocol import Step, succeeded
from erl.types import Message, Reply


@dataclass(frozen=True)
class Answer:
    texts: tuple[str, ...]  # the observation, or a result for each tool call
    steps: tuple[Step, ...]  # what `Env.step` returned, or those results that were an `erl.Step`

    @property
    def observation(self) -> str:
        return "\n".join(self.texts)

    @property
    def reward(self) -> float:
        return float(sum(step.reward for step in self.steps))

    @property
    def done(self) -> bool:
        return any(step.done for step in self.steps)

    def messages(self, reply: Reply) -> list[Message]:
        """As the model reads it after `reply`."""
        if not reply.tool_calls:
            return [Message(role="user", content=self.observation)]
        results = zip(reply.tool_calls, self.texts, strict=False)  # calls after the one that ends the attempt have none
        return [Message(role="tool", name=call.name, content=text) for call, text in results]


class Outcome:
    """An attempt so far."""

    def __init__(self) -> None:
        self.reward = 0.0
        self._last = Step()
        self._metrics: dict[str, list[float]] = defaultdict(list)

    def add(self, answer: Answer) -> None:
        self.reward += answer.reward
        for step in answer.steps:
            self._last = step
            for name, value in step.metrics.items():
                self._metrics[name].append(value)

    @property
    def success(self) -> bool:
        return succeeded(self._last, self.reward)

    @property
    def feedback(self) -> str:
        return self._last.feedback

    @property
    def metrics(self) -> dict[str, float]:
        """Each one's mean over the steps that gave it."""
        return {name: fmean(values) for name, values in self._metrics.items()}
