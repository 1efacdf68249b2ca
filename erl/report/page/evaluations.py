"""What the page holds of a run's evaluations: the tasks won and lost, and the same tasks at each of its steps."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile, zip_longest
from pathlib import Path

from erl.report.analysis.runs import Run
from erl.report.analysis.wording import one_line
from erl.report.page.excerpts import cost_of, excerpt_at, first_that_fit, in_order, names_of, reading_episodes
from erl.runs.episodes import Stored
from erl.runs.history import EVALUATIONS, Record, episode_steps, episodes_path, read_episodes, read_episodes_at

_STEPS = 64  # at most, beside the last
_ENOUGH_TASKS = 20  # steps are left out until so many fit
_LIST_SHARE = 16  # each of the two lists of tasks may take one part in so many of the room
_OPENING_CHARACTERS = 120

Key = tuple[str, str]  # a task's source and id


@dataclass(frozen=True)
class _Played:
    """One task at one evaluation."""

    step: int
    episodes: dict[int, Stored]  # by sample
    solved: frozenset[int]
    faults: int

    @property
    def success(self) -> float:
        return len(self.solved) / len(self.episodes)

    @property
    def opening(self) -> str:
        """The first observation, which a fault lacks."""
        return str(next(filter(None, (each["first"].get("observation") for each in self.episodes.values())), ""))

    @property
    def score(self) -> list[int]:
        return [len(self.solved), len(self.episodes)]


Evaluation = dict[Key, _Played]


@dataclass(frozen=True)
class _Files:
    """A run's evaluations, equal for as long as their files stay the same."""

    run: Run = field(compare=False)
    steps: tuple[int, ...]
    stamps: tuple[tuple[Path, int, int], ...]


def evaluations_of(run: Run, room: int) -> Record:
    """Within `room` bytes. Only evaluations that may be compared are read, as elsewhere an id may mean another task."""
    stored = episode_steps(run.folder, EVALUATIONS)
    steps = sorted(set(stored) & set(run.compared)) or stored
    stamps = []
    for path in (episodes_path(run.folder.absolute(), step, EVALUATIONS) for step in steps):
        with contextlib.suppress(FileNotFoundError):  # a resumed run has just dropped it
            status = path.stat()
            stamps.append((path, status.st_size, status.st_mtime_ns))
    held = _held(_Files(run, tuple(steps), tuple(stamps)), room) if steps else {"shown": [], "changes": None}
    return held | {"steps": len(stored)}


