"""Reads the body of a chat completion request. Messages and tools take the form that vLLM gives a chat template."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from erl.types import Message

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_NOUNS = {str: "a string", int: "an integer", bool: "a boolean", list: "an array", dict: "an object"}
_MAX_STOPS = 16

_FOLLOWED = {"messages", "tools", "max_tokens", "max_completion_tokens", "stop", "stream", "stream_options"}
_NO_EFFECT = {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
_AS_WE_SAMPLE: dict[str, tuple[Any, ...]] = {  # values that ask for what happens anyway
    "n": (1,),
    "top_p": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logprobs": (False,),
    "parallel_tool_calls": (True,),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
}


@dataclass(eq=False)
class Refusal(Exception):
    """An error as OpenAI's API gives it."""

    message: str
    param: str | None = None
    status: int = 400
    code: str | None = None


@dataclass(frozen=True)
class ChatRequest:
    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()
    may_call: bool = True  # False for `tool_choice: none`: the tools are shown, and no call is read
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    stream: bool = False
    stream_usage: bool = False
    ignored: tuple[str, ...] = ()  # settings that the policy is not sampled with


def read_request(raw: bytes) -> ChatRequest:
    try:
        body = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The body is not valid JSON: {error}") from error
    _checked(body, dict, "body")
    messages = _checked(body.get("messages"), list, "messages")
    if not messages:
        raise Refusal("messages must hold at least one message.", "messages")
    if body.get("n") not in (None, 1):
        raise Refusal("n must be 1. Make one request for each reply.", "n")
    if body.get("functions"):
        raise Refusal("functions is not supported. Send them as tools.", "functions")
    tools = _optional(body, "tools", list) or []
    stream_options = _optional(body, "stream_options", dict) or {}
    return ChatRequest(
        messages=tuple(_message(each, f"messages[{index}]") for index, each in enumerate(messages)),
        tools=tuple(_tool(each, f"tools[{index}]") for index, each in enumerate(tools)),
        may_call=body.get("tool_choice") != "none",
        max_tokens=_max_tokens(body),
        stop=_stop(body.get("stop")),
        stream=bool(_optional(body, "stream", bool)),
        stream_usage=bool(_optional(stream_options, "include_usage", bool, "stream_options")),
        ignored=tuple(name for name, value in body.items() if _is_ignored(name, value)),
    )


def read_arguments(text: str) -> dict[str, Any] | str:
    """A tool call's arguments. Text that is no JSON object stays text: the model may have written it."""
    try:
        arguments = json.loads(text or "{}")
    except (ValueError, RecursionError):
        return text
    return arguments if isinstance(arguments, dict) else text


def _message(given: Any, where: str) -> Message:
    role = _checked(_checked(given, dict, where).get("role"), str, f"{where}.role")
    if role not in _ROLES:
        raise Refusal(f"{where}.role must be one of {', '.join(_ROLES)}.", f"{where}.role")
    message = Message(role=_ROLES[role], content=_content(given.get("content"), f"{where}.content"))
    name = _optional(given, "name", str, where)
    if name:
        message["name"] = name
    if role == "tool":
        message["tool_call_id"] = _checked(given.get("tool_call_id"), str, f"{where}.tool_call_id")
    if role == "assistant":
        reasoning = _optional(given, "reasoning", str, where) or _optional(given, "reasoning_content", str, where)
        if reasoning:
            message["reasoning_content"] = reasoning
        calls = _optional(given, "tool_calls", list, where)
        if calls:
            message["tool_calls"] = [_call(each, f"{where}.tool_calls[{index}]") for index, each in enumerate(calls)]
    return message


def _content(given: Any, where: str) -> str:
    if not isinstance(given, list):
        return "" if given is None else _checked(given, str, where)
    texts = []
    for index, part in enumerate(given):
        place = f"{where}[{index}]"
        if _checked(part, dict, place).get("type") != "text":
            raise Refusal(f"{place}.type must be text: the policy reads nothing else.", f"{place}.type")
        texts.append(_checked(part.get("text"), str, f"{place}.text"))
    return "\n".join(texts)


def _call(given: Any, where: str) -> dict[str, Any]:
    function = _function_of(given, where)
    arguments = function.get("arguments")
    if not isinstance(arguments, dict):
        arguments = read_arguments(_optional(function, "arguments", str, f"{where}.function") or "")
    return {
        "id": _checked(given.get("id"), str, f"{where}.id"),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _tool(given: Any, where: str) -> dict[str, Any]:
    """Templates write a schema out as JSON, so its keys and their order decide the prompt's ids."""
    function = _function_of(given, where)
    where = f"{where}.function"
    schema = {
        "name": function["name"],
        "description": _optional(function, "description", str, where),
        "parameters": _optional(function, "parameters", dict, where),
    }
    if _optional(function, "strict", bool, where) is not None:
        schema["strict"] = function["strict"]
    return {"type": "function", "function": schema}


def _function_of(given: Any, where: str) -> dict[str, Any]:
    if _checked(given, dict, where).get("type", "function") != "function":
        raise Refusal(f"{where}.type must be function.", f"{where}.type")
    function = _checked(given.get("function"), dict, f"{where}.function")
    _checked(function.get("name"), str, f"{where}.function.name")
    return function


def _max_tokens(body: dict[str, Any]) -> int | None:
    name = "max_tokens" if body.get("max_completion_tokens") is None else "max_completion_tokens"
    limit = _optional(body, name, int)
    if limit is not None and limit < 1:
        raise Refusal(f"{name} must be at least 1.", name)
    return limit


def _stop(given: Any) -> tuple[str, ...]:
    if given is None:
        return ()
    stops = given if isinstance(given, list) else [given]
    if len(stops) > _MAX_STOPS:
        raise Refusal(f"stop may hold at most {_MAX_STOPS} strings.", "stop")
    return tuple(stop for stop in stops if _checked(stop, str, "stop"))


def _is_ignored(name: str, value: Any) -> bool:
    if name in _FOLLOWED or name in _NO_EFFECT:
        return False
    return value not in (None, [], {}, *_AS_WE_SAMPLE.get(name, ()))


def _optional(holder: dict[str, Any], name: str, kind: type, where: str = "") -> Any:
    value = holder.get(name)
    return None if value is None else _checked(value, kind, f"{where}.{name}" if where else name)


def _checked(value: Any, kind: type, where: str) -> Any:
    if type(value) is not kind:
        raise Refusal(f"{where} must be {_NOUNS[kind]}.", where)
    return value
