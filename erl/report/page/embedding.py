"""Data as the page carries it."""

from __future__ import annotations

import json
from typing import Any

from erl.report.analysis.wording import shortened
from erl.system.text import printable

TEXT_CHARACTERS = 6_000
NAME_CHARACTERS = 200


def embedded(value: Any) -> str:
    """JSON that cannot end the script element that holds it."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")


def size_of(value: Any) -> int:
    """In bytes, once embedded."""
    return len(embedded(value).encode())


def text_of(value: Any, limit: int = TEXT_CHARACTERS) -> str:
    return printable(shortened("" if value is None else str(value), limit))