@functools.lru_cache(maxsize=1)  # training rewrites its page far more often than it evaluates
def _held(files: _Files, room: int) -> Record:
    run = files.run
    steps = files.steps
    ends = {step: _by_task(run, step, read_episodes(run.folder, step, EVALUATIONS)) for step in {steps[0], steps[-1]}}
    first = ends[steps[0]]
    last = ends[steps[-1]]
    shared = [key for key in last if key in first]
    won = _most_changed([key for key in shared if last[key].success > first[key].success], first, last)
    lost = _most_changed([key for key in shared if last[key].success < first[key].success], first, last)
    preamble = _preamble([played.opening for played in last.values() if played.opening])
    changes = {
        "from": steps[0],
        "to": steps[-1],
        "tasks": len(shared),
        "won": _listed(won, first, last, preamble, room // _LIST_SHARE),
        "lost": _listed(lost, first, last, preamble, room // _LIST_SHARE),
    }
    unchanged = sorted(last.keys() - {*won, *lost}, key=_scattered)
    order = [key for keys in zip_longest(lost, won, unchanged) for key in keys if key is not None]
    shown = _Panel(run, ends, order, room - 2 * (room // _LIST_SHARE)).episodes(steps)
    return {"shown": in_order(shown), "changes": changes if len(steps) > 1 and shared else None}


def _by_task(run: Run, step: int, episodes: Iterable[Stored]) -> Evaluation:
    tasks: dict[Key, dict[int, Stored]] = defaultdict(dict)
    with reading_episodes(run, EVALUATIONS, step):
        for episode in episodes:
            tasks[str(episode.get("source")), str(episode["task"])][int(episode.get("member", 0))] = episode
        return {
            key: _Played(
                step,
                samples,
                solved=frozenset(sample for sample, each in samples.items() if each["first"]["success"]),
                faults=sum(each["first"].get("end") == "error" for each in samples.values()),
            )
            for key, samples in tasks.items()
        }


def _scattered(key: Key) -> tuple[int, Key]:
    """An order that favours no part of a task file, and is the same in every page."""
    return zlib.crc32(ascii(key).encode()), key


def _most_changed(keys: Sequence[Key], first: Evaluation, last: Evaluation) -> list[Key]:
    return sorted(keys, key=lambda key: (-abs(last[key].success - first[key].success), _scattered(key)))


def _preamble(openings: Sequence[str]) -> str:
    """The whole lines that begin every task, such as a schema, and so tell none from another."""
    lines = zip(*(opening.rstrip().splitlines(keepends=True)[:-1] for opening in openings), strict=False)
    return "".join(alike[0] for alike in takewhile(lambda each: len(set(each)) == 1, lines))


def _listed(keys: Sequence[Key], first: Evaluation, last: Evaluation, preamble: str, room: int) -> Record:
    changes = (_change(first[key], last[key], preamble) for key in keys)
    return {"count": len(keys), "shown": first_that_fit(changes, room)}


def _change(before: _Played, after: _Played, preamble: str) -> Record:
    opening = (after.opening or before.opening).removeprefix(preamble)
    return names_of(next(iter(after.episodes.values()))) | {
        "opening": one_line(opening, _OPENING_CHARACTERS),
        "before": before.score,
        "after": after.score,
        "faults": before.faults + after.faults,
    }


class _Panel:
    """Chooses tasks, in `order`, so that each is held at every chosen step or at none."""

    def __init__(self, run: Run, ends: Mapping[int, Evaluation], order: Sequence[Key], room: int) -> None:
        self._run = run
        self._ends = ends
        self._order = order
        self._room = room
        self._cost_a_step = functools.cache(self._estimate)

    def episodes(self, steps: Sequence[int]) -> list[Record]:
        """Samples give way first, then the steps between the first and the last, and then tasks."""
        enough = min(_ENOUGH_TASKS, len(self._order))
        while len(steps) > _STEPS + 1:
            steps = _halved(steps)
        tasks = self._tasks(steps, every_sample=True, least=len(self._order))
        while tasks is None:
            tasks = self._tasks(steps, every_sample=False, least=enough if len(steps) > 2 else 0)
            steps = _halved(steps)
        return [episode for task in tasks for episode in task]

    def _tasks(self, steps: Sequence[int], every_sample: bool, least: int) -> list[list[Record]] | None:
        """Each task's episodes at these steps. None if fewer than `least` tasks fit."""
        likely = self._likely_to_fit(len(steps), every_sample)
        if len(likely) < least:
            return None
        ids = [task for _, task in likely]
        found: dict[Key, list[Record]] = {key: [] for key in likely}
        for step in steps:
            evaluation = self._ends[step] if step in self._ends else self._read(step, ids)
            for key in found.keys() & evaluation.keys():
                found[key] += self._excerpts(key, evaluation[key], every_sample)
        tasks = []
        left = self._room
        for episodes in found.values():
            cost = sum(cost_of(episode, self._room) for episode in episodes)
            if cost <= left:
                tasks.append(episodes)
                left -= cost
        return tasks if len(tasks) >= least else None

    def _likely_to_fit(self, steps: int, every_sample: bool) -> list[Key]:
        """By the first and last evaluation alone, so that no other is read in vain."""
        likely = []
        left: float = self._room
        misses = 0
        for key in self._order:
            cost = steps * self._cost_a_step(key) * (len(self._at_ends(key)[-1].episodes) if every_sample else 1)
            if cost <= left:
                likely.append(key)
                left -= cost
            elif (misses := misses + 1) == _ENOUGH_TASKS:  # one huge task must not keep out all that follow it
                break
        return likely

    def _estimate(self, key: Key) -> float:
        excerpts = [each for played in self._at_ends(key) for each in self._excerpts(key, played, every_sample=False)]
        return sum(cost_of(excerpt, self._room) for excerpt in excerpts) / len(excerpts)

    def _at_ends(self, key: Key) -> list[_Played]:
        return [evaluation[key] for _, evaluation in sorted(self._ends.items()) if key in evaluation]

    def _read(self, step: int, ids: Sequence[str]) -> Evaluation:
        return _by_task(self._run, step, read_episodes_at(self._run.folder, step, ids, EVALUATIONS))

    def _excerpts(self, key: Key, played: _Played, every_sample: bool) -> list[Record]:
        samples = played.episodes.keys() if every_sample else played.episodes.keys() & {self._telling_sample(key)}
        return [
            excerpt_at(self._run, EVALUATIONS, played.step, played.episodes[sample]) | {"score": played.score}
            for sample in samples
        ]

    def _telling_sample(self, key: Key) -> int:
        """One that changed as its task did. A sample has the same seed at every step."""
        ends = self._at_ends(key)
        worse, better = sorted((ends[0], ends[-1]), key=lambda played: played.success)
        return min(better.solved - worse.solved or ends[-1].episodes)


def _halved(steps: Sequence[int]) -> list[int]:
    """Every other one, and the last."""
    return [*steps[:-1:2], steps[-1]]
