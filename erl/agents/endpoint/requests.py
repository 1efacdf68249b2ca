"""A request, its response and a refusal, whichever API spells them, and what the APIs' readers share."""

from __future__ import annotations

import json
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from erl.types import Message, Reply

MODEL = "erl-policy"  # with no slash, which clients read as a provider's prefix

Body = dict[str, Any]  # a JSON object: of a request or a response, or one within them

_MAX_STOPS = 16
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
    counts_only: bool = False  # it asks how long its prompt is, and for no reply
    ignored: tuple[str, ...] = ()  # settings that the policy is not sampled with


@dataclass(frozen=True)
class ChatResponse:
    reply: Reply
    first_call: int  # how many tool calls the attempt had made before; ids go on from there
    prompt_tokens: int
    completion_tokens: int
    stop: str | None = None  # the stop string at which the reply was cut
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


def format_schema(given: Body | None, where: str, inside: str | None = None) -> dict[str, Any] | None:
    """What a format of OpenAI's asks for. Its `schema` may be `inside` another field."""
    if given is None or given.get("type") == "text":
        return None
    if given.get("type") == "json_object":
        return {"type": "object"}
    if given.get("type") != "json_schema":
        raise Refusal(f"{where}.type must be text, json_object or json_schema.", f"{where}.type")
    if inside is not None:
        return required(required(given, inside, dict, where), "schema", dict, f"{where}.{inside}")
    return required(given, "schema", dict, where)


def read_arguments(text: str) -> dict[str, Any] | str:
    """A tool call's arguments. Text that is no JSON object stays text: the model may have written it."""
    try:
        arguments = json.loads(text or "{}")
        json.dumps(arguments, allow_nan=False)  # only Python reads NaN and Infinity
    except (ValueError, RecursionError):
        return text
    return arguments if isinstance(arguments, dict) else text


def function_call(id_: str, name: str, arguments: dict[str, Any] | str) -> dict[str, Any]:
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_tool(name: str, parameters: Body | None, given: Body, where: str) -> dict[str, Any]:
    """As vLLM gives it to a template, which writes it out as JSON: its keys and their order decide the prompt's ids."""
    function = {"name": name, "description": optional(given, "description", str, where), "parameters": parameters}
    for flag in ("strict", "defer_loading"):
        if optional(given, flag, bool, where) is not None:
            function[flag] = given[flag]
    return {"type": "function", "function": function}


def with_developer_as_system(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Where there is a developer's message, vLLM joins all of them and the system's into one, which comes first."""
    if not any(message["role"] == "developer" for message in messages):
        return tuple(messages)
    roles = ("system", "developer")
    system = "\n\n".join(message["content"] for message in messages if message["role"] in roles and message["content"])
    return Message(role="system", content=system), *(message for message in messages if message["role"] not in roles)


def required_tools(tools: Sequence[dict[str, Any]], name: str | None = None) -> tuple[str, ...]:
    """`must_call`, for a `tool_choice` that names a tool, or else asks for any."""
    names = tuple(tool["function"]["name"] for tool in tools)
    if not names:
        raise Refusal("tool_choice asks for a call, but there are no tools.", "tool_choice")
    if name is not None and name not in names:
        raise Refusal(f"tool_choice names {name[:60]!r}, which is not among the tools.", "tool_choice")
    return names if name is None else (name,)


def read_text(holder: Body, name: str, where: str, kinds: Sequence[str] = ("text",)) -> str:
    """A field that is a string, or parts of these kinds."""
    if not isinstance(holder.get(name), list):
        return optional(holder, name, str, where) or ""
    texts = []
    for part, place in objects(holder[name], f"{where}.{name}"):
        if part.get("type") not in kinds:
            raise Refusal(f"{place}.type must be {kinds[0]}: the policy reads nothing else.", f"{place}.type")
        texts.append(required(part, "text", str, place))
    return "\n".join(texts)


def read_limit(body: Body, name: str) -> int | None:
    limit = optional(body, name, int)
    if limit is not None and limit < 1:
        raise Refusal(f"{name} must be at least 1.", name)
    return limit


def read_stops(stops: Sequence[Any], name: str) -> tuple[str, ...]:
    if len(stops) > _MAX_STOPS:
        raise Refusal(f"{name} may hold at most {_MAX_STOPS} strings.", name)
    return tuple(stop for stop in stops if checked(stop, str, name))


def ignored(
    body: Body, known: Collection[str], as_we_sample: Mapping[str, Sequence[Any]], groups: Sequence[str] = ()
) -> tuple[str, ...]:
    """The settings that are not `known`, unless they ask for what happens anyway. One in a group is `group.name`."""
    settings = {name: value for name, value in body.items() if name not in groups}
    for group in groups:
        settings |= {f"{group}.{name}": value for name, value in (optional(body, group, dict) or {}).items()}
    unknown = (name for name in settings if name not in known)
    return tuple(name for name in unknown if settings[name] not in (None, [], {}, *as_we_sample.get(name, ())))


def named_events(events: Iterable[Body]) -> str:
    """Server-sent events, each named by its type."""
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


def read_body(raw: bytes) -> Body:
    try:
        return checked(json.loads(raw), dict, "body")
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The body is not valid JSON: {error}") from error


def objects(given: Any, name: str) -> list[tuple[Body, str]]:
    """An array's objects, each with its place in the body."""
    places = (f"{name}[{index}]" for index in range(len(checked(given, list, name))))
    return [(checked(each, dict, place), place) for each, place in zip(given, places, strict=True)]


def optional(holder: Body, name: str, kind: type, where: str = "") -> Any:
    return None if holder.get(name) is None else required(holder, name, kind, where)


def required(holder: Body, name: str, kind: type, where: str = "") -> Any:
    return checked(holder.get(name), kind, f"{where}.{name}" if where else name)


def checked(value: Any, kind: type, where: str) -> Any:
    if type(value) is not kind:
        raise Refusal(f"{where} must be {_NOUNS[kind]}.", where)
    return value
