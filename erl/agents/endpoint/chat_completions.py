"""OpenAI's Chat Completions API: how it spells a request, a response, a stream of events and an error."""

from __future__ import annotations

import json
import time
from typing import Any

from erl.agents.endpoint.requests import (
    ANY_OBJECT,
    MODEL,
    ChatRequest,
    ChatResponse,
    Refusal,
    checked,
    optional,
    read_arguments,
    read_body,
    required_tools,
)
from erl.chat.messages import arguments_text, numbered_call_id
from erl.types import Message, Reply, ToolCall

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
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


def read_request(raw: bytes) -> ChatRequest:
    """Messages and tools take the form that vLLM gives a chat template."""
    body = read_body(raw)
    messages = checked(body.get("messages"), list, "messages")
    if not messages:
        raise Refusal("messages must hold at least one message.", "messages")
    if body.get("n") not in (None, 1):
        raise Refusal("n must be 1. Make one request for each reply.", "n")
    if body.get("functions"):
        raise Refusal("functions is not supported. Send them as tools.", "functions")
    tools = tuple(_tool(each, f"tools[{index}]") for index, each in enumerate(optional(body, "tools", list) or []))
    stream_options = optional(body, "stream_options", dict) or {}
    return ChatRequest(
        messages=tuple(_read_message(each, f"messages[{index}]") for index, each in enumerate(messages)),
        tools=tools,
        may_call=body.get("tool_choice") != "none",
        must_call=_must_call(body.get("tool_choice"), tools),
        schema=_schema(optional(body, "response_format", dict)),
        max_tokens=_max_tokens(body),
        stop=_stop(body.get("stop")),
        stream=bool(optional(body, "stream", bool)),
        stream_usage=bool(optional(stream_options, "include_usage", bool, "stream_options")),
        ignored=tuple(name for name, value in body.items() if _is_ignored(name, value)),
    )


def _read_message(given: Any, where: str) -> Message:
    role = checked(checked(given, dict, where).get("role"), str, f"{where}.role")
    if role not in _ROLES:
        raise Refusal(f"{where}.role must be one of {', '.join(_ROLES)}.", f"{where}.role")
    message = Message(role=_ROLES[role], content=_content(given.get("content"), f"{where}.content"))
    name = optional(given, "name", str, where)
    if name:
        message["name"] = name
    if role == "tool":
        message["tool_call_id"] = checked(given.get("tool_call_id"), str, f"{where}.tool_call_id")
    if role == "assistant":
        reasoning = optional(given, "reasoning", str, where) or optional(given, "reasoning_content", str, where)
        if reasoning:
            message["reasoning_content"] = reasoning
        calls = optional(given, "tool_calls", list, where)
        if calls:
            message["tool_calls"] = [
                _read_call(each, f"{where}.tool_calls[{index}]") for index, each in enumerate(calls)
            ]
    return message


def _content(given: Any, where: str) -> str:
    if not isinstance(given, list):
        return "" if given is None else checked(given, str, where)
    texts = []
    for index, part in enumerate(given):
        place = f"{where}[{index}]"
        if checked(part, dict, place).get("type") != "text":
            raise Refusal(f"{place}.type must be text: the policy reads nothing else.", f"{place}.type")
        texts.append(checked(part.get("text"), str, f"{place}.text"))
    return "\n".join(texts)


