"""Reads the chats of `sft.data`, in OpenAI's form or ShareGPT's, and the flags that mark some as not to imitate."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from erl.errors import InputError, warn_once
from erl.sft.demonstrations import Demonstration
from erl.system.text import NamedEncoding
from erl.tasks.files import Row, stream_rows
from erl.tasks.tool_results import in_call_order
from erl.types import Message

_COLUMNS = ("messages", "conversations", "conversation")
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
_FLAGS = (
    *("weight", "loss", "loss_mask", "step_loss_mask", "loss_scale", "loss_weight"),
    *("train", "training", "trainable", "train_detail", "train_details"),
    *("reward", "kto_tag", "success", "resolved", "is_correct"),
)
_LABELS = ("label", "correct")  # these may hold a class or an answer instead
_GOOD = ("true", "yes", "good", "chosen", "correct", "desirable", "thumbs_up")
_BAD = ("false", "bad", "rejected", "incorrect", "wrong", "undesirable", "thumbs_down", "fail", "failed")


def read_chats(path: Path, encoding: str | None = None) -> list[Demonstration]:
    """Those that have a reply to imitate."""
    rows = stream_rows(path, _COLUMNS, NamedEncoding("sft.encoding", encoding), keep_nulls=False)
    chats = [_chat(row) for row in rows]
    left_out = [chat.where for chat in chats if not chat.trained]
    if len(left_out) == len(chats):
        raise InputError(f"{path}: every reply is marked as bad or switched off, by a `weight`, `label` or the like.")
    if left_out:
        warn_once(
            f"{len(left_out)} of the {len(chats)} chats of sft.data are marked as bad or switched off, "
            f"and are left out (the first is {left_out[0]})."
        )
    return [chat for chat in chats if chat.trained]


def fingerprint(chats: Sequence[Demonstration]) -> str:
    """Of the chats' plain text. Runs have this value stored, so its spelling must not change."""
    spelled = []
    for chat in chats:
        first = next(message["content"] for message in chat.messages if message["role"] != "system")
        exchanges = [
            f"Exchange(reply={message['content']!a}, observation={''.join(chat.answers_to(index))!a}, "
            f"trained={index in chat.trained})"
            for index, message in enumerate(chat.messages)
            if message["role"] == "assistant"
        ]
        listed = f"{exchanges[0]}," if len(exchanges) == 1 else ", ".join(exchanges)
        spelled.append(f"Demonstration(system={chat.system!a}, observation={first!a}, exchanges=({listed}))")
    return hashlib.sha256(f"[{', '.join(spelled)}]".encode()).hexdigest()


def whole_fingerprint(chats: Sequence[Demonstration]) -> str:
    """Of all that is trained: reasoning, tools and their calls too."""
    digest = hashlib.sha256()
    for chat in chats:
        digest.update(json.dumps([chat.messages, chat.trained, chat.tools]).encode())
    return digest.hexdigest()


def _chat(row: Row) -> Demonstration:
    given = _objects(row.find(*_COLUMNS))
    if given is None:
        raise InputError(
            f"{row.where}: expected `messages`, a list of objects with `role` and `content`, "
            "or ShareGPT's `conversations`."
        )
    row.refuse_media()
    messages = _system_column(row, given)
    switched_off = set()
    for number, item in enumerate(given, 1):
        turn = Row(item, f"{row.where}: message {number}", number)
        turn.refuse_media()
        message = _message(item, turn.where)
        role = message["role"]
        previous = messages[-1]["role"] if messages else "system"
        if role == "tool" and previous != "tool" and not (messages and "tool_calls" in messages[-1]):
            message = Message(role="user", content=message["content"])  # no call has asked for it
        if role == previous == "assistant" and "tool_calls" in message and not message["content"]:
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])  # ShareGPT gives each call a turn
        elif role == "assistant" and previous in ("system", "assistant"):
            raise InputError(
                f"{turn.where} has the role 'assistant', but follows no message of the user's or a tool's."
            )
        else:
            messages.append(message)
        parts = item["content"] if _are_parts(item.get("content")) else []
        if role == "assistant" and not all(_is_wanted(Row(each, turn.where, number)) for each in (item, *parts)):
            switched_off.add(len(messages) - 1)
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not replies:
        raise InputError(f"{row.where}: the chat has no assistant message to train on.")
    messages = in_call_order(messages, row.where)
    trained = [index for index in replies if index not in switched_off] if _is_wanted(row) else []
    tools = _functions(row.find("tools", "functions"), f"{row.where}: `tools`")
    schemas = tuple({"type": "function", "function": function} for function in tools)
    return Demonstration(tuple(messages), tuple(trained), schemas, row.where)


