"""SWE-Gym and SWE-bench rows, checked and brought to one shape, and the unified diffs that they hold."""

from __future__ import annotations

import ast
import contextlib
import difflib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from erl.errors import InputError

_REQUIRED = ("instance_id", "problem_statement", "test_patch", "FAIL_TO_PASS")
_TEXTS = ("instance_id", "repo", "problem_statement", "patch", "test_patch", "setup", "test_command")
# An id becomes a folder's name and a word of the container command.
_INSTANCE_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")

_FILE = re.compile(r'^diff --git "?a/(.+?)"? "?b/(.+?)"?\r?$', re.MULTILINE)
_HUNK = re.compile(r"^@@ -\d+(?:,\d+)? \+\d+(?:,\d+)? @@.*\n", re.MULTILINE)


def read_record(values: Mapping[str, Any], where: str) -> dict[str, Any]:
    if missing := [column for column in _REQUIRED if values.get(column) in (None, "")]:
        raise InputError(f"{where}: no {', '.join(missing)}. A SWE record needs {', '.join(_REQUIRED)}.")
    record = dict(values)
    for column in _TEXTS:
        record[column] = values.get(column) or ""
        if not isinstance(record[column], str):
            raise InputError(f"{where}: {column} must be text, not {type(record[column]).__name__}.")
    if not _INSTANCE_ID.fullmatch(record["instance_id"]):
        raise InputError(f"{where}: instance_id may hold only letters, digits, '_', '.' and '-'.")
    for column in ("patch", "test_patch"):
        if record[column] and not touched_paths(record[column]):
            raise InputError(f"{where}: {column} is not a diff as `git diff` writes it.")
        if record[column].partition("\n")[0].endswith("\r"):  # the task file's line ends, not the repository's
            record[column] = record[column].replace("\r\n", "\n")
        if record[column] and not record[column].endswith("\n"):
            record[column] += "\n"
    for column in ("FAIL_TO_PASS", "PASS_TO_PASS"):
        record[column] = _test_names(values.get(column) or [], f"{where}: {column}")
    if not record["FAIL_TO_PASS"]:
        raise InputError(f"{where}: FAIL_TO_PASS is empty, so no fix could be told from none. Remove the record.")
    return record


def _test_names(value: Any, where: str) -> list[str]:
    """The makers store these lists as arrays or as JSON text, and pandas writes them to CSV as Python text."""
    for parse in (json.loads, ast.literal_eval):
        if isinstance(value, str):
            with contextlib.suppress(ValueError, SyntaxError):
                value = parse(value)
    if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
        raise InputError(f"{where} must be a list of test names, or that list as JSON text.")
    return list(dict.fromkeys(value))


@dataclass(frozen=True)
class FileDiff:
    path: str
    text: str

    def hunks(self) -> list[tuple[str, str]]:
        """Each hunk's lines before and after. Empty unless the diff only changes the text of a file that stays."""
        header, *bodies = _HUNK.split(self.text)
        if re.search(r"^(new|deleted|old|rename|copy) ", header, re.MULTILINE) or "\n\\ " in self.text:
            return []
        return [(_side(body, " -"), _side(body, " +")) for body in bodies]


def _side(body: str, signs: str) -> str:
    return "\n".join(line[1:] for line in body.split("\n") if line and line[0] in signs)


def split_files(patch: str) -> list[FileDiff]:
    headers = list(_FILE.finditer(patch))
    ends = [header.start() for header in headers[1:]] + [len(patch)]
    return [FileDiff(header[2], patch[header.start() : end]) for header, end in zip(headers, ends, strict=False)]


def touched_paths(patch: str) -> set[str]:
    return {path for pair in _FILE.findall(patch) for path in pair}


def write_diff(path: str, old: str | None, new: str | None) -> str:
    """None stands for a file that does not exist."""
    lines = difflib.unified_diff(
        (old or "").splitlines(keepends=True),
        (new or "").splitlines(keepends=True),
        "/dev/null" if old is None else f"a/{path}",
        "/dev/null" if new is None else f"b/{path}",
    )
    body = "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
    return f"diff --git a/{path} b/{path}\n{body}"
