"""OpenAI's Responses API: how it spells a request, a response, a stream of events and an error, and what it stores."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from erl.agents.endpoint import chat_completions
from erl.agents.endpoint.requests import (
    Body,
    ChatRequest,
    ChatResponse,
    Refusal,
    format_schema,
    function_call,
    function_tool,
    ignored,
    named_events,
    objects,
    optional,
    read_arguments,
    read_limit,
    read_text,
    required,
    required_tools,
    with_developer_as_system,
)
from erl.chat.messages import arguments_text, numbered_call_id
from erl.types import Message, ToolCall

_ROLES = ("system", "developer", "user", "assistant")
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")

# A custom tool takes free text. vLLM shows it to the model as a function with these parameters.
_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The freeform text payload for this tool."}},
    "required": ["input"],
    "additionalProperties": False,
}

_UNSUPPORTED = {
    "background": "Wait for the response.",
    "conversation": "Use previous_response_id, or send the history as input.",
    "prompt": "Send its text as instructions.",
}
_FOLLOWED = {"input", "instructions", "previous_response_id", "tools", "tool_choice", "max_output_tokens", "stream"}
_NO_EFFECT = {
    *chat_completions.NO_EFFECT,
    "client_metadata",
    "include",
    "reasoning.summary",
    "stream_options",
}
_AS_WE_SAMPLE: dict[str, tuple[Any, ...]] = {
    "background": (False,),
    "parallel_tool_calls": (True,),
    "text.verbosity": ("medium",),
    "top_logprobs": (0,),
    "top_p": (1,),
    "truncation": ("disabled",),
}
_ECHOED: Body = {  # what a response repeats of its request, with the defaults
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "store": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}


def read_request(body: Body) -> ChatRequest:
    """Of a body whose input is whole: see `Store.with_history`."""
    for name, way_out in _UNSUPPORTED.items():
        if body.get(name):
            raise Refusal(f"{name} is not supported. {way_out}", name)
    messages = read_messages(body)
    if not messages:
        raise Refusal("input must hold at least one message.", "input")
    tools = read_tools(body)
    choice = body.get("tool_choice")
    return ChatRequest(
        messages=messages,
        tools=tools,
        may_call=choice != "none",
        must_call=_must_call(body, tools),
        schema=format_schema(optional(optional(body, "text", dict) or {}, "format", dict, "text"), "text.format"),
        max_tokens=read_limit(body, "max_output_tokens"),
        stream=bool(optional(body, "stream", bool)),
        ignored=_ignored(body),
    )


def read_messages(body: Body) -> tuple[Message, ...]:
    instructions = optional(body, "instructions", str)
    system = [Message(role="system", content=instructions)] if instructions else []
    return with_developer_as_system([*system, *_read_items(_input(body), "input")])


def read_tools(body: Body) -> tuple[dict[str, Any], ...]:
    return tuple(_tool(name, tool, where) for name, _, tool, where in _offered(body))


def read_reply(response: Body) -> Message:
    """What a response's body says, as one message."""
    parts = _read_items(required(response, "output", list), "output")
    reply = Message(role="assistant", content="\n".join(filter(None, (part["content"] for part in parts))))
    if reasoning := "\n".join(filter(None, (part.get("reasoning_content") for part in parts))):
        reply["reasoning_content"] = reasoning
    if calls := [call for part in parts for call in part.get("tool_calls", ())]:
        reply["tool_calls"] = calls
    return reply


def _input(body: Body) -> list[Any]:
    given = body.get("input")
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    return optional(body, "input", list) or []


def _read_items(items: list[Any], name: str) -> list[Message]:
    """A reply's thought, its text and each of its calls are items, which together make one message."""
    messages: list[Message] = []
    for item, where in objects(items, name):
        part = _read_item(item, where)
        if part is None:
            continue
        if messages and _is_part_of(messages[-1], part):
            reply = messages[-1]
            reply["content"] += part["content"]
            if "reasoning_content" in part:
                reply["reasoning_content"] = part["reasoning_content"]
            if "tool_calls" in part:
                reply.setdefault("tool_calls", []).extend(part["tool_calls"])
        else:
            messages.append(part)
    return messages


def _is_part_of(reply: Message, part: Message) -> bool:
    """A second text, or a second thought, begins another message."""
    repeated = any(reply.get(field) and part.get(field) for field in ("content", "reasoning_content"))
    return reply["role"] == part["role"] == "assistant" and not repeated


