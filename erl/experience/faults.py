"""A few faults are counted and left out. Many mean that something is broken."""

import logging
from collections.abc import Sequence

from erl.errors import RunError
from erl.types import Attempt, End

log = logging.getLogger(__name__)


def count_faults(attempts: Sequence[Attempt], max_share: float) -> int:
    faults = [attempt.feedback for attempt in attempts if attempt.end is End.ERROR]
    if faults:
        summary = f"The environment failed in {len(faults)} of {len(attempts)} attempts"
        if len(faults) > max_share * len(attempts) or len(faults) == len(attempts):
            raise RunError(f"{summary}, more than env.max_error_share allows. The first fault: {faults[0]}")
        log.warning(f"{summary}, which are left out. The first fault: {faults[0]}")
    return len(faults)
