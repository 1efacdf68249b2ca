"""Episodes as they are stored: writing them, and reading them whichever release wrote them.

docs/formats.md has the format.
"""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from erl import migrations
from erl.chat.messages import reply_message
from erl.envs.runtime.turns import opening
from erl.runs.history import Record
from erl.system.secrets import redacted
from erl.system.sequences import shared_start
from erl.types import Attempt, Call, Completion, Episode, Message, Reflection, Reply, Round, Sample, Task, ToolCall

Stored = Mapping[str, Any]

_TRAIN_FIRST_ATTEMPTS = ("on_policy", "teacher", "keep", "hindsight")  # the terms that do, beside `first`


def episode_records(episodes: Sequence[Episode], samples: Sequence[Sample], trained: Sequence[Sample]) -> list[Record]:
    """`samples` are all rows with their advantages; `trained` are those that entered the update."""
    credit = _Credit(samples, trained)
    records = [_episode(episode, index, credit) for index, episode in enumerate(episodes)]
    stored = redacted(records)
    _drop_telling_ids(records, stored)
    return stored


def evaluation_records(played: Sequence[tuple[Task, Sequence[Attempt]]]) -> list[Record]:
    """Each attempt at an evaluation task, as an episode of its own."""
    episodes = [
        Episode(task, slot, member, attempt)
        for slot, (task, attempts) in enumerate(played)
        for member, attempt in enumerate(attempts)
    ]
    records = episode_records(episodes, samples=[], trained=[])
    return [record | {"kind": episode.task.kind} for episode, record in zip(episodes, records, strict=True)]


def _drop_telling_ids(original: Any, stored: Any) -> None:
    """The ids of a reply that held a secret would spell it."""
    if original == stored or not isinstance(stored, dict | list):
        return
    if isinstance(stored, dict):
        if "token_ids" in stored and stored.get("text") != original.get("text"):
            stored["token_ids"] = ()
        original, stored = original.values(), stored.values()
    for before, after in zip(original, stored, strict=False):
        _drop_telling_ids(before, after)


def attempt_record(attempt: Attempt) -> Record:
    record: Record = {
        "system": attempt.system,
        "tools": list(attempt.calls[0].tools) if attempt.calls else [],
        "observation": attempt.observation,
        "turns": [_turn(call, index < len(attempt.replayed)) for index, call in enumerate(attempt.turns)],
        "reward": attempt.reward,
        "success": attempt.success,
        "end": attempt.end,
        "feedback": attempt.feedback,
    }
    record |= _if_any(history=attempt.history, metrics=dict(attempt.metrics))
    record |= _if_any(logged=attempt.logged, unchecked=attempt.unchecked)
    _add_prompts(record, attempt)
    return record


def _add_prompts(record: Record, attempt: Attempt) -> None:
    """Gives a turn its `prompt` and `tools`, where they do not follow from the rest of the record."""
    prompts: list[list[Message]] = []
    last_read_in: dict[tuple[str, str], int] = {}  # by a message's role and content: a turn
    for number, (turn, call) in enumerate(zip(record["turns"], attempt.turns, strict=True)):
        messages = [*(prompts[-1] if prompts else ()), *_usual_news(record, number)]
        if call.messages and not turn.get("replayed"):
            if list(call.messages) != messages:
                messages = list(call.messages)
                turn["prompt"] = list(_pieces(messages, prompts, last_read_in))
            if list(call.tools) != record["tools"]:
                turn["tools"] = list(call.tools)
        prompts.append(messages)
        last_read_in.update(dict.fromkeys(map(_gist, messages), number))


def _pieces(
    messages: list[Message], prompts: Sequence[list[Message]], last_read_in: Mapping[tuple[str, str], int]
) -> Iterator[Stored]:
    """The messages, with each run that an earlier turn read too as a reference to it."""
    place = 0
    while place < len(messages):
        message = messages[place]
        turn = last_read_in.get(_gist(message))
        earlier = [] if turn is None else prompts[turn]
        runs = [
            (shared_start(messages[place:], earlier[start:]), start)
            for start, other in enumerate(earlier)
            if other == message
        ]
        length, start = max(runs, default=(0, 0))
        yield {"turn": turn, "start": start, "end": start + length} if length else message
        place += length or 1


def _gist(message: Message) -> tuple[str, str]:
    return message["role"], message["content"]


class _Credit:
    """What became of each attempt and reflection, over all of its rows."""

    def __init__(self, samples: Sequence[Sample], trained: Sequence[Sample]) -> None:
        self._trained = {(sample.episode, sample.round, sample.term) for sample in trained}
        self._taught = {sample.episode for sample in trained if sample.term in _TRAIN_FIRST_ATTEMPTS}
        self._advantages = defaultdict(list)
        for sample in samples:
            if sample.advantages is not None and len(sample.advantages):
                self._advantages[sample.episode, sample.round, sample.term].append(sample.advantages)

    def taught(self, episode: int) -> bool:
        """Whether another term than `first` trained the first attempt's tokens."""
        return episode in self._taught

    def of(self, episode: int, round_: int, term: str) -> Record:
        rows = self._advantages.get((episode, round_, term))
        mean = float(np.concatenate(rows).mean()) if rows else math.nan
        return {"trained": (episode, round_, term) in self._trained, "advantage": mean if math.isfinite(mean) else None}


