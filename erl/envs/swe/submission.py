"""Which of an attempt's changes reach the hidden tests."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from erl.envs.swe.patches import touched_paths
from erl.envs.swe.sandbox import Refusal, Sandbox

_MAX_CHARACTERS = 32 << 20
_RUNNER_FILE = re.compile(
    r"conftest\.py|\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg|pyproject\.toml|runtests\.py|(site|user)customize(\.py)?"
    r"|.*\.(pth|pyc|egg-info|dist-info)"
)
_TEST_FILE = re.compile(r"_?(unit_?)?tests?|_?testing|test[-_].*|.*_tests?\.py|tests\.py")


@dataclass(frozen=True)
class Submission:
    files: dict[str, str | None]  # the new text by path; None for a deleted file
    ignored: list[str]


def collect(sandbox: Sandbox, record: Mapping[str, Any], original: Collection[str]) -> Submission:
    """The changes that count, out of all that were made in the sandbox since it held the `original` paths."""
    reference = touched_paths(record["patch"])
    tests = touched_paths(record["test_patch"])
    tests |= {name.partition("::")[0] for name in record["FAIL_TO_PASS"] + record["PASS_TO_PASS"]}
    known_roots = {_import_root(path) for path in (*original, *reference)}
    files: dict[str, str | None] = {}
    ignored = []
    room = _MAX_CHARACTERS
    for path, exists in sandbox.changes().items():
        parts = PurePosixPath(path).parts
        # A new top-level module could stand in for pytest, or for any library that the tests import.
        protected = path in tests or _import_root(path) not in known_roots or any(map(_RUNNER_FILE.fullmatch, parts))
        # Some projects ship code under such names (django/test), and then the reference patch touches it.
        if protected or (path not in reference and any(map(_TEST_FILE.fullmatch, parts))) or room < 0:
            ignored.append(path)
            continue
        try:
            files[path] = sandbox.read(path) if exists else None
        except Refusal:
            ignored.append(path)
        room -= len(files.get(path) or "")
    return Submission(files, ignored)


def _import_root(path: str) -> tuple[str, ...]:
    parts = PurePosixPath(path).parts
    return parts[:2] if parts[0] in ("src", "lib") else parts[:1]
