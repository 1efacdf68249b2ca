"""A request, its response and a refusal, whichever API spells them, and what the APIs' readers share."""

from __future__ import annotations

import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from erl.types import Message, Reply

MODEL = "erl-policy"  # with no slash, which clients read as a provider's prefix

ANY_OBJECT = {"type": "object"}  # the schema of `json_object`

_NOUNS = {str: "a string", int: "an integer", bool: "a boolean", list: "an array", dict: "an object"}


@dataclass(eq=False)
class Refusal(Exception):
    """The error that a request is answered with."""

    message: str
    param: str | None = None
    status: int = 400
    code: str | None = None


@dataclass(frozen=True)
class ChatRequest:
    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()
    may_call: bool = True  # False for `tool_choice: none`: the tools are shown, and no call is read
    must_call: tuple[str, ...] = ()  # the names of tools of which one must be called
    schema: dict[str, Any] | None = None  # JSON Schema, for the reply's text
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    stream: bool = False
    stream_usage: bool = False
    ignored: tuple[str, ...] = ()  # settings that the policy is not sampled with


@dataclass(frozen=True)
class ChatResponse:
    reply: Reply
    first_call: int  # how many tool calls the attempt had made before; ids go on from there
    prompt_tokens: int
    completion_tokens: int
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


def read_arguments(text: str) -> dict[str, Any] | str:
    """A tool call's arguments. Text that is no JSON object stays text: the model may have written it."""
    try:
        arguments = json.loads(text or "{}")
    except (ValueError, RecursionError):
        return text
    return arguments if isinstance(arguments, dict) else text


def required_tools(tools: Sequence[dict[str, Any]], name: str | None = None) -> tuple[str, ...]:
    """`must_call`, for a `tool_choice` that names a tool, or else asks for any."""
    names = tuple(tool["function"]["name"] for tool in tools)
    if not names:
        raise Refusal("tool_choice asks for a call, but there are no tools.", "tool_choice")
    if name is not None and name not in names:
        raise Refusal(f"tool_choice names {name[:60]!r}, which is not among the tools.", "tool_choice")
    return names if name is None else (name,)


def read_body(raw: bytes) -> dict[str, Any]:
    try:
        return checked(json.loads(raw), dict, "body")
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The body is not valid JSON: {error}") from error


def optional(holder: dict[str, Any], name: str, kind: type, where: str = "") -> Any:
    value = holder.get(name)
    return None if value is None else checked(value, kind, f"{where}.{name}" if where else name)


def checked(value: Any, kind: type, where: str) -> Any:
    if type(value) is not kind:
        raise Refusal(f"{where} must be {_NOUNS[kind]}.", where)
    return value
