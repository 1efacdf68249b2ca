"""What a task asks, by which it is known under another id, with other columns, or inside a chat."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from erl.tasks.files import column_name

_COLUMNS = (
    "prompt",
    "question",
    "problem",
    "problem_statement",
    "messages",
    "message",
    "query",
    "input",
    "instruction",
)


def prompt_of(data: Mapping[str, Any]) -> str | None:
    """In `plain` form. Of a chat, the user's last message. None for a task with no prompt, such as a board."""
    columns = {column_name(str(name)): value for name, value in data.items()}
    prompt = next(filter(None, map(columns.get, _COLUMNS)), None)
    if isinstance(prompt, list):
        asked = [turn.get("content") for turn in prompt if isinstance(turn, dict) and turn.get("role") == "user"]
        prompt = asked[-1] if asked else None
    return plain(prompt) if isinstance(prompt, str) else None


def plain(text: str) -> str:
    return " ".join(text.casefold().split())
