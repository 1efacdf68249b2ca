"""A user's own agent, which calls the policy over HTTP, with the rows of their task files."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass

from erl.config.fields import Code, setting
from erl.envs.programs.program import HOST, AgentCommand, AgentFunction, Llm
from erl.envs.protocol import Env, Step
from erl.envs.suite import RowSuite
from erl.errors import InputError
from erl.system.loops import CallThread
from erl.types import Crash, Task

_DEFAULT_PROCESSES = 64  # they mostly wait for the sampler, so it is memory that bounds them and not the cores
_END_SECONDS = 10.0

# Frameworks that send their makers a run's prompts or tasks, or call home from each process, unless told not to.
_NO_TRACING = {
    "OPENAI_AGENTS_DISABLE_TRACING": "true",  # the OpenAI Agents SDK, for Python and for JavaScript
    "ANONYMIZED_TELEMETRY": "false",  # browser-use
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",  # the table of prices, of LiteLLM and DSPy
}


@dataclass(frozen=True)
class AgentOptions:
    function: str | Code | None = setting(
        None, "Your agent as `file.py:name` or `module:name`: a function of (task, llm)."
    )
    command: tuple[str, ...] = setting((), "Or your agent as a command, in a list of words.")


class AgentSuite(RowSuite[AgentOptions]):
    """It has no `Env`: its attempts are played by the endpoint."""

    options_type = AgentOptions

    def check(self) -> None:
        options = self.options
        if bool(options.function) == bool(options.command):
            raise InputError(f"Set one of {self.key}.options.function and {self.key}.options.command.")
        if self.source.run_in == "inline":
            raise InputError(f"{self.key}.run_in: an agent waits for the sampler, so it needs a thread or a process.")
        if options.command or self.source.run_in == "process":
            self.max_at_once = self.source.workers or _DEFAULT_PROCESSES
        _bypass_proxies()  # before the function's module is imported, since that may make a client
        for name, value in _NO_TRACING.items():  # also for our children. A variable that the user has set stays.
            os.environ.setdefault(name, value)
        self._program: AgentFunction | AgentCommand
        if options.function:
            self._program = AgentFunction(options.function, self.key)
        else:
            self._program = AgentCommand(options.command, f"{self.key}.options.command")
        self._program.check()

    def make(self) -> Env:
        raise InputError(
            f"{self.key}.name: an agent runs its own loop, so it has no expert. Give SFT its chats in sft.data."
        )

    @contextlib.contextmanager
    def running(self, task: Task, llm: Llm) -> Iterator[Future[Step | Crash]]:
        """Start the agent. Its outcome may raise EnvFault, InputError or RunError. Leaving this stops it."""
        run = self._program.in_process
        if isinstance(self._program, AgentFunction) and self.source.run_in != "process":
            run = self._program.on_thread
        left: Future[None] = Future()
        thread = CallThread()
        outcome = thread.submit(run, task.data, llm, left)
        thread.finish()
        try:
            yield outcome
        finally:
            left.set_result(None)
            if run == self._program.in_process:  # which can be stopped
                wait([outcome], _END_SECONDS)

    def gold(self, task: Task) -> tuple[str, ...]:
        """The row's `answer`, for the leak guard."""
        answer = task.data.get("answer")
        answers = answer if isinstance(answer, list) else [answer]
        return tuple(str(each) for each in answers if each is not None)


def _bypass_proxies() -> None:
    """HTTP clients send even loopback requests to the proxy that the environment names, unless told not to."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if hosts != "*" and HOST not in hosts.split(","):
        hosts = f"{hosts},{HOST}".lstrip(",")
    os.environ.update(no_proxy=hosts, NO_PROXY=hosts)
