"""Text to ids, through the model's chat template. An attempt's ids only grow: nothing sampled is encoded again."""

from __future__ import annotations

import functools
import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jinja2

from erl.errors import InputError
from erl.rollout.plain_tools import with_plain_tools
from erl.types import Completion, Cut, Ids, Message, Reply, Stop, ToolCall

log = logging.getLogger(__name__)

_SYSTEM, _USER, _REPLY = "ErlSystemMarker", "ErlUserMarker", "ErlReplyMarker"
_OPENING = [Message(role="user", content=_USER)]
_ESCAPE = "\U000f0e71"  # a private-use character, put inside special tokens that are to stay text
_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)

Tools = Sequence[Mapping[str, Any]]  # OpenAI's schemas: {"type": "function", "function": {...}}


def reply_message(reply: Reply, call_ids: Sequence[str] = ()) -> Message:
    """A reply as a message of a history. Calls that are given no id are numbered."""
    message = Message(role="assistant", content=reply.text)
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        ids = [*call_ids, *(f"call{number:05}" for number in range(len(call_ids), len(reply.tool_calls)))]
        message["tool_calls"] = [
            {"id": id_, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for id_, call in zip(ids, reply.tool_calls, strict=False)
        ]
    return message


class Chat:
    def __init__(self, tokenizer: Any, stop_ids: Iterable[int] = (), options: Mapping[str, Any] | None = None) -> None:
        if not tokenizer.chat_template:
            raise InputError(f"model.name: {tokenizer.name_or_path} has no chat template. Set model.chat_template.")
        self.tokenizer = tokenizer
        self._options = dict(options or {})
        self._special = {token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._any_special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self.prompt = functools.lru_cache(256)(self._prompt)
        self._after_reply = functools.lru_cache(1024)(self._encode_after_reply)
        self._text = functools.lru_cache(1024)(functools.partial(tokenizer.decode, skip_special_tokens=True))
        self._plain = functools.lru_cache(1024)(self._encode_plain)
        try:
            self._has_system_role = self._keeps_system_message()
            closing = self._tail(self._render([*_OPENING, Message(role="assistant", content=_REPLY)], False))
        except jinja2.TemplateError as error:
            raise InputError(f"The chat template of {tokenizer.name_or_path} fails on a plain chat: {error}") from error
        marker = self._any_special.match(closing.lstrip())
        self._end_of_turn: int | None = self._special[marker.group()] if marker else tokenizer.eos_token_id
        self.stop_ids = frozenset(
            id_ for id_ in (*stop_ids, tokenizer.eos_token_id, self._end_of_turn) if id_ is not None
        )
        if self._rewrites_history():
            log.warning(
                "This chat template rewrites earlier turns (it may drop their reasoning). Training keeps every token "
                "that was sampled, so serving the model through the template will show it another history."
            )

    def _prompt(self, system: str, user: str) -> Ids:
        """The ids that come before the first reply."""
        return self.render([Message(role="system", content=system), Message(role="user", content=user)])

    def render(self, messages: Sequence[Message], tools: Tools = ()) -> Ids:
        """A whole history, with the next reply opened."""
        return self._encode(self._written(messages, tools))

    def continuation(self, reply_ids: Ids, reply: Reply, messages: Sequence[Message], tools: Tools = ()) -> Ids:
        """The ids between a reply and the next: whatever the reply lacks of its turn's end, and `messages`."""
        call_ids = [message["tool_call_id"] for message in messages if "tool_call_id" in message]
        calls = tuple(ToolCall(call.name, {"marker": _REPLY}) for call in reply.tool_calls)
        probe = reply_message(Reply(_REPLY, tool_calls=calls), call_ids)
        ids = self._encode(self._written([*_OPENING, probe, *messages], tools).rpartition(_REPLY)[2])
        if calls and self._end_of_turn in ids:
            ids = ids[ids.index(self._end_of_turn) :]
        return self._rest(reply_ids, ids)

    def bridge(self, reply: Ids, observation: str) -> Ids:
        """`continuation`, for a reply that calls no tool and one user message."""
        return self._rest(reply, self._after_reply(observation))

    def _rest(self, reply: Ids, ids: Ids) -> Ids:
        if reply and reply[-1] in self.stop_ids and reply[-1] in ids[:2]:  # some templates put a space before it
            return ids[ids.index(reply[-1]) + 1 :]
        return ids

    def _written(self, messages: Sequence[Message], tools: Tools) -> str:
        messages = [message for message in messages if message["role"] != "system" or message["content"]]
        uses_tools = tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages)
        if uses_tools and not self._has_tools:
            messages = with_plain_tools(messages, tools)
            tools = ()
        if messages[0]["role"] == "system" and not self._has_system_role:
            system, first, *rest = messages
            messages = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
        return self._render(self._escaped(messages), True, self._escaped(tools))

    @functools.cached_property
    def _has_tools(self) -> bool:
        parameters = {"type": "object", "properties": {}}
        tool = {"type": "function", "function": {"name": _SYSTEM, "description": "A tool.", "parameters": parameters}}
        if _SYSTEM in self._render(_OPENING, True, [tool]):
            return True
        log.warning("This chat template has no tools, so their schemas, calls and results are written as plain text.")
        return False

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._escape(value)
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self._escaped(each) for each in value]
        return value

    def demonstrated(self, text: str, *, last: bool) -> Ids:
        """The ids that a model would sample to give this reply and stop."""
        end = self._end_of_turn
        if end is not None and (last or end in self._after_reply(_USER)[:2]):
            return (*self._plain(text), end)
        return self._plain(text)

    def read(self, prompt_ids: Ids, completion: Completion, tools: Tools = ()) -> Reply:
        """What the model said after this prompt."""
        ids = completion.ids
        if ids and ids[-1] in self.stop_ids:
            ids = ids[:-1]
        text = self._text(ids)
        cut = Cut.TEXT if completion.stop is Stop.LENGTH else None
        if not tools or not _CALL.search(text):
            return Reply(text, cut=cut)
        return Reply(_CALL.sub("", text).strip(), tool_calls=tuple(map(_read_call, _CALL.findall(text))), cut=cut)

    def _encode_after_reply(self, observation: str) -> Ids:
        reply, answer = (
            Message(role="assistant", content=_REPLY),
            Message(role="user", content=self._escape(observation)),
        )
        return self._encode(self._tail(self._render([*_OPENING, reply, answer], True)))

    def _render(self, messages: list[Message], open_reply: bool, tools: Tools = ()) -> str:
        options = self._options | {"tools": tools} if tools else self._options
        return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=open_reply, **options)

    def _tail(self, rendered: str) -> str:
        if _REPLY not in rendered:
            raise InputError(f"The chat template of {self.tokenizer.name_or_path} leaves out the assistant's replies.")
        return rendered.partition(_REPLY)[2]

    def _escape(self, text: str) -> str:
        """Keep a message that spells a special token from ending its turn or opening another."""
        return self._any_special.sub(lambda match: match.group()[0] + _ESCAPE + match.group()[1:], _encodable(text))

    def _encode(self, rendered: str) -> Ids:
        if _ESCAPE not in rendered:
            return tuple(self.tokenizer.encode(rendered, add_special_tokens=False, verbose=False))
        ids: list[int] = []
        for piece in self._any_special.split(rendered):
            ids += [self._special[piece]] if piece in self._special else self._encode_plain(piece.replace(_ESCAPE, ""))
        return tuple(ids)

    def _encode_plain(self, text: str) -> Ids:
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return tuple(self.tokenizer.encode(_encodable(text), **options))

    def _keeps_system_message(self) -> bool:
        try:
            return _SYSTEM in self._render([Message(role="system", content=_SYSTEM), *_OPENING], True)
        except jinja2.TemplateError:
            return False

    def _rewrites_history(self) -> bool:
        opened = self._render(_OPENING, True)
        reply = f"<think>\n{_USER}\n</think>\n\n{_REPLY}"
        later = self._render([*_OPENING, Message(role="assistant", content=reply), *_OPENING], True)
        return not later.startswith(opened) or reply not in later


def _encodable(text: str) -> str:
    """Without lone surrogates, which tokenizers refuse."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def _read_call(text: str) -> ToolCall:
    try:
        call = json.loads(text)
        return ToolCall(str(call["name"]), dict(call.get("arguments", {})))
    except (ValueError, TypeError, KeyError, RecursionError):
        name = re.search(r'"name":\s*"([^"]*)"', text)
        return ToolCall(name[1] if name else "", text.strip())
