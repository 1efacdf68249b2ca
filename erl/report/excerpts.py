"""As much of a run's episodes and memory as fits in a given number of bytes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from erl.errors import InputError
from erl.report.curves import evenly
from erl.report.runs import Run
from erl.report.wording import shortened
from erl.runs.reading import Record, episode_steps, episodes_path, read_memory, sample_episodes
from erl.system.text import printable

_STEPS = 40
_EPISODES_A_STEP = 16
_BYTES_A_STEP = 50_000  # with less room than this for each, fewer steps are read
_EPISODE_CHARACTERS = 60_000
_TEXT_CHARACTERS = 6_000
_TURNS = 60
_LESSONS = 200


def embedded(value: Any) -> str:
    """JSON that cannot end the script element that holds it."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")


def episodes_of(run: Run, budget: int) -> Record:
    """A sample of the episodes of evenly spaced steps, and how many steps there are to draw from."""
    folder, steps = run.folder, episode_steps(run.folder)
    # Where replies have a fixed length, truncation is not measured, and reaching the limit is no cut.
    cuts = {kind for kind in ("replies", "reflections") if len(run.measured(f"truncated/{kind}")[0])}
    chosen = [steps[index] for index in evenly(len(steps), min(_STEPS, max(budget // _BYTES_A_STEP, 1)))]
    # Huge episodes may use up the room early, so take the latest step, then every eighth before it, and so on.
    chosen = [step for offset in (0, 4, 2, 6, 1, 5, 3, 7) for step in chosen[::-1][offset::8]]
    shown: list[Record] = []
    for done, step in enumerate(chosen):
        floor = budget - budget // (len(chosen) - done)  # what must be left for later steps
        try:
            for stored in sample_episodes(folder, step, _EPISODES_A_STEP):
                episode = _episode(stored, step, cuts)
                if (size := _size(episode)) > budget:
                    break
                shown.append(episode)
                budget -= size
                if budget - size < floor:
                    break
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"{episodes_path(folder, step)}: a line is not an episode as erl writes them ({error!r}). "
                "Mend or delete the file."
            ) from error
    shown.sort(key=lambda episode: (episode["step"], episode["slot"], episode["member"]))
    return {"shown": shown, "steps": len(steps)}


def memory_of(folder: Path, budget: int) -> Record:
    """Evenly spaced changes of memory, and how many there were."""
    changes = read_memory(folder)
    count = _LESSONS
    while True:
        shown = [
            {"step": change["step"], "source": _text(change.get("source"), 200), "lesson": _text(change.get("lesson"))}
            for change in (changes[index] for index in evenly(len(changes), count))
        ]
        if not shown or _size(shown) <= budget:
            return {"shown": shown, "changes": len(changes)}
        count = len(shown) // 2


def _episode(episode: Mapping[str, Any], step: int, cuts: set[str]) -> Record:
    first, reflection, second = episode["first"], episode.get("reflection"), episode.get("second")
    turns = sum(min(len(attempt["turns"]), _TURNS) for attempt in (first, second) if attempt)
    limit = min(_TEXT_CHARACTERS, _EPISODE_CHARACTERS // (2 * turns + 1))
    return {
        "step": step,
        "task": _text(episode["task"], 200),
        "source": _text(episode.get("source"), 200),
        "slot": int(episode.get("slot", 0)),
        "member": int(episode.get("member", 0)),
        "distilled": bool(episode.get("distilled")),
        "first": _attempt(first, limit, "replies" in cuts),
        "reflection": reflection and _reflection(reflection, "reflections" in cuts),
        "second": second and _attempt(second, limit, "replies" in cuts),
    }


def _attempt(attempt: Mapping[str, Any], limit: int, cuts: bool) -> Record:
    turns = list(enumerate(attempt["turns"], 1))
    if len(turns) > _TURNS:
        del turns[_TURNS // 2 : -_TURNS // 2]
    return {
        **{key: _text(attempt.get(key)) for key in ("system", "observation", "feedback", "end")},
        **_credit(attempt),
        "reward": _figure(attempt["reward"]),
        "success": bool(attempt["success"]),
        "turns": [
            {
                "number": number,
                **_reply(turn, limit, cuts),
                "observation": _text(turn["observation"], limit),
                "reward": _figure(turn["reward"]),
            }
            for number, turn in turns
        ],
    }


def _reflection(reflection: Mapping[str, Any], cuts: bool) -> Record:
    lesson = reflection["lesson"]
    return {
        **_reply(reflection, _TEXT_CHARACTERS, cuts),
        **_credit(reflection),
        "lesson": None if lesson is None else _text(lesson),
        "leaked": bool(reflection.get("leaked")),
    }


def _reply(reply: Mapping[str, Any], limit: int, cuts: bool) -> Record:
    cut = cuts and reply["stop"] == "length"
    return {"text": _text(reply["text"], limit), "tokens": len(reply["token_ids"]), "cut": cut}


def _credit(part: Mapping[str, Any]) -> Record:
    return {"trained": bool(part.get("trained")), "advantage": _figure(part.get("advantage"))}


def _figure(value: float | None) -> str | None:
    """As text, which can also say nan."""
    return None if value is None else f"{value + 0.0:.3g}"


def _text(value: Any, limit: int = _TEXT_CHARACTERS) -> str:
    return printable(shortened("" if value is None else str(value), limit))


def _size(value: Any) -> int:
    return len(embedded(value).encode())
