"""The command that runs a record's tests, and what its output says of each."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import Any

from erl.envs.swe.patches import split_files


class Status(IntEnum):
    """Worst first."""

    FAILED = 0
    EXPECTED_FAILURE = 1
    PASSED = 2


_PYTEST = "python -m pytest -rpfEx --tb=no --color=no --continue-on-collection-errors -p no:cacheprovider"
_DJANGO = "python tests/runtests.py --verbosity 2 --settings=test_sqlite --parallel 1"
_WORDS = {
    **dict.fromkeys(("PASSED", "ok", "OK"), Status.PASSED),
    **dict.fromkeys(("XFAIL", "expected failure", "f"), Status.EXPECTED_FAILURE),
}


def hidden_test_command(record: Mapping[str, Any]) -> str:
    if record["test_command"]:
        return record["test_command"]
    names = record["FAIL_TO_PASS"] + record["PASS_TO_PASS"]
    patched = [diff.path for diff in split_files(record["test_patch"]) if diff.path.endswith(".py")]
    if record["repo"] == "django/django":
        modules = [path.removeprefix("tests/").removesuffix(".py").replace("/", ".") for path in patched]
        matches = [re.fullmatch(r"\w+ \(([\w.]+?)\.[A-Z][\w.]*\)", name) for name in names]
        named = [match[1] for match in matches if match]
        return f"PYTHONIOENCODING=utf8 {_DJANGO} {shlex.join(sorted({*modules, *named}))}"
    if record["repo"] == "sympy/sympy":
        return f"python bin/test -C --verbose --no-colors {shlex.join(patched)}"
    if record["repo"] == "python/mypy":  # one of its files holds thousands of cases
        return f"{_PYTEST} -n0 {shlex.join(names)}"
    # Whole files, because the records cut a test's name at its first space, and pytest would not find it.
    return f"{_PYTEST} {shlex.join(sorted({name.partition('::')[0] for name in names}))}"


def read_statuses(output: str) -> dict[str, Status]:
    """Each test's status in the output of pytest, unittest or SymPy's runner. Of several reports the worst holds."""
    statuses: dict[str, Status] = {}
    for name, word in _reports(output):
        statuses[name] = min(_WORDS.get(word, Status.FAILED), statuses.get(name, Status.PASSED))
    return statuses


def _reports(output: str) -> Iterator[tuple[str, str]]:
    waiting: list[str] = []  # unittest's names for the test whose result is still to come
    for line in (line.strip()[:2000] for line in output.splitlines()):
        if match := re.match(r"(PASSED|FAILED|ERROR|XFAIL) (\S.*)", line):
            yield from ((name, match[1]) for name in {match[2], match[2].partition(" - ")[0], match[2].split()[0]})
        elif match := re.fullmatch(r"(test_\w+) (ok|F|E|f)(?: +\[\w+\])?", line):
            yield match[1], match[2]
        elif match := re.match(r"(FAIL|ERROR): (\w+ \([\w.]+\))", line):
            yield match[2], match[1]
        else:
            if match := re.match(r"\w+ \([\w.]+\)", line):
                waiting = [match[0]]
            title, dots, ending = line.partition(" ...")
            if dots and waiting:
                waiting.append(title)  # the first line of its docstring, where a test has one
            word = (ending if dots else line).rpartition("... ")[2].strip()
            if word in ("ok", "FAIL", "ERROR", "expected failure"):
                yield from ((name, word) for name in waiting)
                waiting = []
