"""The agent that is a user's own program: it is started with an address and a key, and its requests are answered."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import Future
from dataclasses import replace

from erl.envs.adapters.agent import AgentSuite
from erl.envs.adapters.agent_program import Crash
from erl.envs.protocol import Step
from erl.envs.runtime.checks import EnvFault
from erl.rollout.actor import Actor, Key
from erl.rollout.agent import Lesson
from erl.rollout.endpoint.inbox import Inbox, Ticket
from erl.rollout.endpoint.recording import Prompt, Recording
from erl.rollout.endpoint.requests import Refusal
from erl.rollout.endpoint.server import Server
from erl.types import Attempt, End, Task

log = logging.getLogger(__name__)


class EndpointAgent:
    """With `serial`, an attempt waits for its program without yielding, so the sampler's batches repeat."""

    def __init__(self, suite: AgentSuite, serial: bool) -> None:
        self._suite = suite
        self._serial = serial
        self._warned: set[str] = set()
        self._server: Server
        self._seats: contextlib.AbstractAsyncContextManager[None]

    @contextlib.asynccontextmanager
    async def session(self) -> AsyncIterator[None]:
        limit = self._suite.max_at_once
        self._seats = contextlib.nullcontext() if limit is None else asyncio.Semaphore(limit)
        with contextlib.closing(Server()) as self._server:
            yield

    async def attempt(self, actor: Actor, task: Task, key: Key, lesson: Lesson | None = None) -> Attempt:
        recording = Recording(actor, key, lesson, self._suite.source.max_turns)
        inbox = Inbox(blocking=self._serial)
        async with self._seats:
            with self._server.admitting(inbox) as llm, self._suite.running(task, llm) as outcome:
                outcome.add_done_callback(lambda _: inbox.wake())
                ended = await self._answer_until(outcome, inbox, recording)
        if not ended:
            seconds = self._suite.source.timeout
            return Attempt.fault(f"The agent timed out after {seconds:g} s with no reply ({self._suite.key}.timeout).")
        try:
            return recording.finish(self._last_step(outcome, inbox, recording), self._suite.gold(task))
        except EnvFault as fault:
            return Attempt.fault(str(fault))

    async def _answer_until(self, outcome: Future[Step | Crash], inbox: Inbox, recording: Recording) -> bool:
        """False if the program hangs. Its clock starts again at each reply, and stands still while one is sampled."""
        timeout = self._suite.source.timeout
        deadline = time.monotonic() + timeout
        sampling: set[asyncio.Task[None]] = set()

        async def answer(prompt: Prompt, ticket: Ticket) -> None:
            nonlocal deadline
            ticket.answer.set_result(await recording.answer(prompt))
            deadline = time.monotonic() + timeout

        async with asyncio.TaskGroup() as tasks:
            while not outcome.done():
                sampling = {task for task in sampling if not task.done()}
                letter = await inbox.receive(timeout if sampling else deadline - time.monotonic())
                if letter is None:
                    if not sampling and time.monotonic() >= deadline:
                        break
                    continue
                request, ticket = letter
                self._warn_of_settings(request.ignored)
                try:
                    prompt = recording.take(request)
                except Refusal as refusal:
                    inbox.last_refusal = refusal
                    ticket.answer.set_result(refusal)
                    continue
                if self._serial:
                    await answer(prompt, ticket)
                else:
                    sampling.add(tasks.create_task(answer(prompt, ticket)))
            for task in sampling:
                task.cancel()
        return outcome.done()

    def _last_step(self, outcome: Future[Step | Crash], inbox: Inbox, recording: Recording) -> Step:
        """A crash after a reply is a failure: if it were left out, the bad output that causes it would cost nothing."""
        result = outcome.result()
        if not recording.calls and recording.end is not End.CONTEXT:
            raise EnvFault(_without_a_call(result, inbox.last_refusal))
        if isinstance(result, Step):
            return replace(result, metrics={"crashed": 0.0, **result.metrics})
        if recording.end is not End.DONE:  # it gave up on our refusal
            return Step(metrics={"crashed": 0.0})
        self._warn_once(
            result.kind,
            f"The agent crashed after a reply, which counts as a failure (see env/crashed): {result.reason}",
        )
        return Step(feedback=result.reason, metrics={"crashed": 1.0})

    def _warn_of_settings(self, ignored: Iterable[str]) -> None:
        for name in ignored:
            self._warn_once(
                f"setting {name}",
                f"The agent asks for {name[:60]!r}, which is ignored: replies are sampled as the run's config says, "
                "so that the learner can score them.",
            )

    def _warn_once(self, subject: str, message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            log.warning(message)


def _without_a_call(result: Step | Crash, refusal: Refusal | None) -> str:
    if refusal is not None:
        return f"The agent ended with no reply from the model. Its request was refused: {refusal.message}"
    if isinstance(result, Crash):
        return f"The agent crashed before it called the model: {result.reason}"
    return "The agent ended without calling the model. Its client must use the address and the key that it is given."
