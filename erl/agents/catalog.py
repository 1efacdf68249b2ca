"""The agent for each of a run's environments."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from erl.agents.agent import Actor, Agent, Key, Lesson
from erl.agents.env_agent import EnvAgent
from erl.envs.programs.suite import AgentSuite
from erl.envs.runtime.pool import EnvPool
from erl.errors import warn_once
from erl.types import Attempt, Task


@dataclass(frozen=True)
class Agents:
    """An agent that hands every task to the agent of its source."""

    by_source: Mapping[str, Agent]

    async def attempt(self, actor: Actor, task: Task, key: Key, lesson: Lesson | None = None) -> Attempt:
        attempt = await self.by_source[task.source].attempt(actor, task, key, lesson)
        if (crash := attempt.crash) is not None:
            warn_once(
                f"Your code crashed after a reply, which is put down to the model: {crash.reason}",
                topic=("crash", task.source, crash.kind),
            )
        return attempt


@contextlib.contextmanager
def open_agents(pool: EnvPool, given: Mapping[str, Agent] | None = None) -> Iterator[Agents]:
    """`given` are the agents of sources that are no environments."""
    by_source: dict[str, Agent] = {**dict.fromkeys(pool.suites, EnvAgent(pool)), **(given or {})}
    with contextlib.ExitStack() as stack:
        for name, suite in pool.suites.items():
            if isinstance(suite, AgentSuite):
                from erl.agents.endpoint.agent import EndpointAgent  # the HTTP server is slow to import

                by_source[name] = stack.enter_context(contextlib.closing(EndpointAgent(suite, pool)))
        yield Agents(by_source)
