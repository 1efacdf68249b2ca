"""A few faults are counted and left out. Many, or nothing but one crash, mean that something is broken."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence

from erl.errors import RunError
from erl.types import Attempt, End, Episode, Task

log = logging.getLogger(__name__)

_FEWEST_RETRIES = 4  # late in a run a step may have one retry, and its fault says little
_CRASHES_AT_FIRST = 8  # in a row, of code that has never ended otherwise
_CRASHES_LATER = 64  # of code that has, as a small step may hold only hard tasks


class CrashWatch:
    """A crash is put down to the model. When every attempt has the same one it is a bug, and teaches nothing."""

    def __init__(self) -> None:
        self._streaks: dict[str, list[Attempt]] = defaultdict(list)  # by source
        self._worked: set[str] = set()

    def check(self, batch: Iterable[tuple[Task, Sequence[Attempt]]]) -> None:
        by_source: dict[str, list[Attempt]] = defaultdict(list)
        for task, attempts in batch:
            by_source[task.source] += [attempt for attempt in attempts if attempt.end is not End.ERROR]
        for source, attempts in by_source.items():
            streak = self._streaks[source]
            streak += attempts
            kinds = {attempt.crash and attempt.crash.kind for attempt in streak}
            if None in kinds:
                self._worked.add(source)
            if None in kinds or len(kinds) > 1:
                streak.clear()
            if len(streak) >= (_CRASHES_LATER if source in self._worked else _CRASHES_AT_FIRST) and streak[0].crash:
                raise RunError(
                    f"{len(streak)} attempts in a row of {source} crashed alike, with {streak[0].crash.kind}. "
                    "Mend your code or, if the model's output is the cause, catch the error and answer it with a "
                    f"reward or a tool's result.\n{streak[0].crash.traceback}"
                )


def count_faults(
    attempts: Sequence[Attempt], max_share: float, what: str = "attempts", fate: str = "are left out"
) -> int:
    faults = [attempt.feedback for attempt in attempts if attempt.end is End.ERROR]
    if faults:
        _refuse_many(faults, len(attempts), max_share, what)
        log.warning(f"{_summary(faults, len(attempts), what)}, which {fate}. The first fault: {faults[0]}")
    return len(faults)


def check_faults(episodes: Sequence[Episode], max_share: float) -> None:
    """First attempts and retries are judged apart, or sound ones of one kind would hide that the other is broken."""
    firsts = [episode.first for episode in episodes]
    retries = [retry for episode in episodes for retry in episode.attempts[1:]]
    if len(retries) < _FEWEST_RETRIES:
        count_faults(firsts + retries, max_share)
    else:
        count_faults(firsts, max_share, "first attempts")
        count_faults(retries, max_share, "retries")


def check_faults_so_far(episodes: Sequence[Episode], total: int, max_share: float) -> None:
    """For the part of a batch of `total` episodes that has come in: whether it already has too many."""
    faults = [episode.first.feedback for episode in episodes if episode.first.end is End.ERROR]
    _refuse_many(faults, total, max_share, "first attempts")


def _refuse_many(faults: Sequence[str], total: int, max_share: float, what: str) -> None:
    if len(faults) > max_share * total or len(faults) == total:
        summary = _summary(faults, total, what)
        raise RunError(f"{summary}, more than env.max_error_share allows. The first fault: {faults[0]}")


def _summary(faults: Sequence[str], total: int, what: str) -> str:
    return f"The environment failed in {len(faults)} of {total} {what}"
