"""A bank of lessons that have worked, ranked by what they gained and by how little they have been tried."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from erl.config.schema import AlgorithmConfig
from erl.credit.leaks import holds_answer
from erl.credit.rows import first_attempt_means, group_of
from erl.types import Episode, Remembered, Task

FORMAT = 1
CAPACITY = 200  # lessons of each source
READ = 3  # by a retry
_EXPLORATION = 0.5


@dataclass
class Entry:
    uses: int = 0
    gain: float = 0.0  # summed over its uses: the retry's reward, less the mean of the task's first attempts

    def score(self, all_uses: int) -> float:
        return self.gain / (self.uses + 1) + _EXPLORATION * math.sqrt(math.log(all_uses + 1) / (self.uses + 1))


class Bank:
    def __init__(self, config: AlgorithmConfig, state: dict[str, Any] | None) -> None:
        self._config = config
        self._entries: dict[str, dict[str, Entry]] = defaultdict(dict)  # by source and lesson, oldest first
        for stored in state["lessons"] if state else ():
            self._entries[stored["source"]][stored["lesson"]] = Entry(stored["uses"], stored["gain"])

    def recall(self, task: Task) -> str:
        """The reflector sees the banked lessons in the retry that failed with them."""
        return ""

    def for_retry(self, task: Task) -> Sequence[str]:
        return self._ranked(task.source)[:READ]

    def update(self, episodes: Sequence[Episode]) -> list[Remembered]:
        baselines = first_attempt_means(episodes)
        admitted = []
        for episode in episodes:
            if episode.rounds:
                self._credit(episode, baselines[group_of(episode)])
                admitted += self._admit(episode)
        for source, entries in self._entries.items():
            for lesson in self._ranked(source)[CAPACITY:]:
                del entries[lesson]
        return [each for each in admitted if each.lesson in self._entries[each.source]]

    def state(self) -> dict[str, Any]:
        lessons = [
            {"source": source, "lesson": lesson, **asdict(entry)}
            for source, entries in self._entries.items()
            for lesson, entry in entries.items()
        ]
        return {"format": FORMAT, "lessons": lessons}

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
        if not episode.rounds[-1].succeeded:
            return []
        source = episode.task.source
        admitted = []
        for lesson in (round_.lesson for round_ in episode.rounds if not round_.recalled):
            if lesson is None or lesson in self._entries[source]:
                continue
            if self._config.leak_guard and holds_answer(lesson, episode.first.gold):
                continue
            self._entries[source][lesson] = Entry()
            admitted.append(Remembered(source, lesson))
        return admitted
