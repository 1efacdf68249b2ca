"""One attempt's environment as a coroutine plays it, wherever it runs."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

from erl.envs.protocol import Step
from erl.envs.replies import text_of
from erl.envs.runtime.checked_env import Method
from erl.envs.runtime.checks import CheckedStart, EnvFault
from erl.envs.runtime.runners import Runner
from erl.envs.runtime.turns import Answer
from erl.envs.runtime.worker import Record
from erl.system.loops import raise_if_stopped
from erl.system.processes.signal_use import SignalUse
from erl.types import Reply, ToolCall

log = logging.getLogger(__name__)


class EnvHandle:
    """Its calls raise EnvFault, or InputError or RunError if the environment did.

    If the environment turns out to use signals, the attempt goes on in the runner that `move` gives.
    """

    def __init__(self, record: Record, runner: Runner, move: Callable[[Runner, SignalUse], Runner]) -> None:
        self._record = record
        self._runner = runner
        self._move = move

    async def reset(self) -> CheckedStart:
        return await self._call("reset")

    async def answer(self, reply: Reply) -> Answer:
        """The results of the reply's tool calls, or, if it makes none, the environment's step."""
        if reply.tool_calls:
            return await self._call("tools", reply.tool_calls)
        return await self._call("step", text_of(reply))

    async def step(self, text: str) -> Step:
        answer = await self._call("step", text)
        return answer.steps[0]

    async def on_full_context(self) -> Answer:
        """It has no text, and a step only if the environment grades what has been done so far."""
        return await self._call("on_full_context")

    async def expert(self) -> Sequence[str | ToolCall] | None:
        return await self._call("expert")

    async def close(self, wait: bool) -> None:
        """Never suspends unless `wait`."""
        await self._close(self._runner, wait)

    async def _call(self, method: Method, argument: Any = None) -> Any:
        raise_if_stopped()
        try:
            answer = await self._runner.call(method, argument)
        except SignalUse as use:
            unfit = self._runner
            self._runner = self._move(unfit, use)
            await self._close(unfit, wait=True)
            return await self._call(method, argument)
        if method != "expert":
            self._record.calls.append((method, argument, answer))
        return answer

    async def _close(self, runner: Runner, wait: bool) -> None:
        try:
            await runner.close(wait)
        except (EnvFault, SignalUse) as error:  # the attempt itself is whole, and keeps its reward
            log.warning(f"Closing an attempt of {self._record.task.source} failed: {error}")
