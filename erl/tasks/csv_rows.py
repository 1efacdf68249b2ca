"""Rows from delimited text as spreadsheets save it. Every value is text."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
import statistics
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from erl.errors import InputError, warn_once

_DELIMITERS = ",;\t|"
_SUM = re.compile(r"((grand |sub-?)?totals?|sum):?", re.IGNORECASE)
_SAMPLE_LINES = 200
_MAX_CELL = 16 << 20
_MAX_LINE = 64 << 20


class _Record(NamedTuple):
    line: int
    cells: list[str]
    after_blank: bool

    @property
    def width(self) -> int:
        """Cells up to the last one that is not empty."""
        width = len(self.cells)
        while not self.cells[width - 1]:
            width -= 1
        return width


def csv_rows(file: IO[str], path: Path, is_column: Callable[[str], bool]) -> Iterator[tuple[str, dict[str, str]]]:
    """(place, row) for each record below the header."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL))
    lines = _lines(file, path)
    sample = _first_lines(lines)
    if sample and (declared := re.fullmatch(r'"?sep=(.)"?\n', sample[0])):  # Excel's hint
        delimiter = declared[1]
        sample[0] = "\n"
    else:
        delimiter = max(_DELIMITERS, key=lambda mark: _fit(_sample_records(sample, mark, path), is_column))
    records = _records(itertools.chain(sample, lines), delimiter, path)
    opening = list(itertools.islice(records, 50))
    if not opening:
        return
    start = _header_index(opening, is_column)
    header = opening[start]
    if start:
        warn_once(f"{path}: line {header.line} is taken as the header, and the text above it as a title.")
    names = header.cells[: header.width]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path}, line {header.line}: the header has the column {repeated[0]!r} twice.")
    for record in itertools.chain(opening[start + 1 :], records):
        if record.cells == header.cells:  # joined files
            continue
        if _is_rule(record, header):
            warn_once(f"{path}, line {record.line} is taken as a ruled line, and left out.")
            continue
        if _is_sum(record):
            warn_once(
                f"{path}, line {record.line} looks like a spreadsheet's sum. It is read as a task unless deleted."
            )
        if record.width > len(names) or len(record.cells) == 1 < len(names):
            raise InputError(
                f"{path}, line {record.line}: {record.width} value(s), but the header on line {header.line} has "
                f"{len(names)}. Put a value that holds {delimiter!r} or a line break in double quotes."
            )
        cells = itertools.chain(record.cells, itertools.repeat(""))
        yield f"line {record.line}", {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _is_rule(record: _Record, header: _Record) -> bool:
    """Hyphens under the header, or across the columns. Elsewhere they are values, as in Morse code."""
    is_placed = record.line == header.line + 1 or record.width == 1 < header.width
    return is_placed and all(re.fullmatch(r"(:?-[-+]+:?)?", cell) for cell in record.cells)


def _is_sum(record: _Record) -> bool:
    """Its label comes first, or stands among nothing but numbers."""
    words = [cell for cell in record.cells if re.search(r"[^\W\d]", cell)]
    return bool(_SUM.fullmatch(record.cells[0]) or (len(words) == 1 and _SUM.fullmatch(words[0])))


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    """The csv module wants whole lines, so it would hold a huge cell before it refused it."""
    for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE + 1), ""), 1):
        if len(line) > _MAX_LINE:
            raise InputError(
                f"{path}, line {number} is too long. The limits are {_MAX_CELL >> 20} MiB a cell "
                f"and {_MAX_LINE >> 20} MiB a line."
            )
        if "\0" in line:
            raise InputError(f"{path}, line {number} holds NUL bytes, so the file is damaged. Save it again.")
        yield line


def _first_lines(lines: Iterator[str]) -> list[str]:
    sample = []
    size = 0
    for line in lines:
        sample.append(line)
        size += len(line)
        if len(sample) == _SAMPLE_LINES or size > _MAX_CELL:
            break
    return sample


def _records(lines: Iterable[str], delimiter: str, path: Path) -> Iterator[_Record]:
    tidy = (line.lstrip("\ufeff").rstrip("\x1a") for line in lines)
    reader = csv.reader(tidy, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    after_blank = False
    try:
        for raw in reader:
            cells = [cell if "\n" in cell else cell.strip() for cell in raw]  # a drawn board keeps its indentation
            if any(cells):
                yield _Record(line, cells, after_blank)
            line = reader.line_num + 1
            after_blank = not any(cells)
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: {error}. A quoted value must end with a quote, and a quote inside it is doubled."
        ) from error


def _sample_records(lines: list[str], delimiter: str, path: Path) -> list[_Record]:
    records = []
    with contextlib.suppress(InputError):  # a wrong delimiter, or a sample that ends inside quotes
        for record in _records(lines, delimiter, path):
            records.append(record)
    return records


def _fit(records: list[_Record], is_column: Callable[[str], bool]) -> tuple[bool, int]:
    """How many lines a delimiter explains. `csv.Sniffer` takes letters and digits for delimiters in one column."""
    if not records:
        return False, 0
    start = _header_index(records, is_column)
    header = records[start].cells
    even = [record for record in records[start:] if len(record.cells) == len(header) > 1]
    return any(map(is_column, header)), sum(1 + "".join(record.cells).count("\n") for record in even)


def _header_index(records: list[_Record], is_column: Callable[[str], bool]) -> int:
    """Where the header stands below any title: lines of one cell, or narrower lines set off by a blank one."""
    usual = statistics.mode(record.width for record in records[len(records) // 2 :])
    top = records[:10]
    for index, record in enumerate(top):
        if any(map(is_column, record.cells)):
            return index
    if top[1:] and top[0].width == 1 and top[0].cells[0].startswith(("# ", "// ")):
        return 1 + _header_index(records[1:], is_column)
    if top[0].width == 1 and top[0].cells[0].isidentifier() and not (top[1:] and top[1].after_blank):
        return 0
    for index, record in enumerate(top):
        if usual == 1:
            if record.width > 1 or (record.cells[0].isidentifier() and (index == 0 or record.after_blank)):
                return index
        elif record.width >= usual:
            return index if record.after_blank or all(above.width == 1 for above in top[:index]) else 0
    return 0
