"""One attempt as the endpoint sees it: each request becomes a prompt, and each reply a recorded call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from erl.agents.agent import Actor, CallLog, Key, Lesson, bounded
from erl.agents.endpoint.requests import ChatRequest, Refusal, read_arguments
from erl.agents.endpoint.responses import Answer, arguments_text
from erl.agents.endpoint.stops import cut_at_stop, without_ending
from erl.agents.endpoint.tree import MessageTree, Sampled
from erl.chat.chat import TooLong
from erl.chat.messages import reply_message
from erl.envs.protocol import Step, succeeded
from erl.types import Attempt, End, Ids, Message, Reply, ToolCall


@dataclass(frozen=True)
class Prompt:
    request: ChatRequest
    number: int  # among the attempt's requests that were taken
    before: Sampled | None  # the reply that it continues
    added_ids: Ids
    lessonless_added_ids: Ids
    news: str  # what it shows the model that no earlier request did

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
        self._seen: set[str] = set()  # every message that the model has read or written, as `_as_text` gives it
        self._unread = ""  # the news of a request that was refused, until another is taken
        self._taken = 0
        self._tool_calls = 0

    def take(self, request: ChatRequest) -> Prompt:
        """The request's prompt, or a Refusal. The sampled part of its history is not encoded again."""
        before, new_messages = self._tree.latest_reply(request.tools, request.messages)
        if not self._taken:
            self._opening = request.messages
        news = self._news(request.messages, new_messages) if self._taken else ""
        self._unread = bounded(self._actor, news)
        if self._taken == self._max_calls:
            self.end = End.TURNS
            raise Refusal(f"The attempt has made its {self._max_calls} model calls (env.max_turns).", code="max_turns")
        try:
            prompt = Prompt(request, self._taken, before, *self._added_ids(request, before, new_messages), news)
        except TooLong:
            raise self._too_long() from None
        except Exception as error:  # a template is a program, and fails in its own ways on a history that it dislikes
            raise Refusal(f"The chat template cannot render this request: {error}", "messages") from error
        if len(prompt.ids()[0]) >= self._actor.context:
            raise self._too_long()
        self.end = End.DONE
        self._seen.update(map(_as_text, new_messages))
        self._unread = ""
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
        self._note_news(prompt, index)
        self._seen.add(_as_text(_as_sent_back(reply)))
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
            observation = _joined(self.calls.calls[-1].observation, self._unread, step.observation)
            self.calls.answer(len(self.calls) - 1, observation, step.reward)
        system, turns = _split_system(self._with_lesson(self._opening))
        return Attempt(
            system=bounded(self._actor, system),
            observation=bounded(self._actor, _as_text(turns[-1])) if turns else "",
            calls=self.calls.calls,
            end=self.end,
            success=bool(self.calls) and succeeded(step, step.reward),
            feedback=bounded(self._actor, step.feedback),
            gold=gold,
            history=tuple(turns[:-1]) if self.calls else (),
            metrics=dict(step.metrics),
        )

    def _added_ids(
        self, request: ChatRequest, before: Sampled | None, new_messages: Sequence[Message]
    ) -> tuple[Ids, Ids]:
        """As the model sees them, and with no lesson."""
        chat = self._actor.chat
        context = self._actor.context
        if len(new_messages) > context:  # some templates take time by the square of their number
            raise TooLong
        if before is not None:
            added_ids = chat.continuation(before.reply_ids, before.reply, new_messages, request.tools, context)
            return added_ids, added_ids
        lessonless_ids = chat.render(request.messages, request.tools, context)
        if self._lesson is None:
            return lessonless_ids, lessonless_ids
        return chat.render(self._with_lesson(request.messages), request.tools, context), lessonless_ids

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

    def _news(self, messages: Sequence[Message], new_messages: Sequence[Message]) -> str:
        """The messages that the model has not met, and any after the last reply: an agent may well repeat itself."""
        replies = [index for index, message in enumerate(new_messages) if message["role"] == "assistant"]
        has_system_prompt = len(new_messages) == len(messages) and messages[0]["role"] == "system"
        start = replies[-1] + 1 if replies else int(has_system_prompt)
        texts = [_as_text(message) for message in new_messages]
        return _joined(*(text for text in texts[:start] if text not in self._seen), *texts[start:])

    def _note_news(self, prompt: Prompt, index: int) -> None:
        """They answer the reply that they continue or, if that has its answer, the reply that came last."""
        calls = self.calls.calls
        answered = max(index - 1, 0)
        if prompt.before is not None and not calls[prompt.before.index].observation:
            answered = prompt.before.index
        self.calls.answer(answered, _joined(calls[answered].observation, prompt.news))

    def _too_long(self) -> Refusal:
        self.end = End.CONTEXT
        message = f"This model's maximum context length is {self._actor.context} tokens, and the messages fill it."
        return Refusal(message, "messages", code="context_length_exceeded")


def _split_system(messages: Sequence[Message]) -> tuple[str, Sequence[Message]]:
    if messages and messages[0]["role"] == "system":
        return messages[0]["content"], messages[1:]
    return "", messages


def _as_text(message: Message) -> str:
    """A reply is named as one, since the agent may have written or edited it."""
    if message["role"] != "assistant":
        return message["content"]
    calls = (ToolCall(**call["function"]) for call in message.get("tool_calls", ()))
    return "You: " + _joined(
        message["content"].strip(), *(f"[call] {call.name}({arguments_text(call)})" for call in calls)
    )


def _joined(*texts: str) -> str:
    return "\n".join(filter(None, texts))


def _as_sent_back(reply: Reply) -> Message:
    calls = tuple(ToolCall(call.name, read_arguments(arguments_text(call))) for call in reply.tool_calls)
    return reply_message(replace(reply, tool_calls=calls))
