"""One attempt as the endpoint sees it: each request becomes a prompt, and each reply a recorded call."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from erl.envs.protocol import Step, succeeded
from erl.envs.runtime.checks import LONGEST_TOKEN
from erl.rollout.actor import Actor, Key
from erl.rollout.agent import Lesson, bounded
from erl.rollout.calls import CallLog
from erl.rollout.chat import reply_message
from erl.rollout.endpoint.requests import ChatRequest, Refusal, read_arguments
from erl.rollout.endpoint.responses import Answer, arguments_text
from erl.rollout.endpoint.stops import cut_at_stop, without_ending
from erl.rollout.endpoint.tree import MessageTree, Sampled
from erl.types import Attempt, End, Ids, Message, Reply, ToolCall


@dataclass(frozen=True)
class Prompt:
    request: ChatRequest
    number: int  # among the attempt's requests that were taken
    before: Sampled | None  # the reply that it continues
    added_ids: Ids
    lessonless_added_ids: Ids

    def ids(self) -> tuple[Ids, Ids]:
        """As the model sees them, and with no lesson."""
        seen, lessonless = ((), ()) if self.before is None else self.before.ids()
        return seen + self.added_ids, lessonless + self.lessonless_added_ids


class Recording:
    def __init__(self, actor: Actor, key: Key, lesson: Lesson | None, max_calls: int) -> None:
        self.calls = CallLog()
        self.end = End.DONE  # or the limit that the latest request met
        self._actor = actor
        self._key = key
        self._lesson = lesson
        self._max_calls = max_calls
        self._tree = MessageTree()
        self._opening: Sequence[Message] = ()  # of the first request that was taken
        self._taken = 0
        self._tool_calls = 0

    def take(self, request: ChatRequest) -> Prompt:
        """The request's prompt, or a Refusal. The sampled part of its history is not encoded again."""
        before, new_messages = self._tree.latest_reply(request.tools, request.messages)
        self._note_observation(request.messages, before)
        if not self._taken:
            self._opening = request.messages
        if self._taken == self._max_calls:
            self.end = End.TURNS
            raise Refusal(f"The attempt has made its {self._max_calls} model calls (env.max_turns).", code="max_turns")
        if sum(len(message["content"]) for message in new_messages) > self._actor.context * LONGEST_TOKEN:
            raise self._too_long()
        try:
            prompt = self._prompt(request, before, new_messages)
        except Exception as error:  # a template is a program, and fails in its own ways on a history that it dislikes
            raise Refusal(f"The chat template cannot render this request: {error}", "messages") from error
        if len(prompt.ids()[0]) >= self._actor.context:
            raise self._too_long()
        self.end = End.DONE
        self._taken += 1
        return prompt

    async def answer(self, prompt: Prompt) -> Answer:
        request = prompt.request
        actor = self._actor
        if request.max_tokens is not None and request.max_tokens < actor.max_tokens:
            actor = replace(actor, max_tokens=request.max_tokens)
        prompt_ids, lessonless_ids = prompt.ids()
        completion = await actor.complete(prompt_ids, (*self._key, prompt.number))
        completion, unseen = cut_at_stop(actor.chat, completion, request.stop)
        reply = actor.chat.read(prompt_ids, completion, request.tools if request.may_call else ())
        if unseen:
            reply = replace(reply, text=without_ending(reply.text, unseen))
        index = self.calls.add(prompt_ids, completion, reply, lessonless_ids)
        if not unseen:  # or else the ids hold a stop string that the agent's history lacks
            sampled = Sampled(
                prompt.before, prompt.added_ids, prompt.lessonless_added_ids, completion.ids, reply, index
            )
            self._tree.add(request.tools, [*request.messages, _as_sent_back(reply)], sampled)
        # Even the count of tokens hides the lesson, or an agent that watches its context would act on it.
        answer = Answer(reply, self._tool_calls, len(lessonless_ids), len(completion.ids))
        self._tool_calls += len(reply.tool_calls)
        return answer

    def finish(self, step: Step, gold: tuple[str, ...]) -> Attempt:
        """The attempt, with `step` as the answer to its last call."""
        if self.calls:
            last = self.calls.calls[-1]
            self.calls.answer(len(self.calls) - 1, step.observation or last.observation, step.reward)
        system, turns = _split_system(self._with_lesson(self._opening))
        return Attempt(
            system=bounded(self._actor, system),
            observation=bounded(self._actor, turns[-1]["content"]) if turns else "",
            calls=self.calls.calls,
            end=self.end,
            success=bool(self.calls) and succeeded(step, step.reward),
            feedback=step.feedback,
            gold=gold,
            history=tuple(turns[:-1]) if self.calls else (),
            metrics=dict(step.metrics),
        )

    def _prompt(self, request: ChatRequest, before: Sampled | None, new_messages: Sequence[Message]) -> Prompt:
        chat = self._actor.chat
        if before is not None:
            added_ids = chat.continuation(before.reply_ids, before.reply, new_messages, request.tools)
            return Prompt(request, self._taken, before, added_ids, added_ids)
        lessonless_ids = chat.render(request.messages, request.tools)
        if self._lesson is None:
            return Prompt(request, self._taken, None, lessonless_ids, lessonless_ids)
        added_ids = chat.render(self._with_lesson(request.messages), request.tools)
        return Prompt(request, self._taken, None, added_ids, lessonless_ids)

    def _with_lesson(self, messages: Sequence[Message]) -> Sequence[Message]:
        """A lesson is added to every system prompt. If it replaces the prompt, then only the first request's."""
        if self._lesson is None:
            return messages
        system, turns = _split_system(messages)
        taught = self._lesson.added_to(system)
        first_system, _ = _split_system(self._opening)
        if system != first_system and self._lesson.added_to(first_system) == taught:
            return messages
        return [Message(role="system", content=taught), *turns]

    def _note_observation(self, messages: Sequence[Message], before: Sampled | None) -> None:
        """What a request newly shows the model answers the reply that it continues, or else the latest reply."""
        calls = self.calls.calls
        candidates = [len(calls) - 1] if before is None else [before.index, len(calls) - 1]
        unanswered = [index for index in candidates if index >= 0 and not calls[index].observation]
        if unanswered:
            newest = itertools.takewhile(lambda message: message["role"] != "assistant", reversed(messages))
            texts = [message["content"] for message in newest if message["role"] != "system"]
            self.calls.answer(unanswered[0], bounded(self._actor, "\n".join(reversed(texts))))

    def _too_long(self) -> Refusal:
        self.end = End.CONTEXT
        message = f"This model's maximum context length is {self._actor.context} tokens, and the messages fill it."
        return Refusal(message, "messages", code="context_length_exceeded")


def _split_system(messages: Sequence[Message]) -> tuple[str, Sequence[Message]]:
    if messages and messages[0]["role"] == "system":
        return messages[0]["content"], messages[1:]
    return "", messages


def _as_sent_back(reply: Reply) -> Message:
    calls = tuple(ToolCall(call.name, read_arguments(arguments_text(call))) for call in reply.tool_calls)
    return reply_message(replace(reply, tool_calls=calls))
