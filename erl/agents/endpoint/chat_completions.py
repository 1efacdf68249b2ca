"""OpenAI's Chat Completions API: how it spells a request, a response, a stream of events and an error."""

from __future__ import annotations

import json
import time
from typing import Any

from erl.agents.endpoint.requests import (
    Body,
    ChatRequest,
    ChatResponse,
    Refusal,
    checked,
    format_schema,
    function_call,
    function_tool,
    ignored,
    objects,
    optional,
    read_arguments,
    read_limit,
    read_stops,
    read_text,
    required,
    required_tools,
    with_developer_as_system,
)
from erl.chat.messages import arguments_text, numbered_call_id
from erl.types import Message, Reply, ToolCall

_ROLES = ("system", "developer", "user", "assistant", "tool")

_FOLLOWED = {"messages", "tools", "max_tokens", "max_completion_tokens", "stop", "stream", "stream_options"}
_FOLLOWED |= {"tool_choice", "response_format"}
NO_EFFECT = {"model", "user", "metadata", "store", "service_tier", "safety_identifier"}
NO_EFFECT |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
_AS_WE_SAMPLE: dict[str, tuple[Any, ...]] = {  # values that ask for what happens anyway
    "n": (1,),
    "top_p": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logprobs": (False,),
    "parallel_tool_calls": (True,),
}


def read_request(body: Body) -> ChatRequest:
    """Messages and tools take the form that vLLM gives a chat template."""
    messages = read_messages(body)
    if not messages:
        raise Refusal("messages must hold at least one message.", "messages")
    if body.get("n") not in (None, 1):
        raise Refusal("n must be 1. Make one request for each reply.", "n")
    if body.get("functions"):
        raise Refusal("functions is not supported. Send them as tools.", "functions")
    tools = read_tools(body)
    stop = body.get("stop")
    stream_options = optional(body, "stream_options", dict) or {}
    return ChatRequest(
        messages=messages,
        tools=tools,
        may_call=body.get("tool_choice") != "none",
        must_call=_must_call(body.get("tool_choice"), tools),
        schema=format_schema(optional(body, "response_format", dict), "response_format", inside="json_schema"),
        max_tokens=read_limit(
            body, "max_tokens" if body.get("max_completion_tokens") is None else "max_completion_tokens"
        ),
        stop=() if stop is None else read_stops(stop if isinstance(stop, list) else [stop], "stop"),
        stream=bool(optional(body, "stream", bool)),
        stream_usage=bool(optional(stream_options, "include_usage", bool, "stream_options")),
        ignored=ignored(body, _FOLLOWED | NO_EFFECT, _AS_WE_SAMPLE),
    )


def read_messages(body: Body) -> tuple[Message, ...]:
    return with_developer_as_system([_read_message(*each) for each in objects(body.get("messages"), "messages")])


def read_tools(body: Body) -> tuple[dict[str, Any], ...]:
    return tuple(_tool(*each) for each in objects(optional(body, "tools", list) or [], "tools"))


def read_reply(response: Body) -> Message:
    """What a response's body says: the message of its first choice."""
    choices = objects(response.get("choices"), "choices")
    if not choices:
        raise Refusal("choices must hold a reply.", "choices")
    choice, where = choices[0]
    return _read_message(required(choice, "message", dict, where) | {"role": "assistant"}, f"{where}.message")


def _read_message(given: Body, where: str) -> Message:
    role = required(given, "role", str, where)
    if role not in _ROLES:
        raise Refusal(f"{where}.role must be one of {', '.join(_ROLES)}.", f"{where}.role")
    message = Message(role=role, content=read_text(given, "content", where))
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
            message["tool_calls"] = [_read_call(*each) for each in objects(calls, f"{where}.tool_calls")]
    return message


def _read_call(given: Any, where: str) -> dict[str, Any]:
    function = _function_of(given, where)
    arguments = function.get("arguments")
    if not isinstance(arguments, dict):
        arguments = read_arguments(optional(function, "arguments", str, f"{where}.function") or "")
    return function_call(required(given, "id", str, where), function["name"], arguments)


def _tool(given: Body, where: str) -> dict[str, Any]:
    function = _function_of(given, where)
    where = f"{where}.function"
    return function_tool(function["name"], optional(function, "parameters", dict, where), function, where)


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


def response_body(answer: ChatResponse, body: Body) -> dict[str, Any]:
    return {
        "id": f"chatcmpl-{answer.id}",
        "object": "chat.completion",
        "created": int(time.time()),
        "choices": [_choice(message=_written_message(answer), finish_reason=_finish_reason(answer.reply))],
        "usage": _usage(answer),
    }


def event_stream(response: Body, request: ChatRequest) -> str:
    """The reply is whole before the first event, so each of its parts is one delta."""
    (whole,) = response["choices"]
    message = dict(whole["message"])
    calls = message.pop("tool_calls", [])
    deltas = [message, *({"tool_calls": [{"index": index, **call}]} for index, call in enumerate(calls))]
    choices = [_choice(delta=delta, finish_reason=None) for delta in deltas]
    choices.append(_choice(delta={}, finish_reason=whole["finish_reason"]))
    head = {name: response[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    chunks = [head | {"choices": [choice]} for choice in choices]
    if request.stream_usage:
        chunks.append(head | {"choices": [], "usage": response["usage"]})
    return "".join(f"data: {event}\n\n" for event in [*map(json.dumps, chunks), "[DONE]"])


def error_body(refusal: Refusal) -> dict[str, Any]:
    error = {"message": refusal.message, "type": "invalid_request_error", "param": refusal.param, "code": refusal.code}
    return {"error": error}


def model_body(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "erl"}


def models_body(name: str) -> dict[str, Any]:
    return {"object": "list", "data": [model_body(name)]}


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


def _usage(answer: ChatResponse) -> dict[str, int]:
    return {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.completion_tokens,
        "total_tokens": answer.prompt_tokens + answer.completion_tokens,
    }
