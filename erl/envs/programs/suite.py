"""A user's own agent, which calls the policy over HTTP, with the rows of their task files."""

from __future__ import annotations

import contextlib
from concurrent.futures import Future
from dataclasses import dataclass

from erl.config.fields import setting
from erl.envs.adapters.row_suite import RowSuite
from erl.envs.programs.command import AgentCommand
from erl.envs.programs.function import AgentFunction
from erl.envs.programs.program import Llm, bypass_proxies, turn_off_tracing
from erl.envs.protocol import Env, Step
from erl.errors import InputError
from erl.types import Crash, Task

_DEFAULT_PROCESSES = 64  # they mostly wait for the sampler, so it is memory that bounds them and not the cores


@dataclass(frozen=True)
class AgentOptions:
    function: str | None = setting(None, "Your agent as `file.py:name` or `module:name`: a function of (task, llm).")
    command: tuple[str, ...] = setting((), "Or your agent as a command, in a list of words.")


class AgentSuite(RowSuite[AgentOptions]):
    """It has no `Env`: its attempts are played by the endpoint."""

    options_type = AgentOptions

    def read_options(self) -> AgentOptions:
        options: AgentOptions = super().read_options()
        if bool(options.function) == bool(options.command):
            raise InputError(f"Set one of {self.key}.options.function and {self.key}.options.command.")
        if self.source.run_in == "inline":
            raise InputError(f"{self.key}.run_in: an agent waits for the sampler, so it needs a thread or a process.")
        if options.command or self.source.run_in == "process":
            self.max_at_once = self.source.workers or _DEFAULT_PROCESSES
        bypass_proxies()  # before the function's module is imported, since that may make a client
        turn_off_tracing()
        self._program: AgentFunction | AgentCommand
        if options.function:
            self._program = AgentFunction(options.function, self.key)
        else:
            self._program = AgentCommand(options.command, f"{self.key}.options.command")
        self._program.check()
        return options

    def make(self) -> Env:
        raise InputError(
            f"{self.key}.name: an agent runs its own loop, so it has no turns to play by hand and no expert. "
            "Try it with erl-eval, and give SFT its chats in sft.data."
        )

    def running(self, task: Task, llm: Llm) -> contextlib.AbstractContextManager[Future[Step | Crash]]:
        """Start the agent. Its outcome may raise EnvFault, InputError or RunError. Leaving this stops it."""
        if isinstance(self._program, AgentFunction) and self.source.run_in != "process":
            return self._program.on_thread(task.data, llm)
        return self._program.in_process(task.data, llm)

    def gold(self, task: Task) -> tuple[str, ...]:
        """The row's `answer`, for the leak guard."""
        answer = task.data.get("answer")
        answers = answer if isinstance(answer, list) else [answer]
        return tuple(str(each) for each in answers if each is not None)
