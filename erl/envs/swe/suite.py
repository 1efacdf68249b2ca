"""One attempt at an issue; and the issues, with where each one's repository comes from."""

from __future__ import annotations

import contextlib
import logging
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from erl.envs.protocol import Env, Start, Step
from erl.envs.runtime.checks import checked_reward
from erl.envs.suite import Split, Suite
from erl.envs.swe import releases
from erl.envs.swe.actions import NO_ACTION, SYSTEM, SweOptions, expert_replies, parse_action, perform, shorten
from erl.envs.swe.grading import BrokenRecord, Submission, add_hidden_tests, apply_files, collect, run_hidden_tests
from erl.envs.swe.records import read_record
from erl.envs.swe.sandbox import Launch, Sandbox, SandboxLost, bubblewrap, container, require_launcher
from erl.errors import InputError
from erl.system.loops import resolve
from erl.system.progress import report_progress
from erl.system.user_code import Extension
from erl.tasks.files import matching_files
from erl.types import Task

log = logging.getLogger(__name__)

Judge = Callable[[Mapping[str, Any], str], Step]

# A loss and not a fault: else wrecking the sandbox would be a way to take a bad attempt out of its group.
_LOSS = "The sandbox stopped answering, and the changes were lost."
_LOST = Step(_LOSS, done=True, success=False, feedback=_LOSS)


_SPARE_SECONDS = 30  # of a step, for starting the sandbox that grades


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


