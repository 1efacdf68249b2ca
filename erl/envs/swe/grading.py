"""Which of an attempt's changes reach the hidden tests, and how those are run, in a sandbox that it never touched."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from pathlib import PurePosixPath
from typing import Any

from erl.envs.swe.records import split_files, touched_paths, write_diff
from erl.envs.swe.sandbox import Outcome, Refusal, Sandbox, SandboxLost

_MAX_CHARACTERS = 32 << 20
_RUNNER_FILE = re.compile(
    r"conftest\.py|\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg|pyproject\.toml|runtests\.py|(site|user)customize(\.py)?"
    r"|.*\.(pth|pyc|egg-info|dist-info)"
)
_TEST_FILE = re.compile(r"_?(unit_?)?tests?|_?testing|test[-_].*|.*_tests?\.py|tests\.py")

_LOG_BYTES = 4 << 20
_APPLY = 'diff=$(mktemp); cat > "$diff"; git apply "$diff" || patch --batch --forward -p1 -i "$diff"'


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


class BrokenRecord(Exception):
    """The record does not fit its repository. No agent is to blame, so the attempt ends as a fault."""


@dataclass(frozen=True)
class Verdict:
    fixed: int  # of the FAIL_TO_PASS tests
    to_fix: int
    broken: int  # of the PASS_TO_PASS tests
    to_keep: int
    limit: str  # the one that stopped the tests, if any did
    output: str  # its end, for the user only

    @property
    def share(self) -> float:
        return 0.0 if self.broken or self.limit else self.fixed / self.to_fix

    @property
    def resolved(self) -> bool:
        return self.share == 1

    def describe(self) -> str:
        """Counts only: a hidden test's name or output would give the retry what a first attempt never has."""
        if self.limit:
            return f"The hidden tests were stopped at the {self.limit} limit."
        return (
            f"{self.fixed} of the {self.to_fix} hidden tests of the issue pass. "
            f"{self.broken} of the {self.to_keep} tests that passed before now fail."
        )


def apply_files(sandbox: Sandbox, files: Mapping[str, str | None]) -> str:
    """Write the files, and return the difference that they make as a patch."""
    diffs = []
    for path, new in sorted(files.items(), key=lambda item: (item[1] is not None, item[0])):
        try:
            old = sandbox.read(path)
        except Refusal:
            old = None
        try:
            if new != old:
                sandbox.write(path, new)
                diffs.append(write_diff(path, old, new))
        except Refusal:  # such as a file where the original has a folder: the tests run without it
            continue
    return "".join(diffs)


def add_hidden_tests(sandbox: Sandbox, record: Mapping[str, Any], seconds: float) -> None:
    """Comes before the submission, so that no submission can make it fail."""
    applied = sandbox.run(_APPLY, seconds, stdin=record["test_patch"])
    if applied.status:
        raise BrokenRecord(f"test_patch of {record['instance_id']} does not apply: {applied.output.strip()[-300:]}")


def run_hidden_tests(sandbox: Sandbox, record: Mapping[str, Any], seconds: float) -> Verdict:
    try:
        outcome = sandbox.run(hidden_test_command(record), seconds, keep=_LOG_BYTES)
    except SandboxLost as error:  # the submitted code ran here, so this is its failure
        outcome = Outcome(str(error), 1, "sandbox's")
    statuses = read_statuses(outcome.output)
    # Code under test can raise pytest's expected failure itself, so only a pass counts as a fix.
    fixed = sum(statuses.get(name) is Status.PASSED for name in record["FAIL_TO_PASS"])
    broken = sum(statuses.get(name, Status.FAILED) is Status.FAILED for name in record["PASS_TO_PASS"])
    to_fix = len(record["FAIL_TO_PASS"])
    to_keep = len(record["PASS_TO_PASS"])
    return Verdict(fixed, to_fix, broken, to_keep, outcome.limit, outcome.output[-1000:].strip())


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