def _system_column(row: Row, given: Sequence[Mapping[str, Any]]) -> list[Message]:
    system = row.find("system", "system_prompt")
    if system is None or (given and _ROLES.get(_role(given[0])) == "system"):
        return []
    return [Message(role="system", content=str(system))]


def _role(item: Mapping[str, Any]) -> str:
    return str(item.get("role") or item.get("from")).strip().lower()


def _message(item: Mapping[str, Any], where: str) -> Message:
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
    text, thought = _text_and_thought(content, where)
    message = Message(role=role, content=text)
    reasoning = _first(item, "reasoning_content", "reasoning", "thinking") or thought
    if reasoning and role == "assistant":
        if not isinstance(reasoning, str):
            raise InputError(f"{where}: its reasoning must be text.")
        message["reasoning_content"] = reasoning
    tool_calls = _calls(calls, f"{where}: `tool_calls`")
    if tool_calls:
        message["tool_calls"] = tool_calls
    if role == "tool" and item.get("tool_call_id"):
        message["tool_call_id"] = str(item["tool_call_id"])
    if role == "tool" and item.get("name"):
        message["name"] = str(item["name"])
    return message


def _text_and_thought(content: Any, where: str) -> tuple[str, str]:
    if isinstance(content, str):
        return content, ""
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
            raise InputError(f"{where} has a part of the type {kind!r:.60} that is not text. Only text is trained.")
    return "".join(texts), "".join(thoughts)


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _calls(given: Any, where: str) -> list[dict[str, Any]]:
    calls = []
    for item, function in zip(_objects(given) or (), _functions(given, where), strict=True):
        arguments = _decoded(_first(function, "arguments", "parameters") or {})
        if not isinstance(arguments, dict):
            raise InputError(f"{where}: the arguments of {function['name']} must be a JSON object.")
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
    value = _decoded(given)
    items = [value] if isinstance(value, dict) else value
    return items if isinstance(items, list) and all(isinstance(item, dict) for item in items) else None


def _decoded(value: Any) -> Any:
    """Tables keep nested values as JSON in a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _first(item: Mapping[str, Any], *keys: str) -> Any:
    return next((item[key] for key in keys if item.get(key) is not None), None)


def _is_wanted(row: Row) -> bool:
    """Whether it may be imitated. A flag that says neither yes nor no, such as a weight of 0.5, is refused."""
    for name in _LABELS:
        label = row.find(name)
        if _said(label) in (*_BAD, -1):
            return False
        if _said(label) in (0, "no", "negative"):
            raise InputError(
                f"{row.where}: `{name}` is {label!r}, which may mark it as bad or be its class. "
                "Write true and false for good and bad, or rename the column."
            )
    is_masked = _is_set(row, "masked")  # torchtune's flag
    return not is_masked and all(_is_set(row, name) is not False for name in _FLAGS)


def _is_set(row: Row, name: str) -> bool | None:
    value = row.find(name)
    if value is None:
        return None
    said = _said(value)
    if said in (*_GOOD, 1):
        return True
    if said in (*_BAD, "no") or (isinstance(said, float) and said <= 0):
        return False
    raise InputError(
        f"{row.where}: `{name}` is {value!r:.60}, but a reply is either imitated or not. "
        "Make it 1 or 0, or drop it to imitate every reply."
    )


def _said(value: object) -> float | str:
    """The same for a value in JSON and for its text in a CSV cell."""
    text = str(value).strip().lower()
    with contextlib.suppress(ValueError):
        return float(text)
    return text