def _read_item(item: Body, where: str) -> Message | None:
    kind = item.get("type") or "message"
    if kind == "message":
        if item.get("role") not in _ROLES:
            raise Refusal(f"{where}.role must be one of {', '.join(_ROLES)}.", f"{where}.role")
        return Message(role=item["role"], content=read_text(item, "content", where, _TEXT_PARTS))
    if kind == "reasoning":  # one that is only encrypted is another model's
        thought = read_text(item, "content", where, _TEXT_PARTS) or read_text(item, "summary", where, _TEXT_PARTS)
        return Message(role="assistant", content="", reasoning_content=thought) if thought else None
    if kind in ("function_call", "custom_tool_call"):
        return Message(role="assistant", content="", tool_calls=[_read_call(item, where)])
    if kind in ("function_call_output", "custom_tool_call_output"):
        output = read_text(item, "output", where, _TEXT_PARTS)
        return Message(role="tool", content=output, tool_call_id=required(item, "call_id", str, where))
    raise Refusal(f"{where}.type must be a message, reasoning, a tool's call or its output.", f"{where}.type")


def _read_call(item: Body, where: str) -> dict[str, Any]:
    arguments: dict[str, Any] | str
    if item["type"] == "custom_tool_call":
        arguments = {"input": required(item, "input", str, where)}
    else:
        arguments = read_arguments(required(item, "arguments", str, where))
    name = _flat_name(optional(item, "namespace", str, where), required(item, "name", str, where))
    return function_call(required(item, "call_id", str, where), name, arguments)


def _offered(body: Body) -> Iterator[tuple[str, str | None, Body, str]]:
    """Each tool, after the name that the model knows it by and its namespace, and before its place in the body."""
    for entry, place in objects(optional(body, "tools", list) or [], "tools"):
        namespace = None
        members = [(entry, place)]
        if entry.get("type") == "namespace":
            namespace = required(entry, "name", str, place)
            members = objects(required(entry, "tools", list, place), f"{place}.tools")
        for tool, where in members:
            if tool.get("type") not in ("function", "custom"):
                message = f"{where}.type must be function or custom. No tool is hosted here, so turn this one off."
                raise Refusal(message, f"{where}.type")
            yield _flat_name(namespace, required(tool, "name", str, where)), namespace, tool, where


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _tool(name: str, tool: Body, where: str) -> dict[str, Any]:
    if tool["type"] == "custom":
        return function_tool(name, _FREE_TEXT, {"description": tool.get("description")}, where)
    return function_tool(name, optional(tool, "parameters", dict, where), tool, where)


def _must_call(body: Body, tools: tuple[dict[str, Any], ...]) -> tuple[str, ...]:
    choice: Any = body.get("tool_choice")
    if choice in (None, "auto", "none"):
        return ()
    if choice == "required":
        return required_tools(tools)
    kind = choice.get("type") if isinstance(choice, dict) else None
    if kind in ("function", "custom"):
        chosen = [(choice, "tool_choice")]
    elif kind == "allowed_tools":
        chosen = objects(required(choice, "tools", list, "tool_choice"), "tool_choice.tools")
    else:
        raise Refusal("tool_choice must be auto, none, required, a function or allowed_tools.", "tool_choice")
    # A tool in a namespace may be chosen by its own name, unless another is known by just that.
    known_as = {tool["name"]: name for name, _, tool, _ in _offered(body)} | {name: name for name, *_ in _offered(body)}
    given = [required(tool, "name", str, where) for tool, where in chosen]
    names = tuple(name for each in given for name in required_tools(tools, known_as.get(each, each)))
    return () if kind == "allowed_tools" and choice.get("mode") != "required" else names


def _ignored(body: Body) -> tuple[str, ...]:
    names = ignored(body, {*_FOLLOWED, "text.format", *_NO_EFFECT}, _AS_WE_SAMPLE, groups=("reasoning", "text"))
    choice = body.get("tool_choice")
    if isinstance(choice, dict) and choice["type"] == "allowed_tools" and choice.get("mode") != "required":
        names += ("allowed_tools",)
    if any(tool.get("format") not in (None, {"type": "text"}) for _, _, tool, _ in _offered(body)):
        names += ("a custom tool's grammar",)
    return names


def response_body(answer: ChatResponse, body: Body) -> dict[str, Any]:
    reply = answer.reply
    status = "completed" if reply.cut is None else "incomplete"
    output: list[dict[str, Any]] = []
    if reply.reasoning:
        thought = {"type": "reasoning_text", "text": reply.reasoning}
        output.append({"type": "reasoning", "id": f"rs_{answer.id}", "summary": [], "content": [thought]})
    if reply.text or not reply.tool_calls:
        text = {"type": "output_text", "text": reply.text, "annotations": [], "logprobs": []}
        message = {"type": "message", "id": f"msg_{answer.id}", "role": "assistant", "content": [text]}
        output.append(message | {"status": status})
    offered = {name: (namespace, tool) for name, namespace, tool, _ in _offered(body)}
    for number, call in enumerate(reply.tool_calls, answer.first_call):
        item = _written_call(call, *offered.get(call.name, (None, {"type": "function", "name": call.name})))
        output.append(item | {"id": f"fc_{answer.id}{number}", "call_id": numbered_call_id(number)})
    return {
        "id": f"resp_{answer.id}",
        "object": "response",
        "created_at": int(time.time()),
        "status": status,
        "error": None,
        "incomplete_details": None if reply.cut is None else {"reason": "max_output_tokens"},
        "output": output,
        "usage": _usage(answer),
        **{name: default if body.get(name) is None else body[name] for name, default in _ECHOED.items()},
    }


