"""Messages, and the changes that fit them to what a template takes."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from erl.chat.arguments import json_object
from erl.chat.channels import TAGS
from erl.envs.replies import split_thought, with_thought_opened
from erl.types import Message, Reply

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # a template reads one of them


def reply_message(reply: Reply, call_ids: Sequence[str] = ()) -> Message:
    """A reply as a message of a history. Calls that are given no id are numbered."""
    message = Message(role="assistant", content=reply.text)
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        ids = [*call_ids, *map(numbered_call_id, range(len(call_ids), len(reply.tool_calls)))]
        message["tool_calls"] = [
            {"id": id_, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for id_, call in zip(ids, reply.tool_calls, strict=False)
        ]
    return message


def split_system(messages: Sequence[Message]) -> tuple[str, list[Message]]:
    """The system prompt, which may be empty, and the other messages."""
    if messages and messages[0]["role"] == "system":
        return messages[0]["content"], list(messages[1:])
    return "", list(messages)


def with_calls_as_text(message: Message) -> str:
    """Its content and its calls, for a reader that is offered no tools, as the reflector is."""
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [f"[call] {function['name']}({arguments_text(function['arguments'])})" for function in functions]
    return "\n".join(filter(None, [message["content"], *calls]))


def arguments_text(arguments: Mapping[str, Any] | str) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(dict(arguments), ensure_ascii=False, default=str)


def with_linked_calls(messages: Sequence[Message]) -> list[Message]:
    """Every call has an id and a mapping of arguments, and every result the id and name of its call."""
    linked = []
    unanswered: list[dict[str, Any]] = []
    for original in messages:
        message = original.copy()
        calls = message.pop("tool_calls", None)
        if calls:
            message["tool_calls"] = [_complete_call(call, number) for number, call in enumerate(calls)]
            unanswered = list(message["tool_calls"])
        elif message["role"] == "tool" and unanswered:
            call = next((each for each in unanswered if each["id"] == message.get("tool_call_id")), unanswered[0])
            unanswered.remove(call)
            message["tool_call_id"] = call["id"]
            message.setdefault("name", call["function"]["name"])
        linked.append(message)
    return linked


def with_system_as_user(messages: Sequence[Message], start: int) -> list[Message]:
    """From `start` on, a system message joins the user's message beside it, or becomes one."""
    folded = list(messages[:start])
    after_system = False
    for message in messages[start:]:
        is_system = message["role"] == "system"
        if is_system:
            message = Message(role="user", content=message["content"])
        if (is_system or after_system) and folded and folded[-1]["role"] == message["role"] == "user":
            message = Message(role="user", content=f"{folded.pop()['content']}\n\n{message['content']}")
        folded.append(message)
        after_system = is_system
    return folded


def with_reasoning_apart(reply: Message) -> dict[str, Any]:
    """For a template that has a field for reasoning."""
    written, text = _written_thought(reply)
    message = dict(reply, content=text)
    reasoning = message.pop("reasoning_content", "") or split_thought(with_thought_opened(written)).reasoning
    return message | dict.fromkeys(_REASONING_FIELDS, reasoning) if reasoning else message


def without_reasoning(message: Message) -> Message:
    bare = message.copy()
    bare.pop("reasoning_content", None)
    return bare


def inline_reasoning(reply: Message) -> tuple[str, str]:
    """For a template that has none: the thought in its tags, and the text that follows it."""
    written, text = _written_thought(reply)
    opening, closing = TAGS.written
    reasoning = reply.get("reasoning_content")
    return (f"{opening}{reasoning}{closing}" if reasoning and not written else written), text


def _written_thought(reply: Message) -> tuple[str, str]:
    """The thought with which the content begins, as it stands there, and the text."""
    content = reply["content"]
    thought = split_thought(content if reply.get("reasoning_content") else with_thought_opened(content))
    if thought.unfinished or thought.text == content.strip():
        return "", content
    return content[: content.rindex(thought.text)], thought.text


def _complete_call(call: Mapping[str, Any], number: int) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str):
        text = arguments
        arguments = {"unparsed": text}  # most templates fail on anything but a mapping
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json_object(text or "{}", {})
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {"id": call.get("id") or numbered_call_id(number), "type": "function", "function": function}


def numbered_call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's templates insist on nine letters and digits
