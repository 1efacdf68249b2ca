"""The agent for each of a run's environments."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any

from erl.agents.agent import Actor, Agent, Key, Lesson
from erl.agents.env_agent import EnvAgent
from erl.envs.programs.suite import AgentSuite
from erl.envs.runtime.pool import EnvPool
from erl.envs.suite import Suite
from erl.errors import warn_once
from erl.types import Attempt, Task


@dataclass(frozen=True)
class Agents:
    """An agent that hands every task to the agent of its source."""

    by_source: Mapping[str, Agent]

    @classmethod
    def of(cls, pool: EnvPool) -> Agents:
        return cls({name: _agent_for(suite, pool) for name, suite in pool.suites.items()})

    @contextlib.asynccontextmanager
    async def session(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            for agent in self.by_source.values():
                await stack.enter_async_context(agent.session())
            yield

    async def attempt(self, actor: Actor, task: Task, key: Key, lesson: Lesson | None = None) -> Attempt:
        attempt = await self.by_source[task.source].attempt(actor, task, key, lesson)
        if (crash := attempt.crash) is not None:
            warn_once(
                f"Your code crashed after a reply, which is put down to the model: {crash.reason}",
                topic=("crash", task.source, crash.kind),
            )
        return attempt


def _agent_for(suite: Suite[Any], pool: EnvPool) -> Agent:
    if not isinstance(suite, AgentSuite):
        return EnvAgent(pool)
    from erl.agents.endpoint.agent import EndpointAgent  # the HTTP server is slow to import

    return EndpointAgent(suite, pool)
