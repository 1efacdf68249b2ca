"""The agent for each of a run's environments."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from erl.agents.actor import Actor, Key
from erl.agents.agent import Agent, Lesson
from erl.agents.env_agent import EnvAgent
from erl.envs.programs.suite import AgentSuite
from erl.envs.runtime.pool import EnvPool
from erl.envs.suite import Suite
from erl.types import Attempt, Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Agents:
    """An agent that hands every task to the agent of its source."""

    by_source: Mapping[str, Agent]
    _crashes: set[tuple[str, str]] = field(default_factory=set)  # each source's kinds so far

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
        crash = attempt.crash
        if crash is not None and (task.source, crash.kind) not in self._crashes:
            self._crashes.add((task.source, crash.kind))
            log.warning(f"Your code crashed after a reply, which is put down to the model: {crash.reason}")
        return attempt


def _agent_for(suite: Suite[Any], pool: EnvPool) -> Agent:
    if not isinstance(suite, AgentSuite):
        return EnvAgent(pool)
    from erl.agents.endpoint.agent import EndpointAgent  # the HTTP server is slow to import

    return EndpointAgent(suite, pool.serial)
