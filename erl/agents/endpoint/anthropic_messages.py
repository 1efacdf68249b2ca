"""Anthropic's Messages API: how it spells a request, a response, a stream of events and an error."""

from __future__ import annotations

import functools
import json
from dataclasses import replace
from typing import Any

import jinja2.sandbox

from erl.agents.endpoint.requests import (
    Body,
    ChatRequest,
    ChatResponse,
    Refusal,
    function_call,
    function_tool,
    ignored,
    named_events,
    objects,
    optional,
    read_arguments,
    read_limit,
    read_stops,
    required,
    required_tools,
)
from erl.chat.messages import arguments_text, numbered_call_id
from erl.types import Message, ToolCall

_ROLES = ("user", "assistant", "system")
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_BLOCKS = {  # that each may hold
    "system": ("text", *_TOOL_CHANGES),
    "tool_result": ("text", "tool_reference"),
    "user": ("text", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}
_BILLING = "x-anthropic-billing-header"  # opens a block of Claude Code's that changes with each request; vLLM drops it
_UNPARSED = "unparsed"  # a call's input must be an object, so text that is none goes under this key

_UNSUPPORTED = ("container", "mcp_servers")
_NO_THREADS = "thread_unsupported_request"  # on this code Anthropic's client goes on with whole histories
_FOLLOWED = {"system", "messages", "tools", "tool_choice.type", "tool_choice.name", "output_config.format"}
_FOLLOWED |= {"output_format", "max_tokens", "stop_sequences", "stream"}
_NO_EFFECT = {"model", "metadata", "cache_control", "service_tier", "inference_geo", "speed"}
_AS_WE_SAMPLE: dict[str, tuple[Any, ...]] = {"top_p": (1,), "tool_choice.disable_parallel_tool_use": (False,)}

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}


def read_request(body: Body) -> ChatRequest:
    for name in _UNSUPPORTED:
        if body.get(name):
            raise Refusal(f"{name} is not supported. No tool is hosted here, so have the agent run its own.", name)
    if body.get("thread"):
        raise Refusal("thread is not supported. Send the whole history with each request.", "thread", code=_NO_THREADS)
    messages = read_messages(body)
    if not body["messages"] or not messages:
        raise Refusal("messages must hold at least one message.", "messages")
    if messages[-1]["role"] == "assistant":
        raise Refusal("Assistant message prefill is not supported. End messages with the user's.", "messages")
    tools = read_tools(body)
    choice = optional(body, "tool_choice", dict) or {"type": "auto"}
    return ChatRequest(
        messages=messages,
        tools=tools,
        may_call=choice.get("type") != "none",
        must_call=_must_call(choice, tools),
        schema=_schema(body),
        max_tokens=read_limit(body, "max_tokens"),
        stop=read_stops(optional(body, "stop_sequences", list) or [], "stop_sequences"),
        stream=bool(optional(body, "stream", bool)),
        ignored=ignored(body, _FOLLOWED | _NO_EFFECT, _AS_WE_SAMPLE, groups=("tool_choice", "output_config")),
    )


def read_messages(body: Body) -> tuple[Message, ...]:
    messages = [] if body.get("system") is None else _system(_blocks(body["system"], "system", "system"))
    for given, where in objects(required(body, "messages", list), "messages"):
        role = required(given, "role", str, where)
        if role not in _ROLES:
            raise Refusal(f"{where}.role must be one of {', '.join(_ROLES)}.", f"{where}.role")
        blocks = _blocks(given.get("content"), role, f"{where}.content")
        if role == "assistant":
            messages.append(_assistant(blocks))
        else:
            messages += _system(blocks) if role == "system" else _user(blocks, isinstance(given["content"], str))
    return tuple(messages)


def read_tools(body: Body) -> tuple[dict[str, Any], ...]:
    """Those in effect at the conversation's end, since a system message may add and remove them."""
    tools = {required(tool, "name", str, where): (tool, where) for tool, where in _listed(body, "tools")}
    removed: set[str] = set()
    for kind, change, where in _tool_changes(body):
        if change.get("type") == "tool_definition":
            tool = required(change, "definition", dict, where)
            name = required(tool, "name", str, f"{where}.definition")
            tools[name] = tool, f"{where}.definition"
        elif (name := required(change, "name", str, where)) in tools:
            tools[name] = tools[name][0] | {"defer_loading": None}, tools[name][1]
        else:
            raise Refusal(f"{where}.name is {name[:60]!r}, which is not among the tools.", f"{where}.name")
        removed = removed | {name} if kind == "tool_removal" else removed - {name}
    return tuple(_tool(name, *given) for name, given in tools.items() if name not in removed)


