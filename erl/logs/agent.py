"""Attempts at a logged prompt: the one in the log, a new reply to evaluate, and a revision."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from erl.agents.agent import Actor, CallLog, Key, Lesson, bounded
from erl.chat.call_formats import Tools
from erl.chat.chat import Chat, TooLong
from erl.chat.messages import reply_message, split_system, with_calls_as_text
from erl.envs.runtime.checks import EnvFault
from erl.envs.runtime.pool import EnvPool
from erl.errors import InputError
from erl.logs.conversations import Mark
from erl.logs.suite import LoggedTask, LogSuite, wording
from erl.tasks.files import as_row
from erl.types import Attempt, Call, Completion, Cut, End, Ids, Message, Reply, Stop, Task, ToolCall

# A model that is not sampled here: from a prompt and its tools to a reply, and whether a length limit cut it.
Writer = Callable[[Sequence[Message], Tools], Awaitable[tuple[Message, bool]]]


@dataclass(frozen=True)
class LogAgent:
    """No tool is run: a reply that calls one is graded as it stands."""

    pool: EnvPool
    placement: Callable[[str, str], str] | None  # of a lesson in the last message; None: in the system prompt

    def can_grade(self, task: Task) -> bool:
        suite = self.pool.suites[task.source]
        assert isinstance(suite, LogSuite)
        return suite.graders.can_grade

    async def attempt(self, actor: Actor, task: Task, key: Key, lesson: Lesson | None = None) -> Attempt:
        attempt = await self._new_reply(actor, task, key, lesson, None)
        return await self._graded(task, attempt) if attempt.calls else attempt

    async def logged(self, actor: Actor, task: Task) -> Attempt:
        """The logged reply in this model's tokens, with its mark or else the judge's verdict."""
        logged = LoggedTask.of(task)
        turn = logged.turn

        async def encoded() -> Call:
            return _written(actor, logged.prompt, logged.reply, logged.conversation.tools)

        attempt = replace(await _one_turn(actor, logged, encoded), logged=True)
        if not attempt.calls:
            return attempt
        feedback = bounded(actor, turn.feedback)
        if turn.mark is not Mark.UNMARKED:
            return _with_verdict(attempt, turn.mark is Mark.GOOD, feedback)
        judged = await self._graded(task, attempt)
        if judged.end is End.ERROR:
            return replace(judged, logged=True)
        if turn.is_next_message or not feedback:  # which need not say what was wrong
            feedback = bounded(actor, f"{feedback}\n{judged.feedback}".strip())
        is_good = judged.success and wording(logged.reply) not in logged.rejected
        return _with_verdict(attempt, is_good, feedback)

    async def revision(
        self, actor: Actor, task: Task, key: Key, lesson: Lesson | None, writer: Writer | None = None
    ) -> Attempt:
        """It is `unchecked` if nothing grades it and nothing is plainly wrong with it."""
        attempt = await self._new_reply(actor, task, key, lesson, writer)
        if not attempt.calls:
            return attempt
        logged = LoggedTask.of(task)
        reply = attempt.calls[0].reply
        said = wording(reply_message(reply))
        if said == wording(logged.reply) or said in logged.rejected:
            return replace(attempt, feedback="The reply repeats one that failed.")
        if flaw := _flaw(reply, logged.conversation.tools):
            return replace(attempt, feedback=flaw)
        return await self._graded(task, attempt) if self.can_grade(task) else replace(attempt, unchecked=True)

    def informed(self, chat: Chat, task: Task, lesson: Lesson) -> Ids:
        """The logged prompt with the lesson in it."""
        logged = LoggedTask.of(task)
        return chat.render(self._with_lesson(logged.prompt, lesson), logged.conversation.tools)

    def _with_lesson(self, prompt: Sequence[Message], lesson: Lesson | None) -> list[Message]:
        """Inside the last message, since some templates allow no user's turn after a tool's."""
        messages = list(prompt)
        if lesson is None or not lesson.text:
            return messages
        if self.placement is not None:
            messages[-1] = messages[-1].copy()
            messages[-1]["content"] = self.placement(messages[-1]["content"], lesson.text)
            return messages
        system, history = split_system(prompt)
        return [Message(role="system", content=lesson.added_to(system)), *history]

    async def _new_reply(
        self, actor: Actor, task: Task, key: Key, lesson: Lesson | None, writer: Writer | None
    ) -> Attempt:
        logged = LoggedTask.of(task)
        tools = logged.conversation.tools
        informed = self._with_lesson(logged.prompt, lesson)

        async def sampled() -> Call:
            prompt_ids = _rendered(actor, informed, tools)
            completion = await actor.complete(prompt_ids, (*key, 0))
            reply = actor.chat.read(prompt_ids, completion, tools)
            calls = CallLog()
            lessonless_ids = _rendered(actor, logged.prompt, tools) if lesson else None
            calls.add(prompt_ids, completion, reply, lessonless_ids, messages=informed, tools=tools)
            return calls.calls[0]

        async def served() -> Call:
            assert writer is not None
            message, cut = await writer(informed, tools)
            return _written(actor, logged.prompt, message, tools, cut)

        return await _one_turn(actor, logged, sampled if writer is None else served)

    async def _graded(self, task: Task, attempt: Attempt) -> Attempt:
        (call,) = attempt.calls
        shown = Reply(with_calls_as_text(reply_message(call.reply)), cut=call.reply.cut)
        try:
            async with self.pool.open(replace(task, data=_for_grader(LoggedTask.of(task), attempt))) as env:
                await env.reset()
                answer = await env.answer(shown)
        except EnvFault as fault:
            return Attempt.fault(str(fault))
        outcome = env.outcome
        return replace(
            attempt,
            calls=(replace(call, reward=answer.reward),),
            success=outcome.success,
            feedback=outcome.feedback,
            metrics=outcome.metrics,
            crash=answer.crash,
        )


async def _one_turn(actor: Actor, logged: LoggedTask, reply: Callable[[], Awaitable[Call]]) -> Attempt:
    """A failure, until something says otherwise. A chat that the template refuses is a fault, and the run goes on."""
    system, history = split_system(logged.prompt)
    observation = history.pop()["content"] if history and history[-1]["role"] == "user" else ""
    attempt = Attempt(bounded(actor, system), bounded(actor, observation), (), End.CONTEXT, success=False, feedback="")
    try:
        with contextlib.suppress(TooLong):
            attempt = replace(attempt, calls=(await reply(),), end=End.DONE, history=tuple(history))
    except InputError as error:
        return Attempt.fault(f"{logged.where}: {error}")
    return attempt


def _rendered(actor: Actor, prompt: Sequence[Message], tools: Tools) -> Ids:
    ids = actor.chat.render(prompt, tools, actor.context)
    if len(ids) >= actor.context:
        raise TooLong
    return ids


def _written(actor: Actor, prompt: Sequence[Message], reply: Message, tools: Tools, cut: bool = False) -> Call:
    """A reply that came as text, as this model would have sampled it. It has no log-probabilities."""
    (written,) = actor.chat.demonstrated([*prompt, reply], [len(prompt)], tools, actor.context)
    if len(written.prompt_ids) + len(written.ids) > actor.context:
        raise TooLong
    completion = Completion(written.ids, (), Stop.LENGTH if cut else Stop.EOS, version=0)
    calls = tuple(ToolCall(**call["function"]) for call in reply.get("tool_calls", ()))
    read = replace(written.reply, tool_calls=calls, cut=Cut.TEXT if cut else None)
    return Call(0, written.prompt_ids, completion, read, messages=tuple(prompt), tools=tuple(tools))


def _with_verdict(attempt: Attempt, is_good: bool, feedback: str) -> Attempt:
    """What follows a good reply is no feedback."""
    (call,) = attempt.calls
    calls = (replace(call, reward=float(is_good)),)
    return replace(attempt, calls=calls, success=is_good, feedback="" if is_good else feedback)


def _flaw(reply: Reply, tools: Tools) -> str:
    """Why nobody would want this reply imitated, if that can be seen without a grader."""
    if reply.cut is not None:
        return "A length limit cut the reply off."
    if not reply.text.strip() and not reply.tool_calls:
        return "The reply is empty."
    names = {tool["function"]["name"] for tool in tools}
    if any(call.name not in names or isinstance(call.arguments, str) for call in reply.tool_calls):
        return "The reply calls no tool that it has, or its arguments are no JSON object."
    return ""


def _for_grader(logged: LoggedTask, attempt: Attempt) -> dict[str, Any]:
    """The `task` of a reward function, in a table's words. docs/logs.md lists its keys."""
    system, history = split_system(logged.prompt)
    turns = [{"role": message["role"], "content": with_calls_as_text(message)} for message in history]
    task = {
        **logged.conversation.columns_of(logged.turn),
        "system": system,
        "earlier_turns": turns[:-1],
        "prompt": turns[-1]["content"],
        "feedback": logged.turn.feedback,
        "logged_reply": with_calls_as_text(logged.reply),
        "tool_calls": [{"name": call.name, "arguments": call.arguments} for call in attempt.calls[0].reply.tool_calls],
    }
    if attempt.logged:
        del task["logged_reply"]
    return as_row(task, logged.where)
