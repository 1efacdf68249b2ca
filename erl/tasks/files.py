"""The one reader of task files (JSON, JSON Lines, CSV, TSV and parquet), and the tasks that their rows become."""

from __future__ import annotations

import contextlib
import functools
import glob
import itertools
import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from erl.errors import InputError
from erl.system.progress import report_progress
from erl.system.text import NamedEncoding, check_size, open_text
from erl.tasks.csv_rows import csv_rows
from erl.tasks.json_rows import json_rows
from erl.tasks.listed import Listed

MAX_BYTES = 2 << 30
MAX_ROWS = 2_000_000
_COUNT_AHEAD_AT = 50_000  # rows; a caller that keeps them holds little so far
_ROWS_PER_REPORT = 1000
_FORMATS = "JSON, JSON Lines, CSV, TSV or parquet"
_MEDIA_COLUMNS = ("images", "image", "image_url", "image_path", "videos", "video", "audios", "audio")
_MEDIA_NAME = re.compile(
    r"data:\w+/|https?://|/9j/|iVBOR|.*\.(?:png|jpe?g|gif|webp|bmp|tiff?|mp[34]|wav|flac|ogg)\b", re.I
)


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
        value = self.find(*names)
        if value is None:
            others = f" (or {', '.join(names[1:])})" if names[1:] else ""
            raise InputError(f"{self.where}: no value for {names[0]}{others}. Its columns: {', '.join(self.values)}.")
        return value

    def refuse_media(self) -> None:
        """A model that is asked about a picture it cannot see learns to make things up."""
        for name in _MEDIA_COLUMNS:
            value = self.find(name)
            if _MEDIA_NAME.match(value) if isinstance(value, str) else value and isinstance(value, bytes | list | dict):
                raise InputError(
                    f"{self.where}: `{name}` cannot be shown to the model, which reads only text. "
                    "Leave out such rows, or drop the column if the text stands without it."
                )


@dataclass(frozen=True)
class _Reading:
    expect: Collection[str]
    encoding: NamedEncoding | None
    max_bytes: int
    max_rows: int
    keep_nulls: bool