class SweSuite(Suite[SweOptions]):
    options_type = SweOptions
    columns = ("instance_id",)
    run_in = "thread"

    def check(self) -> None:
        options = self.options
        key = f"{self.key}.options"
        if (options.reward == "judge") != (options.judge is not None):
            raise InputError(f"{key}.reward=judge and {key}.judge=file.py:function go together: set both or neither.")
        if options.repositories is not None and options.container is not None:
            raise InputError(
                f"{key}.repositories is for bubblewrap, and an image has its own. Drop it or {key}.container."
            )
        needed = options.command_seconds + options.test_seconds + _SPARE_SECONDS
        if needed > self.source.timeout:
            raise InputError(
                f"A last turn runs a command and then the tests, so {self.key}.timeout must be at least {needed:g}. "
                f"Raise it, or lower {key}.command_seconds or {key}.test_seconds."
            )

    def tasks(self, split: Split) -> list[Task]:
        if (path := self.path(split)) is None:
            if split == "train":
                raise InputError(
                    f"{self.key}.train: name a file of SWE-Gym or SWE-bench records. To get SWE-Gym's, run: "
                    "hf download SWE-Gym/SWE-Gym --repo-type dataset --local-dir data/swe-gym"
                )
            return []
        require_launcher(self.options.container, f"{self.key}.options")
        self._judge()
        records: dict[str, dict[str, Any]] = {}
        for row in self.rows(path):
            record = read_record(row.values, row.where)
            if records.setdefault(record["instance_id"], record) is not record:
                raise InputError(f"{row.where}: {record['instance_id']} is in an earlier row too. Remove one of them.")
        playable = self._playable(list(records), f"{self.key}.{split}")
        return [Task(name, self.name, records[name], records[name]["repo"]) for name in playable]

    def identity(self, data: Mapping[str, Any]) -> Any:
        return data["instance_id"]

    def prepare(self, tasks: Sequence[Task]) -> None:
        for done, task in enumerate(tasks):
            report_progress("preparing the repositories", done, len(tasks))
            self._launch(task.data)
        if tasks:
            report_progress("trying the sandbox")
            self._try_sandbox(tasks[0].data)

    def make(self) -> Env:
        return SweEnv(self.open_sandbox, self.options, self.source.max_turns, self._judge())

    def open_sandbox(self, record: Mapping[str, Any]) -> Sandbox:
        setup = record["setup"] or (releases.SETUP if self._rebuilds else "")
        memory = self.options.memory_mb << 20
        return Sandbox(self._launch(record), setup=setup, memory=memory, start_seconds=self.source.timeout)

    @property
    def _rebuilds(self) -> bool:
        return self.options.container is None and self.options.repositories is None

    def _folder(self, instance_id: str) -> Path:
        if self.options.repositories is None:
            return releases.rebuild(instance_id)
        return Path(self.options.repositories).expanduser().absolute() / instance_id

    def _launch(self, record: Mapping[str, Any]) -> Launch:
        if self.options.container is not None:
            return container(self.options.container, record["instance_id"])
        return bubblewrap(self._folder(record["instance_id"]), self.options.memory_mb << 20)

    def _judge(self) -> Judge | None:
        if self.options.judge is None:
            return None
        key = f"{self.key}.options.judge"
        judge = Extension(key, self.options.judge).load_taking(2, "must be a function of two arguments, (task, patch)")
        return lambda task, patch: checked_reward(resolve(judge(task, patch), self.source.timeout), key)

    def _playable(self, names: list[str], key: str) -> list[str]:
        if self.options.container is not None:
            return names
        if self._rebuilds:
            found = [name for name in names if name in releases.RELEASES]
            reason = f"only {', '.join(releases.RELEASES)} can be rebuilt from PyPI"
        else:
            found = [name for name in names if (self._folder(name) / "repo").is_dir()]
            reason = f"{self.options.repositories} has no INSTANCE_ID/repo folder for them"
        if missing := sorted(set(names) - set(found)):
            message = (
                f"{len(missing)} of the {len(names)} records of {key} (such as {missing[0]}) have no repository and "
                f"are left out: {reason}. Set {self.key}.options.container to use the official images, "
                f"or {self.key}.options.repositories to a folder that has them."
            )
            if not found:
                raise InputError(message)
            log.warning(message)
        return found

    def _try_sandbox(self, record: Mapping[str, Any]) -> None:
        """Refuse now, and not in every attempt, a sandbox that cannot start, shows the answers or cannot run tests."""
        paths = [path for path in (self.path("train"), self.path("eval")) if path is not None]
        files = [file.resolve() for path in paths for file in matching_files(path)]
        repository = None if self.options.container else (self._folder(record["instance_id"]) / "repo").resolve()
        try:
            with contextlib.closing(self.open_sandbox(record)) as sandbox:
                shown = [file for file in files if not sandbox.run(f"test -e {shlex.quote(str(file))}", 30).status]
                add_hidden_tests(sandbox, record, self.options.test_seconds)
                before = run_hidden_tests(sandbox, record, self.options.test_seconds)
        except BrokenRecord as error:
            raise InputError(f"The {error}\nIs its repository at the record's base_commit?") from error
        except SandboxLost as error:
            advice = (
                f"Check {self.key}.options.container: it must keep standard input open (docker run -i)."
                if self.options.container
                else "It needs bubblewrap 0.8 or later, and the right to make namespaces, which Docker and Ubuntu's "
                f"AppArmor withhold by default. Or name a container command in {self.key}.options.container."
            )
            raise InputError(f"The sandbox of {record['instance_id']} did not start: {error}\n{advice}") from error
        shown += [file for file in files if repository and file.is_relative_to(repository)]
        if shown:
            raise InputError(
                f"The sandbox can see {shown[0]}, which holds the reference patches and the hidden tests. "
                "Move the file, or stop the container command from mounting its folder."
            )
        if before.limit:
            raise InputError(
                f"The tests of {record['instance_id']} reach the {before.limit} limit before any change, so no attempt "
                f"could earn anything. Raise {self.key}.options.test_seconds or {self.key}.options.memory_mb."
            )
        if 0 < before.to_keep == before.broken:
            raise InputError(
                f"No PASS_TO_PASS test of {record['instance_id']} passes before any change, so no attempt could earn "
                f"anything. Mend its venv or image, or give the record a setup or test_command.\n{before.output}"
            )
