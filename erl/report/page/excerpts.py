"""As much of a run's episodes and lessons as fits in the page, each cut down to what is shown of it."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from erl.errors import InputError
from erl.report.analysis.runs import Run
from erl.report.analysis.wording import shortened
from erl.report.page.curves import evenly
from erl.runs.checkpoints import Checkpoints, Damaged, read_memory_state
from erl.runs.episodes import Stored, answer_of, lesson_of, message_text, rounds_of, tool_call_text
from erl.runs.history import EPISODES, Record, episode_steps, episodes_path, read_memory, sample_episodes
from erl.system.text import printable

_EPISODES_A_STEP = 16
_EPISODES = 3_000  # in all, however small they are
_EARLY_STEPS = 5  # these earn about equal shares; later ones earn in inverse proportion to their number
_HORIZON = 50_000  # steps, by which all the room is used
_LESSONS = 1_000

_TEXT_CHARACTERS = 6_000
_NAME_CHARACTERS = 200
_EPISODE_CHARACTERS = 60_000  # for all of its turns and earlier messages
_TURNS = 60
_MESSAGES = 20
_METRICS = 20


@dataclass(frozen=True)
class _Rules:
    characters: int  # for each text of a turn
    # Where lengths are fixed, reaching the limit is no cut.
    fixed_replies: bool
    fixed_reflections: bool


def episodes_of(run: Run, room: int) -> Record:
    """A sample of training's episodes, within `room` bytes, and how many steps have any.

    Each stored step earns a share of the room that depends only on how many steps came before it. So a page of the
    same run, written later, holds every episode that an earlier one held, and a link to one of them stays good.
    """
    steps = episode_steps(run.folder)
    shown: list[Record] = []
    spent = 0
    for count, step in enumerate(steps, 1):
        earned = room * min(math.log1p(count / _EARLY_STEPS) / math.log1p(_HORIZON / _EARLY_STEPS), 1)
        if spent >= earned:
            continue
        for stored in sample_episodes(run.folder, step, _EPISODES_A_STEP):
            episode = excerpt_at(run, EPISODES, step, stored)
            cost = cost_of(episode, room)
            if spent + cost <= room:
                shown.append(episode)
            spent += cost  # perhaps more than is earned, which the next steps repay
            if spent >= earned:
                break
    return {"shown": in_order(shown), "steps": len(steps)}


def excerpt_at(run: Run, part: str, step: int, stored: Stored) -> Record:
    with reading_episodes(run, part, step):
        return {"step": step, **excerpt_of(stored, run.settings)}


@contextlib.contextmanager
def reading_episodes(run: Run, part: str, step: int) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(
            f"{episodes_path(run.folder, step, part)}: a line is not an episode as erl writes them ({error!r}). "
            "Mend or delete the file."
        ) from error


def cost_of(episode: Record, room: int) -> int:
    """Its share of `room`: its bytes, or more for a small one, so that their number is bounded too."""
    return max(_size_of(episode), room // _EPISODES)


def in_order(episodes: Iterable[Record]) -> list[Record]:
    return sorted(episodes, key=lambda episode: (episode["step"], episode["slot"], episode["member"]))


def first_that_fit(records: Iterable[Record], room: int) -> list[Record]:
    fitting = []
    for record in records:
        room -= _size_of(record)
        if room < 0:
            break
        fitting.append(record)
    return fitting


def memory_of(run: Run, room: int) -> Record:
    """Within `room` bytes: the bank as it was last saved, or else evenly spaced lessons that entered the memory."""
    admitted = read_memory(run.folder)
    # Only in the paper's memory does a lesson replace the one before it, so that the two are worth comparing.
    facts = {"admitted": len(admitted), "replaces": run.settings.get("algorithm.memory") is True}
    if run.settings.get("algorithm.memory") == "bank" and (bank := _bank(run, admitted, room)):
        return facts | bank
    count = _LESSONS
    while True:
        shown = [_lesson(admitted[index]) for index in evenly(len(admitted), count)]
        if not shown or _size_of(shown) <= room:
            return facts | {"shown": shown}
        count = len(shown) // 2


def _bank(run: Run, admitted: Sequence[Record], room: int) -> Record | None:
    """What has gained most comes last, where a list of admitted lessons has its newest."""
    for step, folder in reversed(Checkpoints(run.folder).folders().items()):
        try:
            state = read_memory_state(folder)
        except Damaged:  # or the run has just removed it
            continue
        if not (state and state.get("lessons")):
            return None
        since = {(each.get("source"), each.get("lesson")): each["step"] for each in admitted if each["step"] <= step}
        ranked = sorted(state["lessons"], key=lambda entry: (-entry["gain"], -entry["uses"]))
        shown = first_that_fit(
            (_banked(entry, since.get((entry["source"], entry["lesson"]))) for entry in ranked), room
        )
        return {"shown": shown[::-1], "bank": {"step": step, "lessons": len(ranked)}}
    return None


def _banked(entry: Record, since: int | None) -> Record:
    gain = _figure(entry["gain"] / entry["uses"]) if entry["uses"] else None
    return _lesson(entry | {"step": since}) | {"uses": entry["uses"], "gain": gain}


def _lesson(record: Record) -> Record:
    source = _text(record.get("source"), _NAME_CHARACTERS)
    return {"step": record["step"], "source": source, "lesson": _text(record.get("lesson"))}


def names_of(episode: Stored) -> Record:
    """A task is followed by its id, which is therefore kept whole."""
    names = {key: _text(episode.get(key), _NAME_CHARACTERS) for key in ("source", "kind")}
    return {"task": printable(str(episode.get("task", "")))} | names


def excerpt_of(episode: Stored, settings: Mapping[str, Any]) -> Record:
    rounds = rounds_of(episode)
    attempts = [episode["first"], *(round_["second"] for round_ in rounds if round_.get("second"))]
    fixed = bool(settings.get("rollout.ignore_eos"))
    rules = _Rules(
        characters=min(_TEXT_CHARACTERS, _EPISODE_CHARACTERS // max(sum(map(_count_texts, attempts)), 1)),
        fixed_replies=fixed or settings.get("rollout.max_turn_tokens") == 1,
        fixed_reflections=fixed,
    )
    return {
        **names_of(episode),
        "slot": int(episode.get("slot", 0)),
        "member": int(episode.get("member", 0)),
        "first": _attempt(episode["first"], rules),
        "rounds": [_round(round_, rules) for round_ in rounds],
        **({"teacher": _text(episode["teacher"]["note"])} if episode.get("teacher") else {}),
    }


def _count_texts(attempt: Stored) -> int:
    turns = [turn for _, turn in _kept_turns(attempt["turns"])]
    texts = [key for turn in turns for key in ("reasoning", "text", "tool_calls", "observation") if turn.get(key)]
    return len(texts) + min(len(attempt.get("history", ())), _MESSAGES)


def _kept_turns(turns: Sequence[Stored]) -> list[tuple[int, Stored]]:
    """From both ends, each with its number."""
    numbered = list(enumerate(turns, 1))
    if len(numbered) > _TURNS:
        del numbered[_TURNS // 2 : -_TURNS // 2]
    return numbered


def _round(round_: Stored, rules: _Rules) -> Record:
    lesson = lesson_of(round_)
    reflection = round_.get("reflection")
    retry = round_.get("second")
    return {
        "lesson": None if lesson is None else _text(lesson),
        "reflection": reflection and _reflection(reflection, rules),
        "retry": retry and _attempt(retry, rules),
        "distilled": bool(round_.get("distilled")),
        "recalled": bool(round_.get("recalled")),
    }


def _attempt(attempt: Stored, rules: _Rules) -> Record:
    history = attempt.get("history", [])
    metrics = islice(attempt.get("metrics", {}).items(), _METRICS)
    return {
        **{key: _text(attempt.get(key)) for key in ("system", "observation", "feedback", "end")},
        **_credit(attempt),
        "reward": _figure(attempt["reward"]),
        "success": bool(attempt["success"]),
        **{key: True for key in ("logged", "unchecked") if attempt.get(key)},
        "metrics": [[_text(name, _NAME_CHARACTERS), _figure(value)] for name, value in metrics],
        "messages": len(history),
        "history": [_message(message, rules) for message in history[-_MESSAGES:]],
        "turns": [_turn(number, turn, rules) for number, turn in _kept_turns(attempt["turns"])],
    }


def _message(message: Stored, rules: _Rules) -> Record:
    return {"role": _text(message["role"], _NAME_CHARACTERS), "text": _text(message_text(message), rules.characters)}


def _turn(number: int, turn: Stored, rules: _Rules) -> Record:
    answer = {"observation": _text(turn["observation"], rules.characters), "reward": _figure(turn["reward"])}
    place = {"number": number, "row": int(turn.get("row", 0))}
    if turn.get("replayed"):
        place["replayed"] = True
    return place | _reply(turn, rules.characters, rules.fixed_replies) | answer


def _reflection(reflection: Stored, rules: _Rules) -> Record:
    verdicts = {"malformed": reflection["lesson"] is None, "leaked": bool(reflection.get("leaked"))}
    return _reply(reflection, _TEXT_CHARACTERS, rules.fixed_reflections) | _credit(reflection) | verdicts


def _reply(reply: Stored, characters: int, fixed_length: bool) -> Record:
    tokens = int(reply.get("served_tokens", len(reply["token_ids"])))
    record: Record = {"text": _text(answer_of(reply), characters), "tokens": tokens}
    if reply.get("reasoning"):
        record["reasoning"] = _text(reply["reasoning"], characters)
    if reply.get("tool_calls"):
        record["calls"] = _text("\n".join(map(tool_call_text, reply["tool_calls"])), characters)
    if reply["stop"] == "length" and not fixed_length:
        record["cut"] = "thought" if reply.get("cut") == "thought" else "text"
    return record


def _credit(part: Stored) -> Record:
    return {"trained": bool(part.get("trained")), "advantage": _figure(part.get("advantage"))}


def _figure(value: float | None) -> str | None:
    """As text, which can also say nan."""
    return None if value is None else f"{value + 0.0:.3g}"


def embedded(value: Any) -> str:
    """JSON that cannot end the script element that holds it."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")


def _size_of(value: Any) -> int:
    """In bytes, once embedded."""
    return len(embedded(value).encode())


def _text(value: Any, limit: int = _TEXT_CHARACTERS) -> str:
    return printable(shortened("" if value is None else str(value), limit))