def _episode(episode: Episode, index: int, credit: _Credit) -> Record:
    """The first round's keys stand in the episode itself, as they have since the first release."""
    rounds = [_round(round_, index, number, credit) for number, round_ in enumerate(episode.rounds)]
    record: Record = {
        "task": episode.task.id,
        "source": episode.task.source,
        "slot": episode.slot,
        "member": episode.member,
        "first": attempt_record(episode.first) | credit.of(index, 0, "first"),
        "lesson": None,
        "reflection": None,
        "second": None,
        "distilled": False,
    }
    record["first"]["trained"] |= credit.taught(index)
    if rounds:
        record |= rounds[0]
    if credit.of(index, 0, "teacher")["trained"]:
        record["teacher"] = {"note": episode.hint.note if episode.hint else ""}
    return record | _if_any(later_rounds=rounds[1:])


def _round(round_: Round, episode: int, number: int, credit: _Credit) -> Record:
    record: Record = {"lesson": round_.lesson, "reflection": None, "second": None}
    if round_.reflection is not None:
        record["reflection"] = _reflection(round_.reflection) | credit.of(episode, number, "reflection")
    if round_.retry is not None:
        record["second"] = attempt_record(round_.retry) | credit.of(episode, number, "second")
    return (
        record
        | {"distilled": credit.of(episode, number, "distill")["trained"]}
        | _if_any(recalled=round_.recalled, mistake=round_.mistake, arm=round_.arm)
    )


def _reflection(reflection: Reflection) -> Record:
    record = _reply(reflection.reply, reflection.completion)
    if reflection.served_tokens is not None:
        record["served_tokens"] = reflection.served_tokens
    return record | {"lesson": reflection.lesson, "leaked": reflection.leaked}


def _turn(call: Call, replayed: bool) -> Record:
    answer = {"observation": call.observation, "reward": call.reward}
    return _reply(call.reply, call.completion) | answer | _if_any(row=call.row, replayed=replayed)


def _reply(reply: Reply, completion: Completion) -> Record:
    tool_calls = [{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls]
    record = {"text": reply.decoded or reply.text, "token_ids": completion.ids, "stop": completion.stop}
    if record["text"] != reply.text:
        record["answer"] = reply.text
    return record | _if_any(reasoning=reply.reasoning, tool_calls=tool_calls, cut=reply.cut)


def _if_any(**values: Any) -> Record:
    return {key: value for key, value in values.items() if value}


@dataclass(frozen=True)
class StoredCall:
    """One turn of a stored attempt, as a request and its response."""

    history: list[Message]  # later turns that go on from this one share it, so a long attempt is read in linear time
    length: int  # of this turn's part of it
    tools: tuple[dict[str, Any], ...]
    reply: Message
    is_whole: bool  # False where an earlier release did not store all that the model read

    @property
    def messages(self) -> tuple[Message, ...]:
        """With the lesson, in a retry."""
        return tuple(self.history[: self.length])


def calls_of(attempt: Stored) -> list[StoredCall]:
    """What the model read and wrote in each of the attempt's `turns`."""
    is_whole = not migrations.lacks_prompts(attempt)
    calls: list[StoredCall] = []
    for number, turn in enumerate(attempt["turns"]):
        all_before = [{"turn": number - 1, "start": 0, "end": calls[-1].length}] if calls else []
        pieces: list[Any] = turn["prompt"] if "prompt" in turn else [*all_before, *_usual_news(attempt, number)]
        history: list[Message] = []
        if calls and pieces[:1] == all_before:
            history = calls[-1].history
            pieces = pieces[1:]
        for piece in pieces:
            history += [piece] if "role" in piece else calls[piece["turn"]].history[piece["start"] : piece["end"]]
        tools = turn.get("tools", attempt.get("tools", ()))
        calls.append(StoredCall(history, len(history), tuple(tools), _reply_message(turn), is_whole))
    return calls


def _usual_news(attempt: Stored, number: int) -> list[Message]:
    """What a turn that stores no prompt adds to the one before: that turn's reply, and what came back."""
    if not number:
        return opening(attempt["system"], attempt.get("history", ()), attempt["observation"])
    turn = attempt["turns"][number - 1]
    answer = Message(role="user", content=turn["observation"])
    if turn.get("tool_calls"):
        answer = Message(role="tool", name=turn["tool_calls"][0]["name"], content=turn["observation"])
    return [_reply_message(turn), answer]


def _reply_message(turn: Stored) -> Message:
    calls = tuple(ToolCall(call["name"], call["arguments"]) for call in turn.get("tool_calls", ()))
    return reply_message(Reply(answer_of(turn), turn.get("reasoning", ""), calls))


def rounds_of(episode: Stored) -> list[Stored]:
    """Each lesson and retry, in order. The first round's keys stand in the episode itself."""
    rounds = [episode, *episode.get("later_rounds", ())]
    return [round_ for round_ in rounds if round_.get("reflection") or round_.get("second")]


def lesson_of(round_: Stored) -> str | None:
    """What the retry read."""
    return round_["lesson"] if "lesson" in round_ else migrations.lesson_if_unstored(round_)


def answer_of(reply: Stored) -> str:
    """What a turn or a reflection says outside its thought and its tool calls. `text` has those too."""
    return reply.get("answer", reply["text"])


def tool_call_text(call: Stored) -> str:
    """As `name(arguments)`, from a turn's call or from a chat message's."""
    call = call.get("function", call)
    arguments = call.get("arguments", "")
    if isinstance(arguments, Mapping):
        arguments = ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in arguments.items())
    return f"{call.get('name', '')}({arguments})"


def message_text(message: Stored) -> str:
    """One message of an attempt's `history`."""
    calls = map(tool_call_text, message.get("tool_calls") or ())
    return "\n".join(filter(None, [str(message.get("content") or ""), *calls]))
