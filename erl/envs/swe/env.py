"""One attempt at one issue."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from erl.envs.protocol import Env, Start, Step
from erl.envs.swe.actions import NO_ACTION, SYSTEM, SweOptions, expert_replies, parse_action, perform, shorten
from erl.envs.swe.grading import Submission, add_hidden_tests, apply_files, collect, run_hidden_tests
from erl.envs.swe.sandbox import Sandbox, SandboxLost

Judge = Callable[[Mapping[str, Any], str], Step]

# A loss and not a fault: else wrecking the sandbox would be a way to take a bad attempt out of its group.
_LOSS = "The sandbox stopped answering, and the changes were lost."
_LOST = Step(_LOSS, done=True, success=False, feedback=_LOSS)


class SweEnv(Env):
    def __init__(
        self,
        open_sandbox: Callable[[Mapping[str, Any]], Sandbox],
        options: SweOptions,
        max_turns: int,
        judge: Judge | None,
    ) -> None:
        self._open_sandbox = open_sandbox
        self._options = options
        self._max_turns = max_turns
        self._judge = judge
        self._held = contextlib.ExitStack()

    def reset(self, task: Mapping[str, Any]) -> Start:
        self.close()
        self._record = task
        self._turns = 0
        self._sandbox = self._held.enter_context(contextlib.closing(self._open_sandbox(task)))
        self._original = self._sandbox.begin()
        issue = shorten(task["problem_statement"].replace("\r\n", "\n").strip(), self._options.issue_characters)
        system = SYSTEM if self._options.system is None else self._options.system
        return Start(system, f"{issue}\n\nYou have {self._max_turns} turns.")

    def step(self, text: str) -> Step:
        self._turns += 1
        action = parse_action(text)
        if action is not None and action.name == "submit":
            return self._submit("Submitted.")
        try:
            observation = NO_ACTION if action is None else perform(action, self._sandbox, self._options)
        except SandboxLost:
            return _LOST
        if self._turns < self._max_turns:
            return Step(observation)
        return self._submit(f"{observation}\nNo turns are left, so the repository was submitted as it is.")

    def on_full_context(self) -> Step:
        return self._submit("")

    def expert(self) -> Sequence[str] | None:
        patch = self._record["patch"]
        return expert_replies(patch, self._sandbox, self._max_turns) if patch else None

    def close(self) -> None:
        self._held.close()

    def _submit(self, observation: str) -> Step:
        try:
            submission = collect(self._sandbox, self._record, self._original)
        except SandboxLost:
            return _LOST
        self.close()
        reward, success, feedback = self._grade(submission)
        if submission.ignored:
            feedback += f" Tests, their settings and new top-level files do not count: {_some(submission.ignored)}."
        return Step(observation, reward, done=True, success=success, feedback=shorten(feedback, 2000))

    def _grade(self, submission: Submission) -> tuple[float, bool, str]:
        unchanged = 0.0, False, "No source file was changed, so the issue is not fixed."
        if not submission.files:
            return unchanged
        with contextlib.closing(self._open_sandbox(self._record)) as sandbox:
            add_hidden_tests(sandbox, self._record, self._options.test_seconds)
            patch = apply_files(sandbox, submission.files)
            if not patch:
                return unchanged
            verdict = run_hidden_tests(sandbox, self._record, self._options.test_seconds)
        feedback = f"You changed {_some(list(submission.files))}. {verdict.describe()}"
        if self._judge is None:
            earned = verdict.share if self._options.reward == "share" else float(verdict.resolved)
            return earned, verdict.resolved, feedback
        rated = self._judge(self._record, patch.encode(errors="replace").decode())
        if not 0 <= rated.reward <= 1:
            raise ValueError(f"the judge must return a number from 0 to 1, not {rated.reward}")
        return rated.reward, verdict.resolved, f"{feedback} {rated.feedback}".strip()


def _some(paths: Sequence[str]) -> str:
    return ", ".join(paths[:5]) + (f" and {len(paths) - 5} more" if len(paths) > 5 else "")
