"""A row's prompt: text, or a chat that ends with a user's message."""

from __future__ import annotations

from typing import Any

from erl.envs.answers import nested
from erl.envs.protocol import Start
from erl.envs.runtime.checks import WrongType, checked_start
from erl.errors import InputError
from erl.tasks.files import Row
from erl.tasks.tool_results import in_call_order

PROMPT_COLUMNS = ("prompt", "question", "problem", "messages", "input")


def prompt_columns(row: Row) -> dict[str, Any]:
    """`prompt` and `system`, and `earlier_turns` if there are any."""
    row.refuse_media()
    prompt = row.need(*PROMPT_COLUMNS)
    system = row.find("system", "system_prompt") or ""
    earlier = []
    chat = nested(prompt)
    if isinstance(chat, list) and all(isinstance(message, dict) and "role" in message for message in chat):
        for message in chat:
            Row(message, row.where, row.number).refuse_media()
        earlier = [{**message, "content": _joined(message.get("content"))} for message in chat]
        if earlier and earlier[0]["role"] in ("system", "developer"):
            system = earlier.pop(0)["content"]
        if not earlier or earlier[-1]["role"] != "user":
            raise InputError(f"{row.where}: a chat prompt must end with one user message, for the model to answer.")
        prompt = earlier.pop()["content"]
    if not isinstance(prompt, str | int | float) or not isinstance(system, str):
        raise InputError(f"{row.where}: the prompt and the system prompt must be text.")
    columns: dict[str, Any] = {"prompt": str(prompt).strip(), "system": system}
    if earlier:
        columns["earlier_turns"] = _checked(earlier, row.where)
    return columns


def _joined(content: Any) -> Any:
    """Content that is given in parts, all of them text, as one text."""
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) and "text" in str(part.get("type") or "text")
        for part in content
    ):
        return "".join(part["text"] for part in content)
    return content


def _checked(turns: list[dict[str, Any]], where: str) -> list[Any]:
    try:
        return in_call_order(list(checked_start(Start(messages=turns)).messages), where)
    except WrongType as error:
        wanted = str(error).removeprefix("must return ")
        raise InputError(f"{where}: the earlier turns of a chat must have {wanted}.") from None
