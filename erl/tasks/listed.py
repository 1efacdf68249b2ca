"""The rows that a program gives in place of a file: a list of dicts, or a `datasets.Dataset`."""

from __future__ import annotations

import datetime
import decimal
from collections.abc import Iterator, Mapping
from pathlib import PosixPath, PurePath
from typing import Any

from erl.errors import InputError
from erl.system.given import GivenRows
from erl.tasks.json_rows import MAX_DEPTH

# Each is spelled alike in every process, as the digest of a task must be.
_SCALARS = (str, int, float, bytes, type(None), decimal.Decimal, datetime.date, datetime.time, datetime.timedelta)


class Listed(PosixPath):
    """Stands where a file's path does, so that whatever reads rows from a file reads these too. It spells their key."""

    given: GivenRows

    @classmethod
    def of(cls, given: GivenRows) -> Listed:
        listed = cls(given.key)
        listed.given = given
        return listed

    def rows(self, keep_nulls: bool) -> Iterator[tuple[str, dict[str, Any]]]:
        """Copies, each with its place. A Dataset fills each object with nulls for the fields of all the others."""
        for index, row in enumerate(self.given.rows):
            where = f"{self}[{index}]"
            if not isinstance(row, Mapping) or not all(isinstance(name, str) for name in row):
                raise InputError(f'{where}: a row must be a dict with texts as keys, {{"key": ...}}, not {row!r:.60}.')
            yield where, _plain(row, where, keep_nulls, MAX_DEPTH)


def _plain(value: Any, where: str, keep_nulls: bool, levels: int) -> Any:
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers
        value = value.tolist()
    if isinstance(value, (*_SCALARS, PurePath)):
        return value
    if not levels:
        raise InputError(f"{where:.80}: lists and dicts are nested too deeply. The limit is {MAX_DEPTH} levels.")
    if isinstance(value, list | tuple):
        items = [_plain(item, where, keep_nulls, levels - 1) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if not isinstance(value, Mapping):
        raise InputError(
            f"{where} holds an object of the class {type(value).__name__}. A task is made of texts, numbers, lists "
            "and dicts, by which a resumed run knows it. Convert it, or drop the column."
        )
    if not any(all(isinstance(key, kind) for key in value) for kind in (str, int)):
        raise InputError(f"{where}: the keys of a dict must all be texts, or all be whole numbers.")
    kept = {key: item for key, item in value.items() if keep_nulls or item is not None}
    return {key: _plain(item, f"{where}[{key!r}]", keep_nulls, levels - 1) for key, item in kept.items()}
