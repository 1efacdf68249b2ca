"""A row that holds a chat, in OpenAI's form or ShareGPT's. Demonstrations and logs are both read through here."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from erl.errors import InputError
from erl.tasks.files import Row
from erl.tasks.tool_results import in_call_order
from erl.types import Message

CHAT_COLUMNS = ("messages", "conversations", "conversation")
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
}

# As OpenAI, ms-swift, slime, axolotl, LLaMA-Factory, TRL and published logs of agents name them.
SWITCHES = (
    *("weight", "loss", "loss_mask", "step_loss_mask", "loss_scale", "loss_weight"),
    *("train", "training", "trainable", "train_detail", "train_details"),
)
OUTCOMES = ("reward", "kto_tag", "success", "resolved", "is_correct")
LABELS = ("label", "correct")  # these may hold a class or an answer instead
GOOD_WORDS = ("true", "yes", "good", "chosen", "correct", "desirable", "thumbs_up")
BAD_WORDS = ("false", "bad", "rejected", "incorrect", "wrong", "undesirable", "thumbs_down", "fail", "failed")


class Flaw(Enum):
    """What a demonstration must not have, but real logs do."""

    MEDIA = auto()
    NO_TEXT = auto()
    UNASKED = auto()  # a reply that follows no message of the user's or a tool's
    ARGUMENTS = auto()  # of a call, which are no JSON object and stay text


@dataclass
class WrittenChat:
    messages: list[Message] = field(default_factory=list)
    tools: tuple[dict[str, Any], ...] = ()
    items: list[list[Row]] = field(default_factory=list)  # for each message, the objects that spell it, and their parts
    flaws: list[tuple[int, Flaw, str]] = field(default_factory=list)  # the message's index, and the error's text

    @property
    def replies(self) -> list[int]:
        return [index for index, message in enumerate(self.messages) if message["role"] == "assistant"]


def read_chat(row: Row) -> WrittenChat:
    given = _objects(row.find(*CHAT_COLUMNS))
    if given is None:
        raise InputError(
            f"{row.where}: expected `messages`, a list of objects with `role` and `content`, "
            "or ShareGPT's `conversations`."
        )
    chat = WrittenChat(_system_column(row, given))
    chat.items = [[] for _ in chat.messages]
    chat.flaws = [(0, flaw, text) for flaw, text in _media(row)]
    for number, item in enumerate(given, 1):
        _add(chat, Row(item, f"{row.where}: message {number}", number))
    chat.messages = in_call_order(chat.messages, row.where)
    functions = _functions(row.find("tools", "functions"), f"{row.where}: `tools`")
    chat.tools = tuple({"type": "function", "function": function} for function in functions)
    return chat


def is_set(row: Row, name: str) -> bool | None:
    """A flag that says neither yes nor no, such as a weight of 0.5, is refused."""
    value = row.find(name)
    if value is None:
        return None
    word = said(value)
    if word in (*GOOD_WORDS, 1):
        return True
    if word in (*BAD_WORDS, "no") or (isinstance(word, float) and word <= 0):
        return False
    raise InputError(
        f"{row.where}: `{name}` is {value!r:.60}, but a reply is either imitated or not. "
        "Make it 1 or 0, or drop it to imitate every reply."
    )


def is_switched_off(row: Row) -> bool:
    is_masked = is_set(row, "masked")  # torchtune's flag
    return is_masked or any(is_set(row, name) is False for name in SWITCHES)


def said(value: object) -> float | str:
    """The same for a value in JSON and for its text in a CSV cell."""
    text = str(value).strip().lower()
    with contextlib.suppress(ValueError):
        return float(text)
    return text


def _add(chat: WrittenChat, item: Row) -> None:
    messages = chat.messages
    flaws = _media(item)
    message = _message(item.values, item.where, flaws)
    role = message["role"]
    previous = messages[-1]["role"] if messages else "system"
    if role == "tool" and previous != "tool" and not (messages and "tool_calls" in messages[-1]):
        message = Message(role="user", content=message["content"])  # no call has asked for it
    if role == previous == "assistant" and "tool_calls" in message and not message["content"]:
        messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])  # ShareGPT gives each call a turn
    else:
        if role == "assistant" and previous in ("system", "assistant"):
            problem = f"{item.where} has the role 'assistant', but follows no message of the user's or a tool's."
            flaws.append((Flaw.UNASKED, problem))
        messages.append(message)
        chat.items.append([])
    content = item.values.get("content")
    parts = content if isinstance(content, list) and _are_parts(content) else []
    chat.items[-1] += [item, *(Row(part, item.where, item.number) for part in parts)]
    chat.flaws += [(len(messages) - 1, flaw, text) for flaw, text in flaws]


def _media(row: Row) -> list[tuple[Flaw, str]]:
    try:
        row.refuse_media()
    except InputError as error:
        return [(Flaw.MEDIA, str(error))]
    return []


def _system_column(row: Row, given: Sequence[Mapping[str, Any]]) -> list[Message]:
    system = row.find("system", "system_prompt")
    if system is None or (given and _ROLES.get(_role(given[0])) == "system"):
        return []
    return [Message(role="system", content=str(system))]


def _role(item: Mapping[str, Any]) -> str:
    return str(item.get("role") or item.get("from")).strip().lower()


def _message(item: Mapping[str, Any], where: str, flaws: list[tuple[Flaw, str]]) -> Message:
    given_role = _role(item)
    if given_role not in _ROLES:
        raise InputError(f"{where} has the role {given_role!r:.60}, which is none of {', '.join(_ROLES)}.")
    role = _ROLES[given_role]
    content = _first(item, "content", "value")
    calls = _first(item, "tool_calls", "function_call") if role == "assistant" else None
    if given_role == "function_call":
        calls = content
        content = ""
    if role == "tool" and content is not None and not isinstance(content, str) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if calls and content is None:
        content = ""
    text, thought = _text_and_thought(content, where, flaws)
    message = Message(role=role, content=text)
    reasoning = _first(item, "reasoning_content", "reasoning", "thinking") or thought
    if reasoning and role == "assistant":
        if not isinstance(reasoning, str):
            raise InputError(f"{where}: its reasoning must be text.")
        message["reasoning_content"] = reasoning
    tool_calls = _calls(calls, f"{where}: `tool_calls`", flaws)
    if tool_calls:
        message["tool_calls"] = tool_calls
    if role == "tool" and item.get("tool_call_id"):
        message["tool_call_id"] = str(item["tool_call_id"])
    if role == "tool" and item.get("name"):
        message["name"] = str(item["name"])
    return message


def _text_and_thought(content: Any, where: str, flaws: list[tuple[Flaw, str]]) -> tuple[str, str]:
    if isinstance(content, str):
        return content, ""
    if content is None:
        flaws.append((Flaw.NO_TEXT, f"{where} has no text in `content`."))
        return "", ""
    if not _are_parts(content):
        raise InputError(f"{where} has no text in `content`.")
    texts: list[str] = []
    thoughts: list[str] = []
    for part in content:
        kind = part["type"]
        text = _first(part, "text", "thinking", "value")
        if kind in ("text", "input_text", "output_text") and isinstance(text, str):
            texts.append(text)
        elif kind in ("thinking", "reasoning") and isinstance(text, str):
            thoughts.append(text)
        else:
            problem = f"{where} has a part of the type {kind!r:.60} that is not text. Only text is trained."
            flaws.append((Flaw.MEDIA, problem))
    return "".join(texts), "".join(thoughts)


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _calls(given: Any, where: str, flaws: list[tuple[Flaw, str]]) -> list[dict[str, Any]]:
    calls = []
    for item, function in zip(_objects(given) or (), _functions(given, where), strict=True):
        arguments = decoded(_first(function, "arguments", "parameters") or {})
        if not isinstance(arguments, dict):
            flaws.append((Flaw.ARGUMENTS, f"{where}: the arguments of {function['name']} must be a JSON object."))
            arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, default=str)
        named = {"name": function["name"], "arguments": arguments}
        calls.append({"id": str(item.get("id") or ""), "type": "function", "function": named})
    return calls


def _functions(given: Any, where: str) -> list[dict[str, Any]]:
    """Tools or calls, with or without OpenAI's wrapper around each."""
    if not given:
        return []
    items = _objects(given)
    functions = [item.get("function") or item for item in items or ()]
    if items is None or not all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in functions):
        raise InputError(f'{where} must be a list of objects such as {{"function": {{"name": ...}}}}.')
    try:
        json.dumps(functions)
    except TypeError as error:  # a date or bytes, from Parquet
        raise InputError(f"{where} must hold only what JSON can: {error}.") from error
    return functions


def _objects(given: Any) -> list[dict[str, Any]] | None:
    value = decoded(given)
    items = [value] if isinstance(value, dict) else value
    return items if isinstance(items, list) and all(isinstance(item, dict) for item in items) else None


def decoded(value: Any) -> Any:
    """Tables keep nested values as JSON in a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _first(item: Mapping[str, Any], *keys: str) -> Any:
    return next((item[key] for key in keys if item.get(key) is not None), None)
