"""Writes a reply as OpenAI's API does: whole, or as a stream of events."""

from __future__ import annotations

import json
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from erl.agents.endpoint.requests import Refusal
from erl.chat.messages import numbered_call_id
from erl.types import Reply, ToolCall

MODEL = "erl-policy"  # with no slash, which clients read as a provider's prefix


@dataclass(frozen=True)
class Answer:
    reply: Reply
    first_call: int  # how many tool calls the attempt had made before; ids go on from there
    prompt_tokens: int
    completion_tokens: int
    id: str = field(default_factory=lambda: f"chatcmpl-{uuid.uuid4().hex}")


def arguments_text(call: ToolCall) -> str:
    return call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments, ensure_ascii=False)


def completion_body(answer: Answer) -> dict[str, Any]:
    choice = _choice(message=_message(answer), finish_reason=_finish_reason(answer.reply))
    return _head(answer, "chat.completion") | {"choices": [choice], "usage": _usage(answer)}


def event_stream(answer: Answer, with_usage: bool) -> str:
    """The reply is whole before the first event, so each of its parts is one delta."""
    message = _message(answer)
    calls = message.pop("tool_calls", [])
    deltas = [message, *({"tool_calls": [{"index": index, **call}]} for index, call in enumerate(calls))]
    choices = [_choice(delta=delta, finish_reason=None) for delta in deltas]
    choices.append(_choice(delta={}, finish_reason=_finish_reason(answer.reply)))
    head = _head(answer, "chat.completion.chunk")
    chunks = [head | {"choices": [choice]} for choice in choices]
    if with_usage:
        chunks.append(head | {"choices": [], "usage": _usage(answer)})
    return "".join(f"data: {event}\n\n" for event in [*map(json.dumps, chunks), "[DONE]"])


def error_body(refusal: Refusal) -> dict[str, Any]:
    error = {"message": refusal.message, "type": "invalid_request_error", "param": refusal.param, "code": refusal.code}
    return {"error": error}


def models_body() -> dict[str, Any]:
    return {"object": "list", "data": [{"id": MODEL, "object": "model", "created": 0, "owned_by": "erl"}]}


def _message(answer: Answer) -> dict[str, Any]:
    reply = answer.reply
    message: dict[str, Any] = {"role": "assistant", "content": reply.text}
    if reply.reasoning:  # clients know it by either name
        message["reasoning"] = reply.reasoning
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        message["content"] = reply.text or None
        message["tool_calls"] = [_call(call, number) for number, call in enumerate(reply.tool_calls, answer.first_call)]
    return message


def _call(call: ToolCall, number: int) -> dict[str, Any]:
    function = {"name": call.name, "arguments": arguments_text(call)}
    return {"id": numbered_call_id(number), "type": "function", "function": function}


def _finish_reason(reply: Reply) -> str:
    if reply.cut is not None:  # even after whole calls, as the model may have meant to make more
        return "length"
    return "tool_calls" if reply.tool_calls else "stop"


def _choice(**parts: Any) -> dict[str, Any]:
    return {"index": 0, "logprobs": None, **parts}


def _head(answer: Answer, kind: str) -> dict[str, Any]:
    return {"id": answer.id, "object": kind, "created": int(time.time()), "model": MODEL}


def _usage(answer: Answer) -> dict[str, int]:
    return {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.completion_tokens,
        "total_tokens": answer.prompt_tokens + answer.completion_tokens,
    }
