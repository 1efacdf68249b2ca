"""Rows from JSON in its published layouts, read a line at a time."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from erl.errors import InputError
from erl.system.nesting import deeper_than

MAX_DEPTH = 200
_BLOCK = 1 << 20  # characters to read on by, at least, where a value takes several lines
_GAP = re.compile(r"[\s,\ufeff\x1a]+")  # joined files leave byte-order marks inside, and DOS an end-of-file mark
_WRAPPERS = ("data", "rows", "tasks", "examples", "instances", "records", "items", "questions")


def json_rows(file: IO[str], path: Path) -> Iterator[tuple[str, Any]]:
    """(place, row) from a list of objects, a sequence of objects, or one object that wraps or keys the rows."""
    first = next(itertools.filterfalse(_GAP.match, iter(lambda: file.read(1), "")), "")
    file.seek(0)
    rows = _values(file, path, listed=first == "[")
    opening = list(itertools.islice(rows, 2))
    alone = first != "[" and len(opening) == 1 and not {".jsonl", ".ndjson"} & set(path.suffixes)
    if alone and (inner := _unwrap(opening[0][1], path)) is not None:
        yield from ((f"row {number}", row) for number, row in enumerate(inner, 1))
    else:
        yield from itertools.chain(opening, rows)


def _unwrap(whole: Any, path: Path) -> list[Any] | None:
    if not isinstance(whole, dict) or not whole:
        return None
    parts = list(whole.values())
    tables = [key for key, part in whole.items() if isinstance(part, list) and part and isinstance(part[0], dict)]
    if wrapper := next((key for key in _WRAPPERS if key in tables), None):
        return [row.get("row", row) if isinstance(row, dict) and "row_idx" in row else row for row in whole[wrapper]]
    if len(tables) == len(parts):
        if len(tables) > 1:
            raise InputError(f"{path} holds several lists of rows ({', '.join(tables)}). Save each as its own file.")
        return parts[0]
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):  # pandas, orient="split"
        if any(not isinstance(row, list) or len(row) != len(whole["columns"]) for row in whole["data"]):
            raise InputError(f"{path}: each row of `data` must have one value for each of `columns`.")
        return [dict(zip(map(str, whole["columns"]), row, strict=True)) for row in whole["data"]]
    if all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):  # a list for each column
        return [dict(zip(whole, row, strict=True)) for row in zip(*parts, strict=True)]
    if all(isinstance(part, dict) for part in parts):
        if all(part.keys() == parts[0].keys() for part in parts) and all(map(str.isdigit, parts[0])):  # pandas' default
            return [{column: cells[label] for column, cells in whole.items()} for label in parts[0]]
        return [{"id": key, **row} for key, row in whole.items()]
    return None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        for key, value in pairs:
            if mapping[key] is not value and mapping[key] != value:
                raise ValueError(f"the key {key!r} is given twice")
    return mapping


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _values(file: IO[str], path: Path, listed: bool) -> Iterator[tuple[str, Any]]:
    """(place, value) for one after another, which if `listed` stand in lists. `json.load` would know of no lines."""
    line = 1
    number = 1
    in_list = False
    while text := file.readline():
        start = 0
        while start < len(text):
            if gap := _GAP.match(text, start):
                end = gap.end()
            elif listed and text[start] == ("]" if in_list else "["):
                in_list = not in_list
                end = start + 1
            elif listed and not in_list:
                raise InputError(f"{path}, line {line}: there is more text after the list of rows.")
            else:
                place = f"line {line}, row {number}" if listed else f"line {line}"  # a list is often one long line
                try:
                    value, end = _decode(text, start)
                except (ValueError, RecursionError) as error:
                    ran_out = isinstance(error, json.JSONDecodeError) and error.pos == len(text)
                    if not (ran_out and (more := file.readlines(len(text) - start + _BLOCK))):
                        raise InputError(f"{path}, {place}: {_problem(error, start, line)}.") from error
                    text = text[start:] + "".join(more)  # doubled, to keep the time linear if one value is the file
                    start = 0
                    continue
                yield place, value
                number += 1
            line += text.count("\n", start, end)
            start = end
    if in_list:
        raise InputError(f"{path}, line {line}: the list has no closing ]. Is the file cut short?")


def _decode(text: str, start: int) -> tuple[Any, int]:
    """A value and where it ends."""
    value, end = _DECODER.raw_decode(text, start)
    brackets = text.count("[", start, end) + text.count("{", start, end)
    if brackets > MAX_DEPTH and deeper_than(value, MAX_DEPTH):
        raise RecursionError
    return value, end


def _problem(error: Exception, start: int, line: int) -> str:
    """What is wrong with the value that begins at `start`, on `line`."""
    if isinstance(error, RecursionError):
        return f"the row is nested too deeply. The limit is {MAX_DEPTH} levels"
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    lower = error.doc.count("\n", start, error.pos)
    below = f" on line {line + lower}" if lower else ""
    near = error.doc[max(start, error.pos - 20) : error.pos + 20]
    return f"not valid JSON. {error.msg.removesuffix(' at').removesuffix(' starting')}{below}, near {near!r}"
