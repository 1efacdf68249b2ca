"""The agent that drives an `erl.Env`: the model writes, the environment answers."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from erl.envs.protocol import Step, succeeded
from erl.envs.runtime.pool import EnvFault, EnvPool, Game
from erl.rollout.actor import Actor, Key
from erl.rollout.agent import Lesson
from erl.rollout.calls import CallLog
from erl.types import Attempt, End, Task

_LONGEST_TOKEN = 256  # characters; text beyond this many for each free token is not worth encoding


@dataclass(frozen=True)
class EnvAgent:
    pool: EnvPool

    def session(self) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()

    async def attempt(self, actor: Actor, task: Task, key: Key, lesson: Lesson | None = None) -> Attempt:
        max_turns = self.pool.suites[task.source].source.max_turns
        try:
            async with self.pool.open(task) as game:
                return await _play(actor, game, max_turns, key, lesson)
        except EnvFault as fault:
            return Attempt.fault(str(fault))


async def _play(actor: Actor, game: Game, max_turns: int, key: Key, lesson: Lesson | None) -> Attempt:
    start = await game.reset()
    system = start.system if lesson is None else lesson.added_to(start.system)
    prompt_ids = actor.chat.prompt(system, start.observation)
    lessonless_ids = actor.chat.prompt(start.system, start.observation)
    calls = CallLog()
    step = Step()
    end = End.CONTEXT
    while len(prompt_ids) < actor.context:
        completion = await actor.complete(prompt_ids, (*key, len(calls)))
        reply = actor.chat.read(prompt_ids, completion)
        index = calls.add(prompt_ids, completion, reply, lessonless_ids)
        step = await game.step(reply.text)
        calls.answer(index, step.observation, step.reward)
        if step.done or len(calls) == max_turns:
            end = End.DONE if step.done else End.TURNS
            break
        if len(step.observation) > (actor.context - len(prompt_ids)) * _LONGEST_TOKEN:
            break
        later_ids = completion.ids + actor.chat.bridge(completion.ids, step.observation)
        prompt_ids += later_ids
        lessonless_ids += later_ids
    success = succeeded(step, sum(call.reward for call in calls.calls))
    return Attempt(system, start.observation, calls.calls, end, success, step.feedback, start.gold)