def read_reply(response: Body) -> Message:
    """What a response's body says, as one message."""
    return _assistant(_blocks(response.get("content"), "assistant", "content"))


def for_template(request: ChatRequest, template: str) -> ChatRequest:
    """Claude Code sends system messages in mid-chat. vLLM joins them to the first if the template would refuse them."""
    if all(message["role"] != "system" for message in request.messages[1:]) or _takes_later_system(template):
        return request
    system = "".join(message["content"] for message in request.messages if message["role"] == "system")
    turns = (message for message in request.messages if message["role"] != "system")
    return replace(request, messages=(Message(role="system", content=system), *turns))


@functools.cache
def _takes_later_system(template: str) -> bool:
    """vLLM's own trial, which has none of transformers' helpers, so that a template which needs one fails it too."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"])
    messages = [Message(role=role, content="t") for role in ("system", "user") * 2]
    try:
        environment.from_string(template).render(messages=messages, add_generation_prompt=False)
    except (jinja2.TemplateError, TypeError):
        return False
    return True


def _listed(body: Body, name: str) -> list[tuple[Body, str]]:
    return objects(optional(body, name, list) or [], name)


def _tool_changes(body: Body) -> list[tuple[str, Body, str]]:
    return [
        (block["type"], required(block, "tool", dict, where), f"{where}.tool")
        for message, place in _listed(body, "messages")
        if message.get("role") == "system"
        for block, where in _blocks(message.get("content"), "system", f"{place}.content")
        if block["type"] in _TOOL_CHANGES
    ]


def _blocks(content: Any, holder: str, name: str) -> list[tuple[Body, str]]:
    """Each with its place in the body."""
    if isinstance(content, str):
        return [({"type": "text", "text": content}, name)]
    blocks = objects(content, name)
    for block, where in blocks:
        if block.get("type") not in _BLOCKS[holder]:
            kinds = " or ".join(_BLOCKS[holder])
            raise Refusal(f"{where}.type must be {kinds}: the policy reads nothing else.", f"{where}.type")
    return blocks


def _texts(blocks: list[tuple[Body, str]], kind: str) -> list[str]:
    texts = (required(block, kind, str, where) for block, where in blocks if block["type"] == kind)
    return [text for text in texts if text]


def _system(blocks: list[tuple[Body, str]]) -> list[Message]:
    text = "".join(text for text in _texts(blocks, "text") if not text.startswith(_BILLING))  # as vLLM joins them
    return [Message(role="system", content=text)] if text else []


def _user(blocks: list[tuple[Body, str]], even_if_empty: bool) -> list[Message]:
    """The tools' results, and then what the user says."""
    messages = [each for block, where in blocks if block["type"] == "tool_result" for each in _result(block, where)]
    text = "\n".join(_texts(blocks, "text"))
    if text or even_if_empty:
        messages.append(Message(role="user", content=text))
    return messages


def _result(block: Body, where: str) -> list[Message]:
    """The names that a search for tools found are a second result, as in vLLM."""
    call_id = required(block, "tool_use_id", str, where)
    parts = _blocks(block.get("content") or [], "tool_result", f"{where}.content")
    texts = [required(part, "text", str, place) for part, place in parts if part["type"] == "text"]
    names = [required(part, "tool_name", str, place) for part, place in parts if part["type"] == "tool_reference"]
    contents = [texts, names] if names else [texts]
    return [Message(role="tool", content="\n".join(lines), tool_call_id=call_id) for lines in contents]


def _assistant(blocks: list[tuple[Body, str]]) -> Message:
    message = Message(role="assistant", content="\n".join(_texts(blocks, "text")))
    if reasoning := "".join(_texts(blocks, "thinking")):
        message["reasoning_content"] = reasoning
    if calls := [_read_call(block, where) for block, where in blocks if block["type"] == "tool_use"]:
        message["tool_calls"] = calls
    return message


def _read_call(block: Body, where: str) -> dict[str, Any]:
    arguments = required(block, "input", dict, where)
    if arguments.keys() == {_UNPARSED} and isinstance(arguments[_UNPARSED], str):
        arguments = arguments[_UNPARSED]
    return function_call(required(block, "id", str, where), required(block, "name", str, where), arguments)


def _tool(name: str, tool: Body, where: str) -> dict[str, Any]:
    if tool.get("type") not in (None, "custom"):
        message = f"{where}.type must be custom. The policy knows none of Anthropic's tools, so give an input_schema."
        raise Refusal(message, f"{where}.type")
    schema = required(tool, "input_schema", dict, where)
    parameters = schema | {"type": schema.get("type", "object")}
    return function_tool(name, parameters, tool, where)


