"""Messages to ids and back, through the model's chat template. Nothing that was sampled is encoded again."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from erl.chat.arguments import Schema
from erl.chat.call_formats import Tools
from erl.chat.grammars import Constraints
from erl.chat.messages import reply_message, with_reasoning_apart, without_reasoning
from erl.chat.parsers import needs_reasoning_parser, reasoning_parser, tool_call_parser
from erl.chat.serving import TOOLS_TEMPLATE, Serving
from erl.chat.template import ANSWER, QUESTION, REPLY, USER, probe, trial_chat, uses_tools
from erl.envs.runtime.checks import LONGEST_TOKEN
from erl.errors import InputError, warn_once
from erl.types import Completion, Constraint, Ids, Message, Reply, Stop, ToolCall

_SLACK = 16  # ids by which a prompt's opening of a reply may be longer than that of a plain chat
_PIECE = 8192  # characters that are counted at a time; a tokenizer needs some 250 bytes for each token
_SLACK_OF_A_PIECE = 64  # ids by which it may encode longer than it does within the whole
_CHARACTERS_PER_TOKEN = 4  # of most text


class TooLong(Exception):
    """A text far past its `limit` of tokens, which is not encoded. Callers count the ids of any other."""


@dataclass(frozen=True)
class Demonstrated:
    """One reply of a chat, as a model would have been prompted for it and have sampled it."""

    index: int  # among the chat's messages
    prompt_ids: Ids
    ids: Ids
    reply: Reply


@dataclass(frozen=True)
class Sampled:
    """A reply, with the messages that it answered."""

    messages: Sequence[Message]
    ids: Ids
    reply: Reply


class Chat:
    def __init__(
        self,
        tokenizer: Any,
        stop_ids: Iterable[int] = (),
        options: Mapping[str, Any] | None = None,
        *,
        as_served: bool = True,
    ) -> None:
        """Unless `as_served`, a history keeps every sampled token, whatever the template would make of it."""
        if not tokenizer.chat_template:
            raise InputError(f"model.name: {tokenizer.name_or_path} has no chat template. Set model.chat_template.")
        self.tokenizer = tokenizer
        known_stops = {*stop_ids, tokenizer.eos_token_id} - {None}
        self._template = probe(tokenizer, dict(options or {}), known_stops)
        self._ends = self._template.ends
        self._codec = self._template.codec
        self.stop_ids = frozenset(known_stops | {self._codec.added[end] for end in self._ends.spellings})
        self._constraints = Constraints(self._template, self.stop_ids)
        self._opening_length = len(self._codec.encode(self._template.after(USER, [QUESTION]))) + _SLACK
        between = self._template.after(REPLY, [QUESTION, ANSWER, QUESTION]).partition(USER)[0]
        self._marks_turns = bool(self._ends.earlier or self._codec.any_special.search(between))
        self.prompt = functools.lru_cache(256)(self._prompt)
        self._after_reply = functools.lru_cache(1024)(self._encode_after_reply)
        self._plain_turn = functools.lru_cache(1024)(self._write_plain_turn)
        self._as_served = as_served
        self._only_appends = functools.cache(self._try_appending)
        if not as_served and not self._only_appends(False, True):
            warn_once(
                "This chat template rewrites earlier turns (it may drop their reasoning). model.history=sampled keeps "
                "every token, so serving the model through the template will show it another history."
            )

    def render(self, messages: Sequence[Message], tools: Tools = (), limit: int | None = None) -> Ids:
        """A whole history, with the next reply opened. InputError if the template refuses it."""
        self._note_plain_tools(messages, tools)
        return self._codec.encode(self._within(limit, self._write(messages, tools)))

    def rewritten(
        self, sampled: Sampled, messages: Sequence[Message], tools: Tools = (), limit: int | None = None
    ) -> Ids | None:
        """The prompt for `messages`, which go on from `sampled`, if a server may change what the model read and wrote.

        None if it would only add to that, so that the prompt is the ids so far and a `continuation`.
        """
        if not self._as_served or not self._may_rewrite(sampled, messages, tools):
            return None
        try:
            return self.render(messages, tools, limit)
        except InputError:  # a reply that the template cannot hold, as two calls for gpt-oss, has no served form
            return None

    def _may_rewrite(self, sampled: Sampled, messages: Sequence[Message], tools: Tools) -> bool:
        template = self._template
        thoughts = [_thought(message) for message in messages]
        if not template.may_think:  # a server leaves any thought in the reply's text, where no client drops it
            return not self._only_appends(bool(tools), any(thoughts))
        had = [*map(_thought, sampled.messages), sampled.reply.reasoning]
        if thoughts[: len(had)] != had:  # the client dropped one
            return True
        if not sampled.reply.reasoning and re.search(template.channel.empty_thought, self._codec.decode(sampled.ids)):
            return True  # an empty thought, of which no message tells
        return not self._only_appends(bool(tools), any(thoughts))

    def _prompt(self, system: str, user: str, limit: int | None = None) -> Ids:
        """The ids that come before the first reply."""
        return self.render([Message(role="system", content=system), Message(role="user", content=user)], (), limit)

    def continuation(
        self, reply_ids: Ids, reply: Reply, messages: Sequence[Message], tools: Tools = (), limit: int | None = None
    ) -> Ids:
        """The ids between a reply and the next: whatever the reply lacks of its turn's end, and `messages`."""
        following = self._following(reply, messages, tools)
        return self._after_end(reply_ids, self._codec.encode(self._within(limit, following)))

    def _following(self, reply: Reply, messages: Sequence[Message], tools: Tools) -> str:
        if reply.tool_calls and self._template.has_tools:
            calls = [ToolCall(call.name or "unknown", {}) for call in reply.tool_calls]
            if not self._template.has_parallel_calls:  # a model may make several all the same
                del calls[1:]
            calls[-1] = replace(calls[-1], arguments={"marker": REPLY})
            stand_in = reply_message(Reply("", tool_calls=tuple(calls)), _call_ids(reply, messages))
            return self._ends.split(self._template.after(REPLY, [QUESTION, stand_in, *messages], tools))[1]
        return self._template.after(REPLY, [QUESTION, ANSWER, *messages], tools)

    def bridge(self, reply_ids: Ids, observation: str, limit: int | None = None) -> Ids:
        """`continuation`, for a chat without tools and one message of the user's."""
        return self._after_end(reply_ids, self._after_reply(observation, limit))

    def constraint(
        self, prompt_ids: Ids, schema: Schema | None, tools: Tools = (), must_call: Sequence[str] = ()
    ) -> Constraint | None:
        """For the reply to this prompt. Under a schema it may still call the tools. BadSchema if that cannot be had."""
        if must_call:
            return self._constraints.after(
                self._opening(prompt_ids), None, [tool for tool in tools if tool["function"]["name"] in must_call]
            )
        return None if schema is None else self._constraints.after(self._opening(prompt_ids), schema, tools)

    def read(self, prompt_ids: Ids, completion: Completion, tools: Tools = ()) -> Reply:
        """What the model said after this prompt. It calls tools only if it was offered some."""
        ids = completion.ids
        if ids and ids[-1] in self.stop_ids:
            ids = ids[:-1]
        marked = self._codec.decode(ids)
        reply = self._template.read(self._opening(prompt_ids), marked, tools, cut=completion.stop is Stop.LENGTH)
        if reply.text == self._codec.plain(marked).strip() and not reply.reasoning:
            return replace(reply, text=self._codec.text(ids))  # all of it is text, and keeps its spaces
        return replace(reply, decoded=self._codec.text(ids))

    def demonstrated(
        self, messages: Sequence[Message], indexes: Iterable[int], tools: Tools = (), limit: int | None = None
    ) -> Iterator[Demonstrated]:
        """The replies at `indexes`, each after the prompt that the template would serve for it."""
        self._note_plain_tools(messages, tools)
        last = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
        text = ""
        ids: Ids = ()
        for index in indexes:
            message = messages[index]
            turn = self._turn(message, tools)
            prompt, body = self._template.after_prompt(self._write(messages[:index], tools), turn)
            self._within(limit, prompt + body)
            if text and prompt.startswith(text):
                prompt_ids = ids + self._codec.encode_after(text, prompt.removeprefix(text))
            else:
                prompt_ids = self._codec.encode(prompt)
            whole = body + self._end_of(message, last=index == last)
            reply_ids = self._codec.encode_after(prompt, whole)
            yield Demonstrated(index, prompt_ids, reply_ids, self._read_back(prompt, body, message, tools))
            text = prompt + whole
            ids = prompt_ids + reply_ids

    def serving(self) -> Serving:
        template = self._template
        return Serving(
            tool_call_parser(template),
            reasoning_parser(template),
            needs_reasoning_parser(template),
            plain_tools=not template.has_tools,
            template_options=template.options,
            takes_parts=template.takes_parts and template.has_tools,
        )

    def save(self, folder: Path, *, float32: bool = False) -> None:
        """What a server needs to write the prompts that training did."""
        self.tokenizer.save_pretrained(folder)
        replace(self.serving(), float32=float32).save(folder)
        if not self._template.has_tools:
            (folder / TOOLS_TEMPLATE).write_text(self._template.with_plain_tools, encoding="utf-8")

    def _write(self, messages: Sequence[Message], tools: Tools) -> str:
        """A server takes a thought out of a reply's text, and a template with no field for it never sees it again."""
        if self._as_served and self._template.may_think and self._template.reasons_inline:
            messages = [without_reasoning(message) for message in messages]
        return self._template.write(messages, tools)

    def _opening(self, prompt_ids: Ids) -> str:
        """As much of a prompt's end as may hold the start of a thought."""
        return self._codec.decode(prompt_ids[-self._opening_length :]) if self._template.may_think else ""

    def _within(self, limit: int | None, marked: str) -> str:
        """The text, or TooLong, which is found by encoding little more of it than would fit."""
        if limit is None or len(marked) <= limit * _CHARACTERS_PER_TOKEN:
            return marked
        pieces = (marked[start : start + _PIECE] for start in range(0, len(marked), _PIECE))
        counts = itertools.accumulate(len(self._codec.encode(piece)) - _SLACK_OF_A_PIECE for piece in pieces)
        if len(marked) > limit * LONGEST_TOKEN or any(count > limit for count in counts):
            raise TooLong
        return marked

    def _turn(self, reply: Message, tools: Tools) -> str:
        if tools or reply.keys() != {"role", "content"}:
            return self._template.demonstrated_turn(reply, tools)
        return self._plain_turn(reply["content"])

    def _write_plain_turn(self, text: str) -> str:
        return self._template.demonstrated_turn(Message(role="assistant", content=text), ())

    def _end_of(self, reply: Message, *, last: bool) -> str:
        ends = self._ends
        if reply.get("tool_calls") and ends.call:
            return ends.call
        if last:
            return ends.last or ends.earlier or self.tokenizer.eos_token or ""
        return ends.earlier or (self._end_of(reply, last=True) if self._marks_turns else "")

    def _read_back(self, prompt: str, body: str, message: Message, tools: Tools) -> Reply:
        called = [{"function": {"name": call["function"]["name"]}} for call in message.get("tool_calls", ())]
        reply = self._template.read(prompt, body, [*tools, *called] if called else ())
        if called and not reply.text and with_reasoning_apart(message)["content"].strip():
            warn_once("This chat template has no place for text beside tool_calls, so it is not trained as text.")
        return reply

    def _after_end(self, reply_ids: Ids, following: Ids) -> Ids:
        if reply_ids and reply_ids[-1] in self.stop_ids and reply_ids[-1] in following[:2]:  # a space may come first
            return following[following.index(reply_ids[-1]) + 1 :]
        return following

    def _encode_after_reply(self, observation: str, limit: int | None) -> Ids:
        return self.continuation((), Reply(""), [Message(role="user", content=observation)], (), limit)

    def _note_plain_tools(self, messages: Sequence[Message], tools: Tools) -> None:
        if not self._template.has_tools and uses_tools(messages, tools):
            warn_once(
                "This chat template has no tools that erl can read, so their schemas, calls and results are written "
                f"as plain text. To serve the model in the same way, use {TOOLS_TEMPLATE} from its folder."
            )

    def _try_appending(self, with_tools: bool, with_thoughts: bool) -> bool:
        """Whether each prompt of such a chat is the one before, its reply as it is sampled, and a continuation."""
        messages, tools, turns = trial_chat(with_tools=with_tools, with_thoughts=with_thoughts)
        try:
            for reply, answer in turns:
                grown = self._appended(self._write(messages, tools), reply, answer, tools)
                messages += [reply_message(reply), answer]
                if grown != self._write(messages, tools):
                    return False
        except InputError:  # it refuses some such chats, and so has to see each whole
            return False
        return True

    def _appended(self, prompt: str, reply: Reply, answer: Message, tools: Tools) -> str:
        message = reply_message(reply)
        _, body = self._template.after_prompt(prompt, self._template.demonstrated_turn(message, tools))
        end = self._end_of(message, last=True)
        following = self._following(reply, [answer], tools)
        return prompt + body + (following if following.lstrip().startswith(end) else end + following)


def _thought(message: Message) -> str:
    return message.get("reasoning_content", "").strip()


def _call_ids(reply: Reply, messages: Sequence[Message]) -> list[str]:
    """The ids by which the results name the reply's calls, in the calls' order."""
    results = [message for message in messages if message["role"] == "tool" and "tool_call_id" in message]
    ids = []
    for call in reply.tool_calls[: len(results)]:
        result = next((each for each in results if each.get("name") == call.name), results[0])
        results.remove(result)
        ids.append(result["tool_call_id"])
    return ids