@functools.lru_cache(maxsize=4096)  # every look-up of a missing column asks for each of a row's
def column_name(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def stream_rows(
    path: Path,
    expect: Collection[str] = (),
    encoding: NamedEncoding | None = None,
    *,
    max_bytes: int = MAX_BYTES,
    max_rows: int = MAX_ROWS,
    keep_nulls: bool = True,
) -> Iterator[Row]:
    """Every row of a file, or of the files that match a pattern. A CSV header holds one of the `expect`ed names.

    Parquet fills each object with nulls for the fields of all the others.
    """
    files = [] if isinstance(path, Listed) else matching_files(path)
    reading = _Reading(expect, encoding, max_bytes, max_rows, keep_nulls)
    number = 0
    for where, values in path.rows(keep_nulls) if isinstance(path, Listed) else _filled_rows(files, reading):
        if number == max_rows or (number == _COUNT_AHEAD_AT and _exceed(files, reading)):
            raise _too_many(path, max_rows)
        yield Row(values, where, number)
        number += 1
    if not number:
        raise InputError(f"{path} has no rows.")


def matching_files(path: Path) -> list[Path]:
    """The file itself, or the shards that a pattern such as train-*.parquet stands for."""
    if isinstance(path, Listed):
        raise InputError(f"{path}: this environment reads its files themselves. Save the rows as {_FORMATS}.")
    files = [path] if path.exists() else sorted(map(Path, glob.glob(str(path))))
    if not files:
        raise InputError(f"{path}: no such file.")
    for file in files:
        if not file.is_file():
            kind = "a folder" if file.is_dir() else "not a regular file"
            raise InputError(f"{file} is {kind}. Name a {_FORMATS} file, or a pattern such as train-*.parquet.")
    return files


def _filled_rows(files: list[Path], reading: _Reading) -> Iterator[tuple[str, dict[str, Any]]]:
    for file in files:
        name = str(file)
        try:
            for count, (place, values) in enumerate(_file_rows(file, reading), 1):
                if not isinstance(values, dict):
                    raise InputError(f'{name}, {place}: a row must be an object, {{"key": ...}}, not {values!r:.60}.')
                if count % _ROWS_PER_REPORT == 0:
                    report_progress(f"reading {file.name}", count)
                if any(value is not None and value != "" for value in values.values()):
                    yield f"{name}, {place}", values
        except MemoryError:
            raise InputError(f"{name} does not fit in memory. Save it as JSON Lines, or use a part of it.") from None


def _exceed(files: list[Path], reading: _Reading) -> bool:
    """Whether there are too many rows, found without keeping any."""
    if sum(_most_rows(file, reading) for file in files) <= reading.max_rows:
        return False
    beyond = itertools.islice(_filled_rows(files, reading), reading.max_rows, None)
    return next(beyond, None) is not None


def _most_rows(path: Path, reading: _Reading) -> int:
    """A quick bound: a row of text takes a line, or opens a brace."""
    if _is_parquet(path):
        with _parquet_file(path) as table:
            return int(table.metadata.num_rows)
    with open_text(path, reading.max_bytes, reading.encoding) as file:
        return sum(max(block.count("\n"), block.count("{")) + 1 for block in iter(lambda: file.read(1 << 20), ""))


def _file_rows(path: Path, reading: _Reading) -> Iterator[tuple[str, Any]]:
    magic = _first_bytes(path)
    if magic.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
    if magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a spreadsheet or an archive. Save it as {_FORMATS}.")
    if _is_parquet(path):
        yield from _parquet_rows(path, reading)
        return
    with open_text(path, reading.max_bytes, reading.encoding) as file:
        opening = file.read(4096).lstrip()
        file.seek(0)
        if _suffix(path) in (".json", ".jsonl", ".ndjson") or re.match(r'\{\s*"|\[\s*\{', opening):
            yield from json_rows(file, path)
        else:
            names = set(reading.expect)
            yield from csv_rows(file, path, lambda cell: column_name(cell) in names)


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as raw:
            return raw.read(64)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _is_parquet(path: Path) -> bool:
    return _suffix(path) == ".parquet" or _first_bytes(path).startswith(b"PAR1\x15")


def _parquet_rows(path: Path, reading: _Reading) -> Iterator[tuple[str, Any]]:
    import pyarrow

    with _parquet_file(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_size(path, sum(group.total_byte_size for group in groups), reading.max_bytes)
        if file.metadata.num_rows > reading.max_rows:
            raise _too_many(path, reading.max_rows)
        row_type = pyarrow.struct(file.schema_arrow)
        as_they_are = reading.keep_nulls and "arrow.json" not in str(row_type)
        batches = (batch.to_pylist() for batch in file.iter_batches(batch_size=1024, use_threads=False))
        for number, values in enumerate(itertools.chain.from_iterable(batches), 1):
            values.pop("__index_level_0__", None)  # pandas' row labels
            try:
                yield f"row {number}", values if as_they_are else _from_arrow(values, row_type, reading.keep_nulls)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, row {number}: a column of the type JSON holds none: {error}.") from error


def _from_arrow(value: Any, kind: Any, keep_nulls: bool) -> Any:
    """Arrow gives a value of its JSON type, which `datasets` writes for mixed values, as the text that spells it."""
    if value is not None and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict) and hasattr(kind, "names"):
        kept = {name: item for name, item in value.items() if keep_nulls or item is not None}
        return {name: _from_arrow(item, kind.field(name).type, keep_nulls) for name, item in kept.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_from_arrow(item, kind.value_type, keep_nulls) for item in value]
    return value


@contextlib.contextmanager
def _parquet_file(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield file
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} is not a whole parquet file: {error}") from error


def _too_many(path: Path, max_rows: int) -> InputError:
    return InputError(f"{path} has more than {max_rows:,} rows, the limit. Use a part of it.")


class MissingColumn(InputError, KeyError):
    """A KeyError to code that expects one. Left uncaught, it ends the run with the row's file and line."""

    def __str__(self) -> str:
        return str(self.args[0])


class RowData(dict[str, Any]):
    """A row that knows where it came from, and forgives the capitals of a spreadsheet's header."""

    where = "A row of the task file"

    def __missing__(self, name: str) -> Any:
        for key, value in self.items():
            if column_name(key) == column_name(str(name)):
                return value
        raise MissingColumn(f"{self.where}: no column {name!r}. Its columns: {', '.join(self)}.")

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except MissingColumn:
            return default


def as_row(task: Mapping[str, Any], where: str = RowData.where) -> RowData:
    row = RowData(task)
    row.where = getattr(task, "where", where)
    return row
