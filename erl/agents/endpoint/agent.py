"""The agent that is a user's own program: it is started with an address and a key, and its requests are answered."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

from erl.agents.agent import Actor, Key, Lesson
from erl.agents.endpoint.recording import Prompt, Recording
from erl.agents.endpoint.requests import MODEL, ChatRequest, Refusal
from erl.agents.endpoint.server import Inbox, Pending, Server
from erl.chat.chat import TooLong
from erl.envs.programs.suite import AgentSuite
from erl.envs.protocol import Step
from erl.envs.runtime.checks import EnvFault
from erl.envs.runtime.endings import UNFINISHED
from erl.envs.runtime.pool import EnvPool
from erl.errors import warn_once
from erl.types import Attempt, Crash, End, Stop, Task

_COUNTED_CONTEXTS = 4  # a harness counts a history to learn that it no longer fits, but a huge one is not encoded


class EndpointAgent:
    """With a `serial` pool, an attempt waits for its program without yielding, so the sampler's batches repeat."""

    def __init__(self, suite: AgentSuite, pool: EnvPool, watch: Callable[[ChatRequest], None] | None = None) -> None:
        """`watch` is told of each request just before its reply is sampled."""
        self._watch = watch
        self._suite = suite
        self._pool = pool
        self._server = Server()

    def close(self) -> None:
        self._server.close()

    async def attempt(self, actor: Actor, task: Task, key: Key, lesson: Lesson | None = None) -> Attempt:
        recording = Recording(actor, key, lesson, self._suite.source.max_turns)
        inbox = Inbox(blocking=self._pool.serial)
        template = actor.chat.tokenizer.get_chat_template()
        async with self._pool.slot(self._suite.name):
            with self._server.admitting(inbox, template) as llm, self._suite.running(task, llm) as outcome:
                outcome.add_done_callback(lambda _: inbox.wake())
                ended = await self._answer_until(outcome, inbox, recording, actor)
                waited = await inbox.given_up_after()
        if not ended:
            seconds = self._suite.source.timeout
            return Attempt.fault(f"The agent timed out after {seconds:g} s with no reply ({self._suite.key}.timeout).")
        try:
            result = outcome.result()
        except EnvFault as fault:
            return Attempt.fault(str(fault) if waited is None else f"{_gave_up(waited)} {fault}")
        if waited is not None:  # what it earned without the reply says nothing of the model
            return Attempt.fault(_gave_up(waited))
        if not recording.calls and recording.end is not End.CONTEXT:
            return Attempt.fault(_without_a_call(result, inbox.last_refusal))
        return _finished(recording, _without_name(result, llm.model), self._suite.gold(task))

    async def _answer_until(
        self, outcome: Future[Step | Crash], inbox: Inbox, recording: Recording, actor: Actor
    ) -> bool:
        """False if the program hangs. Its clock starts again at each reply, and stands still while one is sampled."""
        timeout = self._suite.source.timeout
        deadline = time.monotonic() + timeout
        sampling: set[asyncio.Task[None]] = set()

        async def answer(request: ChatRequest, prompt: Prompt, pending: Pending) -> None:
            nonlocal deadline
            if self._watch is not None:
                self._watch(request)
            pending.answer.set_result(await recording.answer(request, prompt))
            deadline = time.monotonic() + timeout

        async with asyncio.TaskGroup() as tasks:
            while not outcome.done():
                sampling = {task for task in sampling if not task.done()}
                posted = await inbox.receive(timeout if sampling else deadline - time.monotonic())
                if posted is None:
                    if not sampling and time.monotonic() >= deadline:
                        break
                    continue
                request, pending = posted
                if request.counts_only:
                    pending.answer.set_result(_counted(actor, request))
                    continue
                for name in request.ignored:
                    warn_once(
                        f"The agent asks for {name[:60]!r}, which is ignored: replies are sampled as the run's config "
                        "says, so that the learner can score them."
                    )
                try:
                    prompt = recording.take(request)
                except Refusal as refusal:
                    inbox.last_refusal = refusal
                    pending.answer.set_result(refusal)
                    continue
                if self._pool.serial:
                    await answer(request, prompt, pending)
                else:
                    sampling.add(tasks.create_task(answer(request, prompt, pending)))
            for task in sampling:
                task.cancel()
        return outcome.done()


def _counted(actor: Actor, request: ChatRequest) -> int | Refusal:
    """The tokens of its prompt, with no lesson. This is no call of the model, and leaves no trace in the attempt."""
    limit = _COUNTED_CONTEXTS * actor.context
    try:
        if len(request.messages) > actor.context:  # some templates take time by the square of their number
            raise TooLong
        return len(actor.chat.render(request.messages, request.tools, limit))
    except TooLong:
        message = f"This model's maximum context length is {actor.context} tokens, and the messages are far past it."
        return Refusal(message, "messages", code="context_length_exceeded")
    except Exception as error:  # a template is a program, and fails in its own ways on a history that it dislikes
        return Refusal(f"The chat template cannot render this request: {error}", "messages")


def _without_name(result: Step | Crash, model: str) -> Step | Crash:
    """The reflector reads this text, so the attempt's own name for the model would keep a run from repeating."""
    if isinstance(result, Crash):
        return replace(result, reason=result.reason.replace(model, MODEL))
    return replace(result, feedback=result.feedback.replace(model, MODEL))


def _finished(recording: Recording, result: Step | Crash, gold: tuple[str, ...]) -> Attempt:
    if isinstance(result, Step):
        return recording.finish(replace(result, metrics={"crashed": 0.0, **result.metrics}), gold)
    if recording.end is not End.DONE:  # it gave up on our refusal
        return recording.finish(Step(metrics={"crashed": 0.0}), gold)
    last = recording.calls.calls[-1].completion
    if last.constraint is not None and last.stop is Stop.LENGTH:  # clients raise on that, whoever serves them
        return recording.finish(Step(feedback=UNFINISHED, metrics={"crashed": 0.0}), gold)
    return replace(recording.finish(Step(feedback=result.reason, metrics={"crashed": 1.0}), gold), crash=result)


def _gave_up(seconds: float) -> str:
    return (
        f"The agent gave up on a reply after {seconds:.1f} s. Replies wait for the sampler and for updates, "
        "so give its client a longer time-out."
    )


def _without_a_call(result: Step | Crash, refusal: Refusal | None) -> str:
    if refusal is not None:
        return f"The agent ended with no reply from the model. Its request was refused: {refusal.message}"
    if isinstance(result, Crash):
        return f"The agent crashed before it called the model: {result.reason}"
    return "The agent ended without calling the model. Its client must use the address and the key that it is given."
