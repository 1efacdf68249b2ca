"""What a run carries from step to step beside its weights. It is frozen during a step, and the same on every rank."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from erl.config.schema import AlgorithmConfig
from erl.experience.bank import Bank
from erl.system.user_code import Extension
from erl.types import Episode, Remembered, Round, Task


class Recaller(Protocol):
    """All of a memory that an episode uses."""

    def recall(self, task: Task) -> str:
        """What the reflector is shown for this task; empty for nothing."""

    def for_retry(self, task: Task) -> Sequence[str]:
        """Lessons that the first retry reads in place of a new one. Only a bank has any."""
        return ()


class Memory(Recaller, Protocol):
    def update(self, episodes: Sequence[Episode]) -> list[Remembered]:
        """Take in a step's episodes. Returns what is new."""

    def state(self) -> Any:
        """JSON data for the checkpoint, from which `open_memory` makes the same memory again."""


@dataclass(frozen=True)
class Recollection:
    """What a memory held for one task when its group began. The memory may change while a carried group runs."""

    recalled: str
    banked: Sequence[str]

    @classmethod
    def of(cls, memory: Recaller, task: Task) -> Recollection:
        return cls(memory.recall(task), memory.for_retry(task))

    def recall(self, task: Task) -> str:
        return self.recalled

    def for_retry(self, task: Task) -> Sequence[str]:
        return self.banked


class NoMemory(Memory):
    def recall(self, task: Task) -> str:
        return ""

    def update(self, episodes: Sequence[Episode]) -> list[Remembered]:
        return []

    def state(self) -> dict[str, str]:
        return {}


class LatestLesson(Memory):
    """The paper's memory: for each source, the lesson of the latest step's best successful retry."""

    def __init__(self, config: AlgorithmConfig, state: dict[str, str] | None) -> None:
        self._config = config
        self._lessons = dict(state or {})

    def recall(self, task: Task) -> str:
        return self._lessons.get(task.source, "")

    def update(self, episodes: Sequence[Episode]) -> list[Remembered]:
        best: dict[str, tuple[float, str]] = {}
        for episode in episodes:
            source = episode.task.source
            for round_ in episode.rounds:
                lesson = self._proven_lesson(round_)
                reward = round_.reward or 0.0
                if lesson is not None and (source not in best or reward > best[source][0]):
                    best[source] = (reward, lesson)
        changes = [
            Remembered(source, lesson) for source, (_, lesson) in best.items() if lesson != self._lessons.get(source)
        ]
        self._lessons |= {change.source: change.lesson for change in changes}
        return changes

    def state(self) -> dict[str, str]:
        return dict(self._lessons)

    def _proven_lesson(self, round_: Round) -> str | None:
        reflection = round_.reflection
        if reflection is None or not round_.succeeded:
            return None
        if self._config.leak_guard and reflection.leaked:
            return None
        return reflection.lesson


class UsersMemory(Memory):
    """A class with `recall(task)`, `update(episodes)` and `state()`. On a resume it is made from that state."""

    def __init__(self, extension: Extension, state: dict[str, Any] | None) -> None:
        self._extension = extension
        self._memory = extension() if state is None else extension(state["state"])
        for method in ("recall", "update", "state"):
            if not callable(getattr(self._memory, method, None)):
                raise extension.misuse(f"has no method `{method}`")
        self.state()  # so that one which cannot be saved is refused before any training

    def recall(self, task: Task) -> str:
        recalled = self._extension.guarded(self._memory.recall, task)
        if not isinstance(recalled, str | None):
            raise self._extension.misuse(f"must recall text or None, not {type(recalled).__name__}")
        return recalled or ""

    def update(self, episodes: Sequence[Episode]) -> list[Remembered]:
        """What is new is what it now recalls otherwise for the first task of each source."""
        tasks = {episode.task.source: episode.task for episode in reversed(episodes)}
        before = {source: self.recall(task) for source, task in tasks.items()}
        self._extension.guarded(self._memory.update, list(episodes))
        after = {source: self.recall(task) for source, task in tasks.items()}
        return [Remembered(source, lesson) for source, lesson in after.items() if lesson != before[source]]

    def state(self) -> dict[str, Any]:
        state = self._extension.guarded(self._memory.state)
        try:
            return {"state": json.loads(json.dumps(state))}
        except (TypeError, ValueError) as error:
            raise self._extension.misuse(f"must give a state that JSON can hold ({error})") from error


def open_memory(config: AlgorithmConfig, state: Any = None) -> Memory:
    """The memory that `algorithm.memory` names: empty, or as a checkpoint's `state` has it."""
    if config.memory == "bank":
        return Bank(config, state)
    if isinstance(config.memory, str):
        return UsersMemory(Extension("algorithm.memory", config.memory), state)
    return LatestLesson(config, state) if config.memory else NoMemory()
