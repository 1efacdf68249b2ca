"""The agent that drives an `erl.Env`: the model writes, and the environment or its tools answer."""

from __future__ import annotations

from dataclasses import dataclass, replace

from erl.agents.agent import Actor, CallLog, Key, Lesson, Replay, bounded
from erl.chat.chat import Chat, TooLong
from erl.envs.runtime.checks import CheckedStart, EnvFault
from erl.envs.runtime.pool import EnvHandle, EnvPool
from erl.envs.runtime.turns import Answer, opening
from erl.types import Attempt, End, Ids, Reply, Task


@dataclass(frozen=True)
class EnvAgent:
    pool: EnvPool

    async def attempt(self, actor: Actor, task: Task, key: Key, lesson: Lesson | None = None) -> Attempt:
        try:
            if lesson is not None and lesson.replay is not None:
                async with self.pool.open(task) as env:
                    resumed = await _resume(actor, env, key, lesson.replay, lesson.text)
                if resumed is not None:
                    return resumed
            async with self.pool.open(task) as env:
                return await _play(actor, env, key, lesson)
        except EnvFault as fault:
            return Attempt.fault(str(fault))


async def _play(actor: Actor, env: EnvHandle, key: Key, lesson: Lesson | None) -> Attempt:
    start = await env.reset()
    system = start.system if lesson is None else lesson.added_to(start.system)
    prompt_ids = _first_prompt(actor, system, start)
    if prompt_ids is None:
        return _never_begun(actor, system, start)
    lessonless_ids = prompt_ids if lesson is None else _rendered(actor.chat, start.system, start)
    return await _sample(actor, env, key, system, prompt_ids, lessonless_ids)


async def _resume(actor: Actor, env: EnvHandle, key: Key, replay: Replay, text: str) -> Attempt | None:
    """None if the environment answers otherwise than it did, or the lesson does not fit after the replayed turns."""
    start = await env.reset()
    lessonless_ids = _first_prompt(actor, start.system, start)
    if lessonless_ids is None or start.observation != replay.observation:
        return None
    for call in replay.calls:
        answer = await env.answer(call.reply)
        if env.outcome.end or (answer.observation, answer.reward) != (call.observation, call.reward):
            return None
        replied_ids = lessonless_ids + call.completion.ids
        room = actor.context - len(replied_ids)
        answer_ids = _answer_ids(actor, call.completion.ids, call.reply, answer, start, room)
        if answer_ids is None:
            return None
        lessonless_ids = replied_ids + answer_ids
    if text:  # inside the last answer, since some templates allow no user's turn after a tool's
        answer = replace(answer, texts=(*answer.texts[:-1], replay.placement(answer.texts[-1], text)))
        answer_ids = _answer_ids(actor, call.completion.ids, call.reply, answer, start, room)
    if answer_ids is None:
        return None
    attempt = await _sample(actor, env, key, start.system, replied_ids + answer_ids, lessonless_ids)
    return replace(attempt, replayed=replay.calls, resumed_with=answer.observation)


async def _sample(actor: Actor, env: EnvHandle, key: Key, system: str, prompt_ids: Ids, lessonless_ids: Ids) -> Attempt:
    """Play on from `prompt_ids` until the attempt ends. `system` is the one that the model sees."""
    outcome = env.outcome
    start = outcome.start
    calls = CallLog()
    end = None
    while end is None:
        completion = await actor.complete(prompt_ids, (*key, len(calls)))
        reply = actor.chat.read(prompt_ids, completion, start.tools)
        index = calls.add(prompt_ids, completion, reply, lessonless_ids)
        answer = await env.answer(reply)
        reward = answer.reward
        end = outcome.end
        if end is None:
            room = actor.context - len(prompt_ids) - len(completion.ids)
            answer_ids = _answer_ids(actor, completion.ids, reply, answer, start, room)
            if answer_ids is None:
                end = End.CONTEXT
                reward += await env.on_full_context()
            else:
                prompt_ids += completion.ids + answer_ids
                lessonless_ids += completion.ids + answer_ids
        observation = answer.observation if end is None else bounded(actor, answer.observation)
        calls.answer(index, observation, reward)
    return replace(outcome.attempt(system, calls.calls, end), feedback=bounded(actor, outcome.feedback))


def _first_prompt(actor: Actor, system: str, start: CheckedStart) -> Ids | None:
    """None if it leaves no room for a reply."""
    try:
        ids = _rendered(actor.chat, system, start, actor.context)
    except TooLong:
        return None
    return ids if len(ids) < actor.context else None


def _rendered(chat: Chat, system: str, start: CheckedStart, limit: int | None = None) -> Ids:
    if not start.messages and not start.tools:
        return chat.prompt(system, start.observation, limit)  # which is cached
    return chat.render(opening(system, start.messages, start.observation), start.tools, limit)


def _answer_ids(
    actor: Actor, reply_ids: Ids, reply: Reply, answer: Answer, start: CheckedStart, room: int
) -> Ids | None:
    """The ids between a reply and the next. None if they fill `room`."""
    try:
        if start.tools:
            ids = actor.chat.continuation(reply_ids, reply, answer.messages(reply), start.tools, room)
        else:
            ids = actor.chat.bridge(reply_ids, answer.observation, actor.context)  # cached, so not by the room
    except TooLong:
        return None
    return ids if len(ids) < room else None


def _never_begun(actor: Actor, system: str, start: CheckedStart) -> Attempt:
    """The earlier turns are not kept, as there may be any number of them."""
    observation = bounded(actor, start.observation)
    return Attempt(bounded(actor, system), observation, (), End.CONTEXT, success=False, feedback="", gold=start.gold)
