"""A few faults are counted and left out. Many mean that something is broken."""

import logging
from collections.abc import Sequence

from erl.errors import RunError
from erl.types import Attempt, End, Episode

log = logging.getLogger(__name__)

_FEWEST_RETRIES = 4  # late in a run a step may have one retry, and its fault says little


def count_faults(attempts: Sequence[Attempt], max_share: float, what: str = "attempts") -> int:
    faults = [attempt.feedback for attempt in attempts if attempt.end is End.ERROR]
    if faults:
        summary = f"The environment failed in {len(faults)} of {len(attempts)} {what}"
        if len(faults) > max_share * len(attempts) or len(faults) == len(attempts):
            raise RunError(f"{summary}, more than env.max_error_share allows. The first fault: {faults[0]}")
        log.warning(f"{summary}, which are left out. The first fault: {faults[0]}")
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