def _read_call(given: Any, where: str) -> dict[str, Any]:
    function = _function_of(given, where)
    arguments = function.get("arguments")
    if not isinstance(arguments, dict):
        arguments = read_arguments(optional(function, "arguments", str, f"{where}.function") or "")
    return {
        "id": checked(given.get("id"), str, f"{where}.id"),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _tool(given: Any, where: str) -> dict[str, Any]:
    """Templates write a schema out as JSON, so its keys and their order decide the prompt's ids."""
    function = _function_of(given, where)
    where = f"{where}.function"
    schema = {
        "name": function["name"],
        "description": optional(function, "description", str, where),
        "parameters": optional(function, "parameters", dict, where),
    }
    if optional(function, "strict", bool, where) is not None:
        schema["strict"] = function["strict"]
    return {"type": "function", "function": schema}


def _function_of(given: Any, where: str) -> dict[str, Any]:
    if checked(given, dict, where).get("type", "function") != "function":
        raise Refusal(f"{where}.type must be function.", f"{where}.type")
    function = checked(given.get("function"), dict, f"{where}.function")
    checked(function.get("name"), str, f"{where}.function.name")
    return function


def _must_call(choice: Any, tools: tuple[dict[str, Any], ...]) -> tuple[str, ...]:
    if choice in (None, "auto", "none"):
        return ()
    if choice == "required":
        return required_tools(tools)
    if not isinstance(choice, dict):
        raise Refusal("tool_choice must be auto, none, required or a function.", "tool_choice")
    return required_tools(tools, _function_of(choice, "tool_choice")["name"])


def _schema(given: dict[str, Any] | None) -> dict[str, Any] | None:
    if given is None or given.get("type") == "text":
        return None
    if given.get("type") == "json_object":
        return ANY_OBJECT
    if given.get("type") != "json_schema":
        raise Refusal("response_format.type must be text, json_object or json_schema.", "response_format.type")
    named = checked(given.get("json_schema"), dict, "response_format.json_schema")
    return checked(named.get("schema"), dict, "response_format.json_schema.schema")


def _max_tokens(body: dict[str, Any]) -> int | None:
    name = "max_tokens" if body.get("max_completion_tokens") is None else "max_completion_tokens"
    limit = optional(body, name, int)
    if limit is not None and limit < 1:
        raise Refusal(f"{name} must be at least 1.", name)
    return limit


def _stop(given: Any) -> tuple[str, ...]:
    if given is None:
        return ()
    stops = given if isinstance(given, list) else [given]
    if len(stops) > _MAX_STOPS:
        raise Refusal(f"stop may hold at most {_MAX_STOPS} strings.", "stop")
    return tuple(stop for stop in stops if checked(stop, str, "stop"))


def _is_ignored(name: str, value: Any) -> bool:
    if name in _FOLLOWED or name in _NO_EFFECT:
        return False
    return value not in (None, [], {}, *_AS_WE_SAMPLE.get(name, ()))


def response_body(answer: ChatResponse) -> dict[str, Any]:
    choice = _choice(message=_written_message(answer), finish_reason=_finish_reason(answer.reply))
    return _head(answer, "chat.completion") | {"choices": [choice], "usage": _usage(answer)}


def event_stream(answer: ChatResponse, request: ChatRequest) -> str:
    """The reply is whole before the first event, so each of its parts is one delta."""
    message = _written_message(answer)
    calls = message.pop("tool_calls", [])
    deltas = [message, *({"tool_calls": [{"index": index, **call}]} for index, call in enumerate(calls))]
    choices = [_choice(delta=delta, finish_reason=None) for delta in deltas]
    choices.append(_choice(delta={}, finish_reason=_finish_reason(answer.reply)))
    head = _head(answer, "chat.completion.chunk")
    chunks = [head | {"choices": [choice]} for choice in choices]
    if request.stream_usage:
        chunks.append(head | {"choices": [], "usage": _usage(answer)})
    return "".join(f"data: {event}\n\n" for event in [*map(json.dumps, chunks), "[DONE]"])


def error_body(refusal: Refusal) -> dict[str, Any]:
    error = {"message": refusal.message, "type": "invalid_request_error", "param": refusal.param, "code": refusal.code}
    return {"error": error}


def models_body() -> dict[str, Any]:
    return {"object": "list", "data": [{"id": MODEL, "object": "model", "created": 0, "owned_by": "erl"}]}


def _written_message(answer: ChatResponse) -> dict[str, Any]:
    reply = answer.reply
    message: dict[str, Any] = {"role": "assistant", "content": reply.text}
    if reply.reasoning:  # clients know it by either name
        message["reasoning"] = reply.reasoning
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        message["content"] = reply.text or None
        message["tool_calls"] = [
            _written_call(call, number) for number, call in enumerate(reply.tool_calls, answer.first_call)
        ]
    return message


def _written_call(call: ToolCall, number: int) -> dict[str, Any]:
    function = {"name": call.name, "arguments": arguments_text(call.arguments)}
    return {"id": numbered_call_id(number), "type": "function", "function": function}


def _finish_reason(reply: Reply) -> str:
    if reply.cut is not None:  # even after whole calls, as the model may have meant to make more
        return "length"
    return "tool_calls" if reply.tool_calls else "stop"


def _choice(**parts: Any) -> dict[str, Any]:
    return {"index": 0, "logprobs": None, **parts}


def _head(answer: ChatResponse, kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{answer.id}", "object": kind, "created": int(time.time()), "model": MODEL}


def _usage(answer: ChatResponse) -> dict[str, int]:
    return {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.completion_tokens,
        "total_tokens": answer.prompt_tokens + answer.completion_tokens,
    }
