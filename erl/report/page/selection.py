"""Which episodes a page holds.

Each stored step earns a share of the page's room that depends only on how many steps came before it. So a page of
the same run, written later, holds every episode that an earlier one held, and a link to one of them stays good.
"""

from __future__ import annotations

import math

from erl.errors import InputError
from erl.report.analysis.runs import Run
from erl.report.page.embedding import size_of
from erl.report.page.excerpts import excerpt_of
from erl.runs.history import Record, episode_steps, episodes_path, sample_episodes

_EPISODES_A_STEP = 16
_EPISODES = 3_000  # in all, however small they are
_EARLY_STEPS = 5  # these earn about equal shares; later ones earn in inverse proportion to their number
_HORIZON = 50_000  # steps, by which all the room is used


def episodes_of(run: Run, part: str, room: int) -> Record:
    """A sample of the episodes in the run's folder `part`, within `room` bytes, and how many steps it has."""
    steps = episode_steps(run.folder, part)
    shown: list[Record] = []
    spent = 0
    for count, step in enumerate(steps, 1):
        earned = room * min(math.log1p(count / _EARLY_STEPS) / math.log1p(_HORIZON / _EARLY_STEPS), 1)
        if spent >= earned:
            continue
        for stored in sample_episodes(run.folder, step, _EPISODES_A_STEP, part):
            episode = _excerpt(run, part, step, stored)
            cost = max(size_of(episode), room // _EPISODES)
            if spent + cost <= room:
                shown.append(episode)
            spent += cost  # perhaps more than is earned, which the next steps repay
            if spent >= earned:
                break
    shown.sort(key=lambda episode: (episode["step"], episode["slot"], episode["member"]))
    return {"shown": shown, "steps": len(steps)}


def _excerpt(run: Run, part: str, step: int, stored: Record) -> Record:
    try:
        return {"step": step, **excerpt_of(stored, run.settings)}
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(
            f"{episodes_path(run.folder, step, part)}: a line is not an episode as erl writes them ({error!r}). "
            "Mend or delete the file."
        ) from error
