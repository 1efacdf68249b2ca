"""What a run carries from step to step beside its weights. It is frozen during a step, and the same on every rank."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from erl.config.schema import AlgorithmConfig
from erl.credit.leaks import holds_answer
from erl.credit.rows import first_attempt_means, group_of
from erl.system.user_code import Extension
from erl.types import Episode, Remembered, Round, Task

_BANK_FORMAT = 1
BANK_CAPACITY = 200  # lessons of each source
_READ_FROM_BANK = 3  # by a retry
_EXPLORATION = 0.5


class Memory:
    """This one keeps nothing."""

    def recall(self, task: Task) -> str:
        """What the reflector is shown for this task; empty for nothing."""
        return ""

    def for_retry(self, task: Task) -> Sequence[str]:
        """Lessons that the first retry reads in place of a new one. Only a bank has any."""
        return ()

    def update(self, episodes: Sequence[Episode]) -> list[Remembered]:
        """Take in a step's episodes. Returns what is new."""
        return []

    def state(self) -> dict[str, Any]:
        """JSON data for the checkpoint, from which `open_memory` makes the same memory again."""
        return {}


@dataclass(frozen=True)
class Recollection(Memory):
    """What a memory held for one task when its group began. The memory may change while a carried group runs."""

    recalled: str
    banked: Sequence[str]

    @classmethod
    def of(cls, memory: Memory, task: Task) -> Recollection:
        return cls(memory.recall(task), memory.for_retry(task))

    def recall(self, task: Task) -> str:
        return self.recalled

    def for_retry(self, task: Task) -> Sequence[str]:
        return self.banked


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


@dataclass
class BankEntry:
    uses: int = 0
    gain: float = 0.0  # summed over its uses: the retry's reward, less the mean of the task's first attempts

    def score(self, all_uses: int) -> float:
        return self.gain / (self.uses + 1) + _EXPLORATION * math.sqrt(math.log(all_uses + 1) / (self.uses + 1))


class Bank(Memory):
    """Lessons that have worked, ranked by what they gained and by how little they have been tried.

    It recalls nothing: the reflector sees the banked lessons in the retry that failed with them.
    """

    def __init__(self, config: AlgorithmConfig, state: dict[str, Any] | None) -> None:
        self._config = config
        self._entries: dict[str, dict[str, BankEntry]] = defaultdict(dict)  # by source and lesson, oldest first
        for stored in state["lessons"] if state else ():
            self._entries[stored["source"]][stored["lesson"]] = BankEntry(stored["uses"], stored["gain"])

    def for_retry(self, task: Task) -> Sequence[str]:
        return self._ranked(task.source)[:_READ_FROM_BANK]

    def update(self, episodes: Sequence[Episode]) -> list[Remembered]:
        baselines = first_attempt_means(episodes)
        admitted = []
        for episode in episodes:
            if episode.rounds:
                self._credit(episode, baselines[group_of(episode)])
                admitted += self._admit(episode)
        for source, entries in self._entries.items():
            for lesson in self._ranked(source)[BANK_CAPACITY:]:
                del entries[lesson]
        return [each for each in admitted if each.lesson in self._entries[each.source]]

    def state(self) -> dict[str, Any]:
        lessons = [
            {"source": source, "lesson": lesson, **asdict(entry)}
            for source, entries in self._entries.items()
            for lesson, entry in entries.items()
        ]
        return {"format": _BANK_FORMAT, "lessons": lessons}

    def _ranked(self, source: str) -> list[str]:
        """Best first, and the oldest on a tie."""
        entries = self._entries.get(source, {})
        all_uses = sum(entry.uses for entry in entries.values())
        return sorted(entries, key=lambda lesson: -entries[lesson].score(all_uses))

    def _credit(self, episode: Episode, baseline: float) -> None:
        round_ = episode.rounds[0]
        if round_.reward is None:
            return
        for lesson in round_.recalled:
            entry = self._entries[episode.task.source].get(lesson)
            if entry is not None:  # it may have left the bank while a carried group ran
                entry.uses += 1
                entry.gain += round_.reward - baseline

    def _admit(self, episode: Episode) -> list[Remembered]:
        """The new lessons that a successful retry had read."""
        last = episode.rounds[-1]
        if not last.succeeded or (last.arm and not episode.reflections):  # see `Arm.reads_bank`
            return []
        source = episode.task.source
        admitted = []
        for lesson in (round_.lesson for round_ in episode.rounds if not round_.recalled):
            if lesson is None or lesson in self._entries[source]:
                continue
            if self._config.leak_guard and holds_answer(lesson, episode.first.gold):
                continue
            self._entries[source][lesson] = BankEntry()
            admitted.append(Remembered(source, lesson))
        return admitted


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
    return LatestLesson(config, state) if config.memory else Memory()
