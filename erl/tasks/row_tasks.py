"""Tasks whose data is a row of a user's file, as it stands."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from erl.errors import InputError
from erl.tasks.files import Row, column_name
from erl.types import Task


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


def row_task(row: Row, source: str, split: str, **replaced: Any) -> Task:
    """The row's task. Its id is its place in the split, as ids in files are often missing or repeated."""
    kind = row.find("kind")
    return Task(
        f"{split}-{row.number}", source, as_row(row.values | replaced, row.where), kind if isinstance(kind, str) else ""
    )


def without_id(data: Mapping[str, Any]) -> dict[str, Any]:
    """What a row says, so that a copy under another id, or in CSV where the other is in JSON, is the same task."""
    said = {column_name(key): str(value) if type(value) in (int, float) else value for key, value in data.items()}
    return {key: value for key, value in said.items() if key not in ("id", "_id", "uid")} or said
