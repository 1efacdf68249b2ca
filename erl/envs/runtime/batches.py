"""For graders that read more of a reply than its text, and for those that score many attempts in one call."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from erl.envs.protocol import Env
from erl.types import Ids


@dataclass(frozen=True)
class Submission:
    """The one reply of an attempt."""

    task: Mapping[str, Any]
    text: str  # with its reasoning
    ids: Ids  # none where no model wrote it


class Grader(Env):
    """The environment of a suite whose `grading` is not by text. `submit` comes before `step`."""

    def score_batch(self, submissions: Sequence[Submission]) -> Sequence[Any]:
        """A score for each. It is called on one of their attempts, for them all."""
        raise NotImplementedError

    def submit(self, submission: Submission, score: Any) -> None:
        """`score` is what `score_batch` gave it, or None if the suite takes no batches."""
        raise NotImplementedError


ScoreBatch = Callable[[list[Submission]], Coroutine[Any, Any, Sequence[Any]]]


class _Waiting(NamedTuple):
    number: int
    submission: Submission
    score_batch: ScoreBatch
    turn: asyncio.Future[tuple[asyncio.Task[Sequence[Any]], int]]  # its batch's scores, and its place among them


class Batches:
    """A batch is full when no open attempt of the source is still being sampled. So no clock decides what is in it."""

    def __init__(self) -> None:
        self._sampling: set[int] = set()
        self._waiting: list[_Waiting] = []

    @contextlib.contextmanager
    def expecting(self, number: int) -> Iterator[None]:
        """For as long as the attempt of that number is open."""
        self._sampling.add(number)
        try:
            yield
        finally:
            self._stop_expecting(number)

    async def score(self, number: int, submission: Submission, score_batch: ScoreBatch) -> Any:
        """What a batch's call raises, it raises for each of its attempts."""
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append(_Waiting(number, submission, score_batch, turn))
        self._stop_expecting(number)
        scores, place = await turn
        return (await scores)[place]

    def _stop_expecting(self, number: int) -> None:
        self._sampling.discard(number)
        if self._sampling:
            return
        batch = sorted(each for each in self._waiting if not each.turn.cancelled())  # which keeps a group together
        self._waiting = []
        if batch:
            scores = asyncio.create_task(batch[0].score_batch([each.submission for each in batch]))
            for place, each in enumerate(batch):
                each.turn.set_result((scores, place))
