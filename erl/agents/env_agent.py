"""The agent that drives an `erl.Env`: the model writes, and the environment or its tools answer."""

from __future__ import annotations

from dataclasses import dataclass, replace

from erl.agents.agent import Actor, CallLog, Key, Lesson, NextTurn, Replay, bounded
from erl.chat.chat import Chat, Sampled, TooLong
from erl.chat.messages import reply_message
from erl.envs.runtime.checks import CheckedStart, EnvFault
from erl.envs.runtime.pool import EnvHandle, EnvPool
from erl.envs.runtime.turns import Answer, opening
from erl.errors import InputError
from erl.system.schemas import BadSchema
from erl.types import Attempt, Constraint, End, Ids, Message, Reply, Task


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


@dataclass(frozen=True)
class _Prompt:
    messages: tuple[Message, ...]
    ids: Ids


async def _play(actor: Actor, env: EnvHandle, key: Key, lesson: Lesson | None) -> Attempt:
    start = await env.reset()
    if lesson is not None and lesson.next_turn is not None:
        following = _after_failure(actor, lesson.next_turn, start)
        if following is not None:
            lessonless = _opened(actor.chat, start.system, start)
            return await _sample(actor, env, key, lesson.next_turn.failed.system, following, lessonless)
    system = start.system if lesson is None else lesson.added_to(start.system)
    prompt = _first_prompt(actor, system, start)
    if prompt is None:
        return _never_begun(actor, system, start)
    lessonless = prompt if lesson is None else _opened(actor.chat, start.system, start)
    return await _sample(actor, env, key, system, prompt, lessonless)


async def _resume(actor: Actor, env: EnvHandle, key: Key, replay: Replay, text: str) -> Attempt | None:
    """None if the environment answers otherwise than it did, or the lesson does not fit after the replayed turns."""
    start = await env.reset()
    lessonless = _first_prompt(actor, start.system, start)
    if lessonless is None or start.observation != replay.observation:
        return None
    for call in replay.calls:
        answer = await env.answer(call.reply)
        if env.outcome.end or (answer.observation, answer.reward) != (call.observation, call.reward):
            return None
        before = lessonless
        lessonless = _next_prompt(actor, before, call.completion.ids, call.reply, answer, start)
        if lessonless is None:
            return None
    prompt: _Prompt | None = lessonless
    if text:  # inside the last answer, since some templates allow no user's turn after a tool's
        answer = replace(answer, texts=(*answer.texts[:-1], replay.placement(answer.texts[-1], text)))
        prompt = _next_prompt(actor, before, call.completion.ids, call.reply, answer, start)
    if prompt is None:
        return None
    attempt = await _sample(actor, env, key, start.system, prompt, lessonless)
    return replace(attempt, replayed=replay.calls, resumed_with=answer.observation)


async def _sample(actor: Actor, env: EnvHandle, key: Key, system: str, prompt: _Prompt, lessonless: _Prompt) -> Attempt:
    """Play on from `prompt` until the attempt ends. `system` is the one that the model sees."""
    outcome = env.outcome
    start = outcome.start
    calls = CallLog()
    end = None
    while end is None:
        completion = await actor.complete(prompt.ids, (*key, len(calls)), _constraint(actor.chat, prompt.ids, start))
        reply = actor.chat.read(prompt.ids, completion, start.tools)
        index = calls.add(prompt.ids, completion, reply, lessonless.ids, messages=prompt.messages, tools=start.tools)
        answer = await env.answer(reply, completion.ids)
        reward = answer.reward
        end = outcome.end
        if end is None:
            following = _next_prompt(actor, prompt, completion.ids, reply, answer, start)
            if following is None:
                end = End.CONTEXT
                reward += await env.on_full_context()
            elif lessonless is prompt:
                prompt = lessonless = following
            else:
                prompt = following
                lessonless = _grown(actor.chat, lessonless, completion.ids, reply, answer, start)
        observation = answer.observation if end is None else bounded(actor, answer.observation)
        calls.answer(index, observation, reward)
    return replace(outcome.attempt(system, calls.calls, end), feedback=bounded(actor, outcome.feedback))


def _constraint(chat: Chat, prompt_ids: Ids, start: CheckedStart) -> Constraint | None:
    try:
        return chat.constraint(prompt_ids, start.schema, start.tools)
    except BadSchema as error:
        raise InputError(f"The schema of an erl.Start, or of one of its tools, cannot be enforced: {error}.") from None


def _first_prompt(actor: Actor, system: str, start: CheckedStart) -> _Prompt | None:
    """None if it leaves no room for a reply."""
    try:
        prompt = _opened(actor.chat, system, start, actor.context)
    except TooLong:
        return None
    return prompt if len(prompt.ids) < actor.context else None


def _after_failure(actor: Actor, turn: NextTurn, start: CheckedStart) -> _Prompt | None:
    """None if the environment begins otherwise than it did, or a retry as long as the failure would not fit."""
    failed = turn.failed
    if start.observation != failed.observation:
        return None
    last = failed.calls[-1]
    row = [call for call in failed.calls if call.row == last.row]
    earlier_ids = tuple(token for call in row[:-1] for token in (*call.added_ids, *call.completion.ids))
    before = _Prompt(last.messages, earlier_ids + last.added_ids)
    prompt = _next_prompt(actor, before, last.completion.ids, last.reply, Answer((turn.message,), ()), start)
    length = failed.sampled_tokens + sum(len(call.added_ids) for call in row[1:])
    return prompt if prompt is not None and len(prompt.ids) + length <= actor.context else None


def _next_prompt(
    actor: Actor, prompt: _Prompt, reply_ids: Ids, reply: Reply, answer: Answer, start: CheckedStart
) -> _Prompt | None:
    """None if it leaves no room for a reply."""
    try:
        grown = _grown(actor.chat, prompt, reply_ids, reply, answer, start, actor.context)
    except TooLong:
        return None
    return grown if len(grown.ids) < actor.context else None


def _opened(chat: Chat, system: str, start: CheckedStart, limit: int | None = None) -> _Prompt:
    messages = tuple(opening(system, start.messages, start.observation))
    if not start.messages and not start.tools:
        return _Prompt(messages, chat.prompt(system, start.observation, limit))  # which is cached
    return _Prompt(messages, chat.render(messages, start.tools, limit))


def _grown(
    chat: Chat,
    prompt: _Prompt,
    reply_ids: Ids,
    reply: Reply,
    answer: Answer,
    start: CheckedStart,
    limit: int | None = None,
) -> _Prompt:
    """The prompt that follows a reply and its answer."""
    answers = answer.messages(reply)
    messages = (*prompt.messages, reply_message(reply), *answers)
    rewritten = chat.rewritten(Sampled(prompt.messages, reply_ids, reply), messages, start.tools, limit)
    if rewritten is not None:
        return _Prompt(messages, rewritten)
    if start.tools:
        added_ids = chat.continuation(reply_ids, reply, answers, start.tools, limit)
    else:
        added_ids = chat.bridge(reply_ids, answer.observation, limit)  # which is cached
    return _Prompt(messages, prompt.ids + reply_ids + added_ids)


def _never_begun(actor: Actor, system: str, start: CheckedStart) -> Attempt:
    """The earlier turns are not kept, as there may be any number of them."""
    observation = bounded(actor, start.observation)
    return Attempt(bounded(actor, system), observation, (), End.CONTEXT, success=False, feedback="", gold=start.gold)
