"""Finds the query in a reply, and says whether its rows are the gold query's."""

from __future__ import annotations

import math
import re
from typing import Any

from erl.envs.replies import CutOff, without_thoughts
from erl.envs.sql.database import Rows

_MAX_CHARACTERS = 20_000  # of a reply's end; it bounds the time that the patterns take
_SAME = 1e-12  # relative; sums of the same numbers in two orders differ by less
_FENCE = re.compile(r"```(?:[ \t]*(?:sql\w*\b|\w*[ \t]*\n))?(?P<query>.*?)(?P<closed>```|\Z)", re.I | re.S)
# Writes too, or the SELECT inside one would be graded in its place.
_VERB = (
    r"(?i:select|with\s+(?:recursive\s+)?\S+(?:\s*\([^()]*\))?\s+as(?=\s*\(|\s+(?:not|materialized))"
    r"|insert|replace|update|delete|create|drop|alter|attach|pragma|vacuum)\b"
)
_STATEMENT = re.compile(rf"(?:(?P<mark>^|[:`>])[ \t]*|\b(?=[A-Z]{{2}}))(?P<verb>{_VERB})", re.M)
_PARAGRAPH = re.compile(r"\n[ \t]*\n(?!(?:From|Where|Join|And|Or|Group|Having|Order|Limit|Select|Union)\b)[A-Z][a-z]")
_QUOTED_OR_COMMENT = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^\]]*\]|--[^\n]*|/\*.*?\*/""", re.S)


def query_in(reply: str) -> str | None:
    """The last fenced query, or else the first statement. None also for one that the length limit ended."""
    text = without_thoughts(reply)[-_MAX_CHARACTERS:]
    fences = [fence for fence in _FENCE.finditer(text) if _STATEMENT.search(fence["query"])]
    if closed := [fence["query"].strip() for fence in fences if fence["closed"]]:
        return closed[-1]
    start = _STATEMENT.search(text)
    if start is None:
        return None
    query = text[start.start("verb") :]
    closing = {"`": "`", ">": "</"}.get(start["mark"], "```")
    query, is_closed, _ = query.partition(closing)
    if prose := _PARAGRAPH.search(_bare(query)):
        query = query[: prose.start()]
    end = _bare(query).find(";") + 1
    if not end:
        return None if isinstance(reply, CutOff) and not (is_closed or prose) else query.strip()
    has_another = _STATEMENT.match(query[end:].lstrip())  # which SQLite then refuses
    return query.strip() if has_another else query[:end]


def is_ordered(query: str) -> bool:
    """Whether it has an ORDER BY of its own. That of a subquery or a window does not order its rows."""
    outermost = _bare(query)
    nested = 1
    while nested:
        outermost, nested = re.subn(r"\([^()]*\)", " ", outermost)
    return re.search(r"\border\s+by\b", outermost, re.I) is not None


def is_blank(rows: Rows) -> bool:
    """Whether a query that matches nothing gives these rows too: none, or an aggregate's NULL or 0."""
    return len(set(rows)) <= 1 and all(value in (None, 0) for row in rows for value in row)


def same_rows(rows: Rows, gold: Rows, *, ordered: bool, distinct: bool) -> bool:
    """Columns count by their places, and not by their names. 1 is 1.0, and is not '1'."""
    if distinct:
        rows = list(dict.fromkeys(rows))
        gold = list(dict.fromkeys(gold))
    if not ordered:
        rows = sorted_rows(rows)
        gold = sorted_rows(gold)
    return len(rows) == len(gold) and all(
        len(row) == len(wanted) and all(map(_same_value, row, wanted)) for row, wanted in zip(rows, gold, strict=True)
    )


def sorted_rows(rows: Rows) -> Rows:
    def rank(value: Any) -> tuple[str, Any]:
        return "number" if isinstance(value, int | float) else type(value).__name__, value

    return sorted(rows, key=lambda row: list(map(rank, row)))


def _same_value(value: Any, wanted: Any) -> bool:
    pair = (value, wanted)
    has_fraction = any(isinstance(each, float) and not each.is_integer() for each in pair)
    if has_fraction and all(isinstance(each, int | float) for each in pair):
        return math.isclose(value, wanted, rel_tol=_SAME)
    return bool(value == wanted)


def _bare(query: str) -> str:
    """With spaces for its strings, quoted names and comments, so that all else keeps its place."""
    return _QUOTED_OR_COMMENT.sub(lambda match: " " * len(match.group()), query)
