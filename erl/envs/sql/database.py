"""A SQLite file on which any text may be run: it can only read, and for a bounded time, rows and memory."""

from __future__ import annotations

import contextlib
import functools
import sqlite3
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from erl.errors import InputError

Rows = list[tuple[Any, ...]]

_READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
_UNSAFE_FUNCTIONS = ("load_extension", "fts3_tokenizer")
_NOT_THE_QUERYS = (  # the first byte of an error's code
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_CORRUPT),
    *(sqlite3.SQLITE_IOERR, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_READONLY),
)
_MAX_VALUE_BYTES = 1_000_000
_MAX_RESULT_BYTES = 32 << 20
_MAX_HEAP_BYTES = 256 << 20
_STEPS_PER_CHECK = 1000  # of SQLite's virtual machine, between two looks at the clock


class QueryFailed(Exception):
    """The query's own fault, in words for whoever wrote it."""


class TooSlow(QueryFailed):
    pass


class Result(NamedTuple):
    rows: Rows
    reads_table: bool


class Place(NamedTuple):
    """Where a text occurs, and how it is spelled there."""

    table: str
    column: str
    value: str


@dataclass(frozen=True)
class Database:
    path: Path
    seconds: float  # of the processor, so that a busy machine fails no query
    max_rows: int
    caps_memory: bool = False  # SQLite's one cap holds for the whole process, and cannot be lifted again

    @functools.cached_property
    def tables(self) -> dict[str, list[str]]:
        """The columns of each table and view."""
        with self._connection() as connection:
            names = connection.execute(
                "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
            )
            return {
                name: [column[0] for column in connection.execute(f"SELECT * FROM {quoted(name)} LIMIT 0").description]
                for (name,) in names.fetchall()
            }

    def run(self, query: str) -> Result:
        read = set()

        def authorize(action: int, table: str | None, name: str | None, *_: str | None) -> int:
            if action == sqlite3.SQLITE_READ:
                read.add(str(table).lower())
            is_unsafe = action == sqlite3.SQLITE_FUNCTION and name in _UNSAFE_FUNCTIONS
            return sqlite3.SQLITE_OK if action in _READING and not is_unsafe else sqlite3.SQLITE_DENY

        with self._connection() as connection:
            connection.set_authorizer(authorize)
            rows = self._fetch(connection, query)
        return Result(rows, not read.isdisjoint(map(str.lower, self.tables)))

    def find(self, texts: Sequence[str]) -> list[Place] | None:
        """Where each text is a whole value, in any case. None if the search outlasts one query's time."""
        listed = ", ".join("?" * len(texts))
        places = []
        with self._connection() as connection:
            for table, columns in self.tables.items():
                for column in columns:
                    name = quoted(column)
                    among = f"typeof({name}) = 'text' AND {name} COLLATE NOCASE IN ({listed})"
                    try:
                        rows = self._fetch(
                            connection, f"SELECT DISTINCT {name} FROM {quoted(table)} WHERE {among}", texts
                        )
                    except QueryFailed:
                        return None
                    places += [Place(table, column, value) for (value,) in rows]
        return places

    def _fetch(self, connection: sqlite3.Connection, query: str, parameters: Sequence[str] = ()) -> Rows:
        rows = []
        size = 0
        try:
            for row in connection.execute(query, parameters):
                rows.append(row)
                size += sum(len(value) if isinstance(value, str | bytes) else 8 for value in row)
                if len(rows) > self.max_rows:
                    raise QueryFailed(f"it gives more than {self.max_rows:,} rows")
                if size > _MAX_RESULT_BYTES:
                    raise MemoryError
        except MemoryError:
            raise QueryFailed("it needs too much memory") from None
        except (sqlite3.Error, UnicodeError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in _NOT_THE_QUERYS:
                raise
            if code == sqlite3.SQLITE_INTERRUPT:
                raise TooSlow(f"it takes more than {self.seconds:g} seconds") from None
            raise QueryFailed("it may only read" if code == sqlite3.SQLITE_AUTH else str(error)) from None
        return rows

    @contextlib.contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """A new one each time, so that no query leaves anything for the next. The clock starts here."""
        address = f"{self.path.absolute().as_uri()}?mode=ro"
        try:
            with contextlib.closing(sqlite3.connect(address, uri=True, isolation_level=None)) as connection:
                connection.text_factory = functools.partial(bytes.decode, errors="backslashreplace")
                if self.caps_memory:
                    connection.execute(f"PRAGMA hard_heap_limit = {_MAX_HEAP_BYTES}")
                    connection.execute("PRAGMA temp_store = MEMORY")  # or a sort would fill the disk in its place
                # Their first use looks like a write to an authorizer.
                connection.execute("SELECT 1 FROM json_each('[]'), json_tree('[]')").fetchall()
                connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
                connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _MAX_VALUE_BYTES)
                deadline = time.thread_time() + self.seconds
                connection.set_progress_handler(lambda: time.thread_time() > deadline, _STEPS_PER_CHECK)
                yield connection
        except sqlite3.Error as error:
            raise InputError(f"Cannot read {self.path} as a SQLite database: {error}.") from error


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def written(name: str) -> str:
    """A table's or column's name as a query would have it."""
    return name if name.isidentifier() else quoted(name)


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
