"""Tools for a chat template that has none: their schemas, calls and results are written as plain text."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from erl.types import Message

_INSTRUCTIONS = """\
You may call these tools:
<tools>
{schemas}
</tools>

To call one, reply with its name and arguments as JSON:
<tool_call>
{{"name": <tool-name>, "arguments": <arguments-object>}}
</tool_call>"""


def with_plain_tools(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """The same chat in system, user and assistant messages that hold only text."""
    plain: list[Message] = []
    previous_role = ""
    for message in messages:
        written = _as_text(message)
        if previous_role == "tool" and written["role"] == "user":  # many templates insist that roles alternate
            written["content"] = f"{plain.pop()['content']}\n{written['content']}"
        plain.append(written)
        previous_role = message["role"]
    if not tools:
        return plain
    instructions = _INSTRUCTIONS.format(schemas="\n".join(map(_json, tools)))
    if plain and plain[0]["role"] == "system":
        instructions = f"{plain.pop(0)['content']}\n\n{instructions}"
    return [Message(role="system", content=instructions), *plain]


def _as_text(message: Message) -> Message:
    if message["role"] == "tool":
        return Message(role="user", content=f"<tool_response>\n{message['content']}\n</tool_response>")
    written = message.copy()
    calls = [_call_as_text(call["function"]) for call in written.pop("tool_calls", ())]
    written["content"] = "\n".join(filter(None, [message["content"], *calls]))
    return written


def _call_as_text(function: Mapping[str, Any]) -> str:
    return f"<tool_call>\n{_json({'name': function['name'], 'arguments': function['arguments']})}\n</tool_call>"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
