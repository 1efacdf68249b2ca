"""Plays an environment's own expert."""

from __future__ import annotations

from dataclasses import dataclass

from erl.envs.runtime.checks import CheckedStart
from erl.envs.runtime.pool import EnvPool
from erl.envs.runtime.turns import Answer, Outcome
from erl.types import Reply, Task


@dataclass(frozen=True)
class ExpertAttempt:
    start: CheckedStart
    turns: tuple[tuple[Reply, Answer], ...]
    success: bool


async def play_expert(pool: EnvPool, task: Task) -> ExpertAttempt | None:
    """None if the expert knows no replies for this task. Raises EnvFault."""
    max_turns = pool.suites[task.source].source.max_turns
    turns = []
    async with pool.open(task) as env:
        start = await env.reset()
        outcome = Outcome(start)
        plan = await env.expert()
        if not plan:
            return None
        for planned in plan[:max_turns]:
            reply = Reply(planned) if isinstance(planned, str) else Reply("", tool_calls=(planned,))
            answer = await env.answer(reply)
            outcome.add(answer)
            turns.append((reply, answer))
            if answer.done:
                break
    return ExpertAttempt(start, tuple(turns), outcome.success)
