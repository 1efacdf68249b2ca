"""The one reader of task files: JSON, JSON Lines, CSV, TSV and parquet."""

from __future__ import annotations

import glob
import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from erl.errors import InputError
from erl.system.text import check_size, open_text
from erl.tasks.csv_rows import csv_rows
from erl.tasks.json_rows import json_rows

MAX_BYTES = 2 << 30
MAX_ROWS = 2_000_000
_FORMATS = "JSON, JSON Lines, CSV, TSV or parquet"


@dataclass(frozen=True, slots=True)
class Row:
    values: dict[str, Any]
    where: str  # such as "tasks.csv, line 7"
    number: int  # from 0

    def find(self, *names: str) -> Any:
        """The value of the first of these columns that has one, however its name is capitalised or spaced; or None."""
        for name in names:
            value = self.values.get(name)
            if value is None:
                value = next((item for key, item in self.values.items() if column_name(key) == name), None)
            if value is not None and value == value and not (isinstance(value, str) and not value.strip()):  # NaN
                return value
        return None

    def need(self, *names: str) -> Any:
        if (value := self.find(*names)) is None:
            others = f" (or {', '.join(names[1:])})" if names[1:] else ""
            raise InputError(f"{self.where}: no value for {names[0]}{others}. Its columns: {', '.join(self.values)}.")
        return value


def column_name(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def read_rows(path: Path, expect: Collection[str] = ()) -> list[Row]:
    """Every row of a file, or of the files that match a pattern. A CSV header holds one of the `expect`ed names."""
    return list(stream_rows(path, expect))


def stream_rows(
    path: Path, expect: Collection[str] = (), *, max_bytes: int = MAX_BYTES, max_rows: int = MAX_ROWS
) -> Iterator[Row]:
    """Like `read_rows`, holding one row at a time."""
    number = 0
    for file in matching_files(path):
        for place, values in _file_rows(file, expect, max_bytes, max_rows):
            if not isinstance(values, dict):
                raise InputError(f'{file}, {place}: a row must be an object, {{"key": ...}}, not {values!r:.60}.')
            if all(value is None or value == "" for value in values.values()):
                continue
            if number == max_rows:
                raise _too_many(path, max_rows)
            yield Row(values, f"{file}, {place}", number)
            number += 1
    if not number:
        raise InputError(f"{path} has no rows.")


def matching_files(path: Path) -> list[Path]:
    """The file itself, or the shards that a pattern such as train-*.parquet stands for."""
    files = [path] if path.exists() else sorted(map(Path, glob.glob(str(path))))
    if not files:
        raise InputError(f"{path}: no such file.")
    for file in files:
        if not file.is_file():
            kind = "a folder" if file.is_dir() else "not a regular file"
            raise InputError(f"{file} is {kind}. Name a {_FORMATS} file, or a pattern such as train-*.parquet.")
    return files


def _file_rows(path: Path, expect: Collection[str], max_bytes: int, max_rows: int) -> Iterator[tuple[str, Any]]:
    try:
        with path.open("rb") as raw:
            magic = raw.read(64)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if magic.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
    if magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a spreadsheet or an archive. Save it as {_FORMATS}.")
    if suffix == ".parquet" or magic.startswith(b"PAR1\x15"):
        yield from _parquet_rows(path, max_bytes, max_rows)
        return
    with open_text(path, max_bytes) as file:
        opening = file.read(4096).lstrip()
        file.seek(0)
        if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\{\s*"|\[\s*\{', opening):
            yield from json_rows(file, path)
        else:
            names = set(expect)
            yield from csv_rows(file, path, lambda cell: column_name(cell) in names)


def _parquet_rows(path: Path, max_bytes: int, max_rows: int) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_size(path, sum(group.total_byte_size for group in groups), max_bytes)
            if file.metadata.num_rows > max_rows:
                raise _too_many(path, max_rows)
            batches = (batch.to_pylist() for batch in file.iter_batches(batch_size=1024, use_threads=False))
            for number, values in enumerate(itertools.chain.from_iterable(batches), 1):
                values.pop("__index_level_0__", None)  # pandas' row labels
                yield f"row {number}", values
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} is not a whole parquet file: {error}") from error


def _too_many(path: Path, max_rows: int) -> InputError:
    return InputError(f"{path} has more than {max_rows:,} rows, the limit. Use a part of it.")
