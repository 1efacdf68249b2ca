"""Rows from JSON in its published layouts, read a block at a time."""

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
_BLOCK = 1 << 20
_GAP = re.compile(r"[\s,\ufeff\x1a]*")  # joined files leave byte-order marks inside, and DOS an end-of-file mark
_WRAPPERS = ("data", "rows", "tasks", "examples", "instances", "records", "items", "questions")


def json_rows(file: IO[str], path: Path) -> Iterator[tuple[str, Any]]:
    """(place, row) from a list of objects, a sequence of objects, or one object that wraps or keys the rows."""
    scanner = _Scanner(file, path)
    if scanner.peek() == "[":
        yield from scanner.lists()
        return
    rows = scanner.values()
    opening = list(itertools.islice(rows, 2))
    alone = len(opening) == 1 and not {".jsonl", ".ndjson"} & set(path.suffixes)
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
        return [row["row"] if isinstance(row, dict) and "row_idx" in row else row for row in whole[wrapper]]
    if len(tables) == len(parts):
        if len(tables) > 1:
            raise InputError(f"{path} holds several lists of rows ({', '.join(tables)}). Save each as its own file.")
        return parts[0]
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):  # pandas, orient="split"
        if any(not isinstance(row, list) or len(row) != len(whole["columns"]) for row in whole["data"]):
            raise InputError(f"{path}: each row of `data` must have one value for each of `columns`.")
        return [dict(zip(whole["columns"], row, strict=True)) for row in whole["data"]]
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


class _Scanner:
    """Decodes one value after another and keeps count of lines, which `json.load` cannot do."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file = file
        self._path = path
        self._decode = json.JSONDecoder(object_pairs_hook=_without_repeats).raw_decode
        self._text = ""
        self._position = 0
        self._line = 1

    def values(self) -> Iterator[tuple[str, Any]]:
        while self.peek():
            place = f"line {self._line}"
            yield place, self._value(place)

    def lists(self) -> Iterator[tuple[str, Any]]:
        number = 0
        while (mark := self.peek()) == "[":
            self._advance(self._position + 1)
            while (mark := self.peek()) != "]":
                if not mark:
                    raise InputError(
                        f"{self._path}, line {self._line}: the list has no closing ]. Is the file cut short?"
                    )
                number += 1
                place = f"line {self._line}, row {number}"  # published lists are often one long line
                yield place, self._value(place)
            self._advance(self._position + 1)
        if mark:
            raise InputError(f"{self._path}, line {self._line}: there is more text after the list of rows.")

    def peek(self) -> str:
        """The first character of the next value, or nothing at the end."""
        while True:
            gap = _GAP.match(self._text, self._position)
            self._advance(gap.end() if gap else self._position)
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _value(self, place: str) -> Any:
        while True:
            try:
                value, end = self._decode(self._text, self._position)
            except json.JSONDecodeError as error:
                ran_out = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if ran_out and self._read_more():
                    continue
                line = self._line + self._text.count("\n", self._position, error.pos)
                below = f" on line {line}" if line != self._line else ""
                near = self._text[max(self._position, error.pos - 20) : error.pos + 20]
                problem = error.msg.removesuffix(" at").removesuffix(" starting")
                raise InputError(f"{self._path}, {place}: not valid JSON. {problem}{below}, near {near!r}.") from error
            except RecursionError as error:
                raise self._too_deep(place) from error
            except ValueError as error:
                raise InputError(f"{self._path}, {place}: {error}.") from error
            brackets = self._text.count("[", self._position, end) + self._text.count("{", self._position, end)
            if brackets > MAX_DEPTH and deeper_than(value, MAX_DEPTH):
                raise self._too_deep(place)
            self._advance(end)
            return value

    def _too_deep(self, place: str) -> InputError:
        return InputError(f"{self._path}, {place}: the row is nested too deeply. The limit is {MAX_DEPTH} levels.")

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        # Doubling keeps the time linear when one value is the whole file.
        if more := self._file.read(max(_BLOCK, len(self._text) - self._position)):
            self._text = self._text[self._position :] + more
            self._position = 0
        return bool(more)