def _written_call(call: ToolCall, namespace: str | None, tool: Body) -> dict[str, Any]:
    item = {"name": tool["name"], "status": "completed"}
    if namespace:
        item["namespace"] = namespace
    arguments = arguments_text(call.arguments)
    if tool["type"] == "function":
        return {"type": "function_call", **item, "arguments": arguments}
    text = None if isinstance(call.arguments, str) else call.arguments.get("input")
    return {"type": "custom_tool_call", **item, "input": text if isinstance(text, str) else arguments}


def _usage(answer: ChatResponse) -> dict[str, Any]:
    """Clients insist on the details. Reasoning is not counted apart."""
    return {
        "input_tokens": answer.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": answer.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": answer.prompt_tokens + answer.completion_tokens,
    }


def count_body(tokens: int) -> dict[str, Any]:
    return {"object": "response.input_tokens", "input_tokens": tokens}


def event_stream(response: Body, request: ChatRequest) -> str:
    """The reply is whole before the first event, so each of its parts is one delta."""
    begun: Body = response | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    events: list[Body] = [
        {"type": "response.created", "response": begun},
        {"type": "response.in_progress", "response": begun},
        *(event | {"output_index": index} for index, item in enumerate(response["output"]) for event in _events(item)),
        {"type": f"response.{response['status']}", "response": response},
    ]
    return named_events(event | {"sequence_number": number} for number, event in enumerate(events))


def _events(item: Body) -> list[dict[str, Any]]:
    empty: dict[str, Any]
    if item["type"] == "function_call":
        empty = {"arguments": ""}
        filling = _filling("function_call_arguments", "arguments", item["arguments"], name=item["name"])
    elif item["type"] == "custom_tool_call":
        empty = {"input": ""}
        filling = _filling("custom_tool_call_input", "input", item["input"])
    else:
        empty = {"content": []}
        (part,) = item["content"]
        filling = [
            {"type": "response.content_part.added", "content_index": 0, "part": part | {"text": ""}},
            *_filling(part["type"], "text", part["text"], content_index=0, logprobs=[]),
            {"type": "response.content_part.done", "content_index": 0, "part": part},
        ]
    return [
        {"type": "response.output_item.added", "item": item | empty | {"status": "in_progress"}},
        *(event | {"item_id": item["id"]} for event in filling),
        {"type": "response.output_item.done", "item": item},
    ]


def _filling(kind: str, field: str, text: str, **common: Any) -> list[dict[str, Any]]:
    return [
        {"type": f"response.{kind}.delta", "delta": text, **common},
        {"type": f"response.{kind}.done", field: text, **common},
    ]


def error_body(refusal: Refusal) -> dict[str, Any]:
    return chat_completions.error_body(replace(refusal, param="input") if refusal.param == "messages" else refusal)


class Store:
    """Responses with their whole input, for later requests to build on."""

    def __init__(self) -> None:
        self._responses: dict[str, tuple[list[Any], Body]] = {}
        self._items: dict[str, Body] = {}

    def with_history(self, body: Body) -> Body:
        """The body with the items that `previous_response_id` and references stand for. Instructions are not kept."""
        items = []
        previous = optional(body, "previous_response_id", str)
        if previous is not None:
            if previous not in self._responses:
                message = f"Previous response with id {previous[:80]!r} not found. It lasts as long as its attempt."
                raise Refusal(message, "previous_response_id", code="previous_response_not_found")
            earlier, response = self._responses[previous]
            items = [*earlier, *response["output"]]
        return body | {"input": items + [self._referred(*each) for each in objects(_input(body), "input")]}

    def add(self, body: Body, response: Body) -> None:
        """`body` is what `with_history` gave."""
        if body.get("store") is not False:
            self._responses[response["id"]] = body["input"], response
            self._items.update((item["id"], item) for item in response["output"] if "id" in item)

    def get(self, id_: str) -> Body:
        if id_ not in self._responses:
            raise Refusal(f"Response with id {id_[:80]!r} not found.", status=404)
        return self._responses[id_][1]

    def delete(self, id_: str) -> Body:
        self.get(id_)
        del self._responses[id_]
        return {"id": id_, "object": "response", "deleted": True}

    def _referred(self, item: Body, where: str) -> Body:
        if item.get("type") != "item_reference":
            return item
        id_ = required(item, "id", str, where)
        if id_ not in self._items:
            raise Refusal(f"Item with id {id_[:80]!r} not found. None is kept if store is false.", "input", status=404)
        return self._items[id_]