def _must_call(choice: Body, tools: tuple[dict[str, Any], ...]) -> tuple[str, ...]:
    kind = choice.get("type")
    if kind in ("auto", "none"):
        return ()
    if kind not in ("any", "tool"):
        raise Refusal("tool_choice.type must be auto, none, any or tool.", "tool_choice.type")
    return required_tools(tools, required(choice, "name", str, "tool_choice") if kind == "tool" else None)


def _schema(body: Body) -> dict[str, Any] | None:
    where = "output_config.format"
    given = optional(optional(body, "output_config", dict) or {}, "format", dict, "output_config")
    if given is None:
        where = "output_format"  # its name in the beta
        given = optional(body, where, dict)
    if given is None:
        return None
    if given.get("type") != "json_schema":
        raise Refusal(f"{where}.type must be json_schema.", f"{where}.type")
    return required(given, "schema", dict, where)


def response_body(answer: ChatResponse, body: Body) -> dict[str, Any]:
    reply = answer.reply
    content: list[dict[str, Any]] = []
    if reply.reasoning:  # clients drop a thought that has no signature
        content.append({"type": "thinking", "thinking": reply.reasoning, "signature": answer.id})
    if reply.text or not reply.tool_calls:
        content.append({"type": "text", "text": reply.text})
    content += [_written_call(call, number) for number, call in enumerate(reply.tool_calls, answer.first_call)]
    stop_reason = _stop_reason(answer)
    return {
        "id": f"msg_{answer.id}",
        "type": "message",
        "role": "assistant",
        "content": content,
        "stop_reason": stop_reason,
        "stop_sequence": answer.stop if stop_reason == "stop_sequence" else None,
        "usage": {
            "input_tokens": answer.prompt_tokens,
            "output_tokens": answer.completion_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": 0,
        },
    }


def _written_call(call: ToolCall, number: int) -> dict[str, Any]:
    arguments = read_arguments(arguments_text(call.arguments))
    if isinstance(arguments, str):
        arguments = {_UNPARSED: arguments}
    return {"type": "tool_use", "id": numbered_call_id(number), "name": call.name, "input": arguments}


def _stop_reason(answer: ChatResponse) -> str:
    if answer.reply.cut is not None:  # even after whole calls, as the model may have meant to make more
        return "max_tokens"
    if answer.reply.tool_calls:
        return "tool_use"
    return "end_turn" if answer.stop is None else "stop_sequence"


def count_body(tokens: int) -> dict[str, Any]:
    return {"input_tokens": tokens}


def event_stream(response: Body, request: ChatRequest) -> str:
    """The reply is whole before the first event, so each of its parts is one delta."""
    ending = {"stop_reason": response["stop_reason"], "stop_sequence": response["stop_sequence"]}
    begun: Body = response | dict.fromkeys(ending) | {"content": [], "usage": response["usage"] | {"output_tokens": 0}}
    events: list[Body] = [
        {"type": "message_start", "message": begun},
        *(event | {"index": index} for index, block in enumerate(response["content"]) for event in _events(block)),
        {"type": "message_delta", "delta": ending, "usage": response["usage"]},
        {"type": "message_stop"},
    ]
    return named_events(events)


def _events(block: Body) -> list[dict[str, Any]]:
    empty: dict[str, Any]
    if block["type"] == "tool_use":
        empty = {"input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    else:
        empty = {field: "" for field in block if field != "type"}
        deltas = [{"type": f"{field}_delta", field: block[field]} for field in empty]
    return [
        {"type": "content_block_start", "content_block": block | empty},
        *({"type": "content_block_delta", "delta": delta} for delta in deltas),
        {"type": "content_block_stop"},
    ]


def error_body(refusal: Refusal) -> dict[str, Any]:
    message = refusal.message
    if refusal.code == "context_length_exceeded":  # this API has no codes, so harnesses look for these words
        message = f"prompt is too long: {message}"
    error: Body = {"type": _ERROR_TYPES.get(refusal.status, "invalid_request_error"), "message": message}
    if refusal.code == _NO_THREADS:
        error["details"] = {"error_code": _NO_THREADS}
    return {"type": "error", "error": error, "request_id": None}


def model_body(name: str) -> dict[str, Any]:
    return {
        "id": name,
        "type": "model",
        "display_name": name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
    }


def models_body(name: str) -> dict[str, Any]:
    return {"data": [model_body(name)], "has_more": False, "first_id": name, "last_id": name}
