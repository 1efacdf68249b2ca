"""Chats to imitate, from a file or an environment's expert, and their ids."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from erl.envs.protocol import succeeded
from erl.errors import InputError
from erl.rollout.calls import CallLog
from erl.tasks.files import read_rows
from erl.types import Attempt, Completion, End, Reply, Stop, Task

if TYPE_CHECKING:
    from erl.envs.runtime.pool import EnvPool
    from erl.rollout.chat import Chat


@dataclass(frozen=True)
class Exchange:
    reply: str
    observation: str = ""
    trained: bool = True


@dataclass(frozen=True)
class Demonstration:
    system: str
    observation: str
    exchanges: tuple[Exchange, ...]


def encode(demonstration: Demonstration, chat: Chat, context: int) -> Attempt:
    """The attempt of a model that gave these replies. Its calls are the trained ones that fit the context."""
    prompt_ids = chat.prompt(demonstration.system, demonstration.observation)
    calls = CallLog()
    end = End.DONE
    for number, exchange in enumerate(demonstration.exchanges, 1):
        last = number == len(demonstration.exchanges)
        ids = chat.demonstrated(exchange.reply, last=last)
        if len(prompt_ids) + len(ids) > context:
            end = End.CONTEXT
            break
        if exchange.trained:
            index = calls.add(prompt_ids, Completion(ids, (), Stop.EOS, version=0), Reply(exchange.reply))
            calls.answer(index, exchange.observation)
        if not last:
            prompt_ids += ids + chat.bridge(ids, exchange.observation)
    return Attempt(demonstration.system, demonstration.observation, calls.calls, end, success=True, feedback="")


async def from_expert(pool: EnvPool, task: Task) -> Demonstration | None:
    """The expert's replies, played through the environment. None if there are none, or they do not win in time."""
    async with pool.open(task) as game:
        start = await game.reset()
        exchanges, reward = [], 0.0
        for reply in list(await game.expert() or ())[: pool.suites[task.source].source.max_turns]:
            step = await game.step(reply)
            exchanges.append(Exchange(reply, step.observation))
            reward += step.reward
            if step.done:
                break
    won = bool(exchanges) and succeeded(step, reward)
    return Demonstration(start.system, start.observation, tuple(exchanges)) if won else None


def read_chats(path: Path) -> list[Demonstration]:
    """Rows of `{"messages": [{"role": ..., "content": ...}, ...]}`. A reply with `"weight": 0` is not trained."""
    return [_parse_chat(row.values.get("messages"), row.where) for row in read_rows(path)]


def fingerprint(chats: Sequence[Demonstration]) -> str:
    """Stored with a run, so that it resumes only with the chats that it began with."""
    return hashlib.sha256(ascii(list(chats)).encode()).hexdigest()


def _parse_chat(messages: Any, where: str) -> Demonstration:
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise InputError(f"{where}: expected `messages`, a list of objects with `role` and `content`.")
    for number, message in enumerate(messages, 1):
        if not isinstance(message.get("content"), str):
            raise InputError(f"{where}: message {number} has no text in `content`.")
    system, *rest = messages if messages and messages[0].get("role") == "system" else [{"content": ""}, *messages]
    for index, message in enumerate(rest):
        expected = ("assistant",) if index % 2 else ("user", "tool")
        if message.get("role") not in expected:
            number = index + 1 + len(messages) - len(rest)
            raise InputError(f"{where}: message {number} has the role {message.get('role')!r}, not {expected[0]}.")
    contents = [message["content"] for message in rest] + [""]
    exchanges = tuple(
        Exchange(contents[index], contents[index + 1], rest[index].get("weight") != 0)
        for index in range(1, len(rest), 2)
    )
    if not any(exchange.trained for exchange in exchanges):
        raise InputError(f"{where}: the chat has no assistant message to train on.")
    return Demonstration(system["content"], contents[0], exchanges)
