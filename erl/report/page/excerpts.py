"""A stored episode, cut down to what the page shows of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from erl.report.page.embedding import NAME_CHARACTERS, TEXT_CHARACTERS, text_of
from erl.runs.episodes import Stored, answer_of, lesson_of, message_text, rounds_of, tool_call_text
from erl.runs.history import Record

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


def excerpt_of(episode: Stored, settings: Mapping[str, Any]) -> Record:
    rounds = rounds_of(episode)
    attempts = [episode["first"], *(round_["second"] for round_ in rounds if round_.get("second"))]
    fixed = bool(settings.get("rollout.ignore_eos"))
    rules = _Rules(
        characters=min(TEXT_CHARACTERS, _EPISODE_CHARACTERS // max(sum(map(_count_texts, attempts)), 1)),
        fixed_replies=fixed or settings.get("rollout.max_turn_tokens") == 1,
        fixed_reflections=fixed,
    )
    return {
        **{key: text_of(episode.get(key), NAME_CHARACTERS) for key in ("task", "source", "kind")},
        "slot": int(episode.get("slot", 0)),
        "member": int(episode.get("member", 0)),
        "first": _attempt(episode["first"], rules),
        "rounds": [_round(round_, rules) for round_ in rounds],
        **({"teacher": text_of(episode["teacher"]["note"])} if episode.get("teacher") else {}),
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
        "lesson": None if lesson is None else text_of(lesson),
        "reflection": reflection and _reflection(reflection, rules),
        "retry": retry and _attempt(retry, rules),
        "distilled": bool(round_.get("distilled")),
        "recalled": bool(round_.get("recalled")),
    }


def _attempt(attempt: Stored, rules: _Rules) -> Record:
    history = attempt.get("history", [])
    metrics = islice(attempt.get("metrics", {}).items(), _METRICS)
    return {
        **{key: text_of(attempt.get(key)) for key in ("system", "observation", "feedback", "end")},
        **_credit(attempt),
        "reward": _figure(attempt["reward"]),
        "success": bool(attempt["success"]),
        "metrics": [[text_of(name, NAME_CHARACTERS), _figure(value)] for name, value in metrics],
        "messages": len(history),
        "history": [_message(message, rules) for message in history[-_MESSAGES:]],
        "turns": [_turn(number, turn, rules) for number, turn in _kept_turns(attempt["turns"])],
    }


def _message(message: Stored, rules: _Rules) -> Record:
    return {"role": text_of(message["role"], NAME_CHARACTERS), "text": text_of(message_text(message), rules.characters)}


def _turn(number: int, turn: Stored, rules: _Rules) -> Record:
    answer = {"observation": text_of(turn["observation"], rules.characters), "reward": _figure(turn["reward"])}
    place = {"number": number, "row": int(turn.get("row", 0))}
    if turn.get("replayed"):
        place["replayed"] = True
    return place | _reply(turn, rules.characters, rules.fixed_replies) | answer


def _reflection(reflection: Stored, rules: _Rules) -> Record:
    verdicts = {"malformed": reflection["lesson"] is None, "leaked": bool(reflection.get("leaked"))}
    return _reply(reflection, TEXT_CHARACTERS, rules.fixed_reflections) | _credit(reflection) | verdicts


def _reply(reply: Stored, characters: int, fixed_length: bool) -> Record:
    tokens = int(reply.get("served_tokens", len(reply["token_ids"])))
    record: Record = {"text": text_of(answer_of(reply), characters), "tokens": tokens}
    if reply.get("reasoning"):
        record["reasoning"] = text_of(reply["reasoning"], characters)
    if reply.get("tool_calls"):
        record["calls"] = text_of("\n".join(map(tool_call_text, reply["tool_calls"])), characters)
    if reply["stop"] == "length" and not fixed_length:
        record["cut"] = "thought" if reply.get("cut") == "thought" else "text"
    return record


def _credit(part: Stored) -> Record:
    return {"trained": bool(part.get("trained")), "advantage": _figure(part.get("advantage"))}


def _figure(value: float | None) -> str | None:
    """As text, which can also say nan."""
    return None if value is None else f"{value + 0.0:.3g}"
