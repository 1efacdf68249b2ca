"""One attempt as the endpoint sees it: each request becomes a prompt, and each reply a recorded call."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from erl.agents.agent import Actor, CallLog, Key, Lesson, bounded
from erl.agents.endpoint.requests import ChatRequest, ChatResponse, Refusal, read_arguments
from erl.chat.call_formats import Tools
from erl.chat.chat import Chat, Sampled, TooLong
from erl.chat.messages import arguments_text, reply_message, split_system, with_calls_as_text
from erl.envs.protocol import Step, succeeded
from erl.system.schemas import BadSchema
from erl.types import Attempt, Completion, Constraint, End, Ids, Message, Reply, Stop, ToolCall


@dataclass(frozen=True)
class Prompt:
    """It holds only the ids that it adds to the reply before it, unless the template has rewritten that."""

    number: int  # among the attempt's requests that were taken
    before: _Sampled | None  # the latest sampled reply in its history
    added_ids: Ids
    lessonless_added_ids: Ids
    continues: bool  # those follow the ids of `before`; otherwise they are the whole prompt
    news: str  # what it shows the model that no earlier request did
    constraint: Constraint | None = None  # on its reply

    def ids(self) -> tuple[Ids, Ids]:
        """From the start of the history: as the model sees them, and with no lesson."""
        prompt = self
        chain: list[tuple[Ids, Prompt]] = []
        while prompt.continues and prompt.before is not None:
            chain.append((prompt.before.ids, prompt))
            prompt = prompt.before.prompt
        seen = list(prompt.added_ids)
        lessonless = list(prompt.lessonless_added_ids)
        for reply_ids, each in reversed(chain):
            seen += reply_ids + each.added_ids
            lessonless += reply_ids + each.lessonless_added_ids
        return tuple(seen), tuple(lessonless)


@dataclass(frozen=True)
class _Sampled(Sampled):
    prompt: Prompt
    index: int  # among the attempt's calls


class Recording:
    def __init__(self, actor: Actor, key: Key, lesson: Lesson | None, max_calls: int) -> None:
        self.calls = CallLog()
        self.end = End.DONE  # or the limit that the latest request met
        self._actor = actor
        self._key = key
        self._lesson = lesson
        self._max_calls = max_calls
        self._tree = _MessageTree()
        self._opening: Sequence[Message] = ()  # of the first request that was taken
        self._seen: set[str] = set()  # every message that the model has read or written, as `_as_text` gives it
        self._kept: dict[str, Any] = {}  # messages and tools' schemas, by their `repr`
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
            prompt = Prompt(self._taken, before, *self._added_ids(request, before, new_messages), news)
        except TooLong:
            raise self._too_long() from None
        except Exception as error:  # a template is a program, and fails in its own ways on a history that it dislikes
            raise Refusal(f"The chat template cannot render this request: {error}", "messages") from error
        prompt_ids, _ = prompt.ids()
        if len(prompt_ids) >= self._actor.context:
            raise self._too_long()
        prompt = replace(prompt, constraint=_constraint(self._actor.chat, prompt_ids, request))
        self.end = End.DONE
        self._seen.update(map(_as_text, new_messages))
        self._unread = ""
        self._taken += 1
        return prompt

    async def answer(self, request: ChatRequest, prompt: Prompt) -> ChatResponse:
        actor = self._actor
        if request.max_tokens is not None and request.max_tokens < actor.max_tokens:
            actor = replace(actor, max_tokens=request.max_tokens)
        prompt_ids, lessonless_ids = prompt.ids()
        completion = await actor.complete(prompt_ids, (*self._key, prompt.number), prompt.constraint)
        completion, unseen = _cut_at_stop(actor.chat, completion, request.stop)
        reply = actor.chat.read(prompt_ids, completion, request.tools if request.may_call else ())
        if unseen:
            reply = replace(reply, text=_without_ending(reply.text, unseen))
        messages = self._held_once(request.messages)
        read = messages if self._lesson is None else self._held_once(self._with_lesson(messages))
        tools = self._held_once(request.tools)
        index = self.calls.add(prompt_ids, completion, reply, lessonless_ids, messages=read, tools=tools)
        self._note_news(prompt, index)
        self._seen.add(_as_text(_as_sent_back(reply)))
        if not unseen:  # or else the ids hold a stop string that the agent's history lacks
            sampled = _Sampled(messages, completion.ids, reply, prompt, index)
            self._tree.add(request.tools, [*request.messages, _as_sent_back(reply)], sampled)
        stop = next((each for each in request.stop if unseen.startswith(each)), None)
        # Even the count of tokens hides the lesson, or an agent that watches its context would act on it.
        answer = ChatResponse(reply, self._tool_calls, len(lessonless_ids), len(completion.ids), stop)
        self._tool_calls += len(reply.tool_calls)
        return answer

    def finish(self, step: Step, gold: tuple[str, ...]) -> Attempt:
        """The attempt, with `step` as the answer to its last call."""
        if self.calls:
            observation = _joined(self.calls.calls[-1].observation, self._unread, step.observation)
            self.calls.answer(len(self.calls) - 1, observation, step.reward)
        system, turns = split_system(self._with_lesson(self._opening))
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
        self, request: ChatRequest, before: _Sampled | None, new_messages: Sequence[Message]
    ) -> tuple[Ids, Ids, bool]:
        """As the model sees them and with no lesson, and whether they continue `before`."""
        chat = self._actor.chat
        context = self._actor.context
        if len(new_messages) > context:  # some templates take time by the square of their number
            raise TooLong
        if before is None:
            lessonless_ids = chat.render(request.messages, request.tools, context)
        elif (rewritten := chat.rewritten(before, request.messages, request.tools, context)) is not None:
            lessonless_ids = rewritten
        else:
            added_ids = chat.continuation(before.ids, before.reply, new_messages, request.tools, context)
            return added_ids, added_ids, True
        if self._lesson is None:
            return lessonless_ids, lessonless_ids, False
        return chat.render(self._with_lesson(request.messages), request.tools, context), lessonless_ids, False

    def _held_once(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Every request brings its own copy of the history, and the attempt keeps them all."""
        return tuple(self._kept.setdefault(repr(value), value) for value in values)

    def _with_lesson(self, messages: Sequence[Message]) -> Sequence[Message]:
        """A lesson is added to every system prompt. If it replaces the prompt, then only the first request's."""
        if self._lesson is None:
            return messages
        system, turns = split_system(messages)
        taught = self._lesson.added_to(system)
        first_system, _ = split_system(self._opening)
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


