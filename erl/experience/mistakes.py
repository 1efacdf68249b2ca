"""Where a retry takes up a failed attempt, under `algorithm.retry_from=mistake`."""

from __future__ import annotations

from erl.agents.agent import Replay
from erl.experience.prompts import Prompts
from erl.types import Attempt


def blamed_turn(failed: Attempt, by_reflection: int | None = None) -> int | None:
    """Counted from 1. The environment's word comes first, and a turn that was never played is none."""
    named = (failed.mistake, by_reflection)
    return next((turn for turn in named if turn is not None and 1 <= turn <= len(failed.turns)), None)


def replay_before(mistake: int | None, failed: Attempt, prompts: Prompts) -> Replay | None:
    """None where the retry begins at the start."""
    if mistake is None or mistake == 1:
        return None
    calls = (*failed.replayed, *failed.calls)[: mistake - 1]
    return Replay(failed.observation, calls, prompts.after_replay)
