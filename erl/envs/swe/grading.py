"""Runs the hidden tests on a submission, in a sandbox that the agent never touched."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from erl.envs.swe.patches import write_diff
from erl.envs.swe.runners import Status, hidden_test_command, read_statuses
from erl.envs.swe.sandbox import Outcome, Refusal, Sandbox, SandboxLost

_LOG_BYTES = 4 << 20
_APPLY = 'diff=$(mktemp); cat > "$diff"; git apply "$diff" || patch --batch --forward -p1 -i "$diff"'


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