def _constraint(chat: Chat, prompt_ids: Ids, request: ChatRequest) -> Constraint | None:
    try:
        return chat.constraint(prompt_ids, request.schema, request.tools if request.may_call else (), request.must_call)
    except BadSchema as error:
        raise Refusal(f"A schema of this request cannot be enforced: {error}.", code="invalid_schema") from error


def _as_text(message: Message) -> str:
    """A reply is named as one, since the agent may have written or edited it."""
    if message["role"] != "assistant":
        return message["content"]
    return "You: " + with_calls_as_text(message | {"content": message["content"].strip()})


def _joined(*texts: str) -> str:
    return "\n".join(filter(None, texts))


def _as_sent_back(reply: Reply) -> Message:
    calls = tuple(ToolCall(call.name, read_arguments(arguments_text(call.arguments))) for call in reply.tool_calls)
    return reply_message(replace(reply, tool_calls=calls))


@dataclass
class _Node:
    label: Any  # the tools just under the root, and then one message
    children: list[_Node] = field(default_factory=list)
    sampled: _Sampled | None = None

    def child(self, label: Any) -> _Node | None:
        return next((child for child in self.children if child.label == label), None)


class _MessageTree:
    """Every history that was sent, so that a reply that comes back as text is continued from its own ids."""

    def __init__(self) -> None:
        self._root = _Node(None)

    def latest_reply(self, tools: Tools, messages: Sequence[Message]) -> tuple[_Sampled | None, Sequence[Message]]:
        """The last reply that was sampled after exactly the messages before it, and the messages after it."""
        found = None
        known = 0
        node = self._root.child(list(tools))
        for count, message in enumerate(messages, 1):
            node = node and node.child(_label(message))
            if node is None:
                break
            if node.sampled is not None:
                found = node.sampled
                known = count
        return found, messages[known:]

    def add(self, tools: Tools, messages: Sequence[Message], sampled: _Sampled) -> None:
        """The last of `messages` is the reply, as the agent was given it."""
        node = self._root
        for label in [list(tools), *map(_label, messages)]:
            child = node.child(label)
            if child is None:
                child = _Node(label)
                node.children.append(child)
            node = child
        node.sampled = sampled


def _label(message: Message) -> Any:
    """What identifies a message. Of a reply, clients strip the text, drop the reasoning and rename the calls."""
    if message["role"] != "assistant":
        return message["role"], message["content"], message.get("name")
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    return message["role"], message["content"].strip(), calls


def _cut_at_stop(chat: Chat, completion: Completion, stops: Sequence[str]) -> tuple[Completion, str]:
    """The completion up to the token that completes the first stop string, and its text from that string on.

    Samplers stop at ids only, so a reply is sampled whole and then cut.
    """

    def text_from_stop(tokens: int) -> str:
        text = chat.tokenizer.decode(completion.ids[:tokens], skip_special_tokens=True)
        starts = [text.index(stop) for stop in stops if stop in text]
        return text[min(starts) :] if starts else ""

    sampled = len(completion.ids)
    if not stops or not text_from_stop(sampled):
        return completion, ""
    kept = bisect.bisect_left(range(sampled), True, key=lambda tokens: bool(text_from_stop(tokens)))
    cut = replace(completion, ids=completion.ids[:kept], logprobs=completion.logprobs[:kept], stop=Stop.EOS)
    return cut, text_from_stop(kept)


def _without_ending(text: str, ending: str) -> str:
    """A reply's text may have been stripped, and some of the ending with it."""
    for form in (ending, ending.rstrip(), ending.strip()):
        if text.endswith(form):
            return text.removesuffix(form)
    return text
