"""What stands in for an environment at a logged prompt: a judge, a reward function, or nothing."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from erl.envs.protocol import Env, Start, Step
from erl.envs.runtime.batches import Submission
from erl.envs.table.adapters import adapter_for
from erl.envs.table.judge import Judge, JudgeOptions
from erl.envs.table.suite import Reward, RewardOptions
from erl.errors import InputError
from erl.system.progress import report_progress
from erl.system.user_code import Extension

_OF_THE_LOGGED_REPLY = (
    "{criteria} The reply has been given already. If what followed shows that it went wrong, it fails. "
    "A further question or a new request is no complaint."
)


@dataclass(frozen=True)
class Graders:
    """Only a judge can say whether a logged reply failed: a reward function may check no more than a format."""

    reward: str | None
    judge: JudgeOptions
    key: str  # of the options, for messages

    @property
    def has_judge(self) -> bool:
        return self.judge.url is not None or self.judge.model is not None or self.reward == "judge"

    @property
    def can_grade(self) -> bool:
        """Whether anything grades a new reply."""
        return self.reward is not None or self.has_judge

    def load(self) -> None:
        if self.can_grade:
            self._of_new_replies()
        if self.has_judge:
            self._judge()

    def check(self) -> None:
        if self.has_judge:
            report_progress("trying the judge")
            self._judge().check()

    def env(self, timeout: float) -> Env:
        return _Grading(self, timeout)

    def for_task(self, task: Mapping[str, Any]) -> Reward:
        """A task that has no `logged_reply` beside the reply is about the logged reply itself."""
        if "logged_reply" in task:
            return self._of_new_replies()
        judge = self._judge(_OF_THE_LOGGED_REPLY.format(criteria=self.judge.criteria))
        return Reward(functools.partial(_judged, judge), RewardOptions(), f"{self.key}.judge")

    def _of_new_replies(self) -> Reward:
        if self.reward is None or self.reward == "judge":
            return Reward(functools.partial(_judged, self._judge()), RewardOptions(), f"{self.key}.judge")
        function = Extension(f"{self.key}.reward", self.reward)
        if ":" not in self.reward:
            raise InputError(f"{function.key}: logs have no gold answers. Name a function of yours, file.py:name.")
        problem = "must be a function of two arguments, (reply, task)"
        if adapter_for(function.load()):
            raise function.misuse(problem)
        return Reward(function.load_taking(2, problem), RewardOptions(), function.key)

    def _judge(self, criteria: str | None = None) -> Judge:
        return Judge(self.judge, criteria, f"{self.key}.judge")


def _judged(judge: Judge, reply: str, task: Mapping[str, Any]) -> tuple[float, str]:
    """The feedback may be all that tells the judge what was wanted."""
    evidence = []
    if task["feedback"] and "logged_reply" in task:
        evidence = [("another-reply", task["logged_reply"]), ("what-followed-the-other-reply", task["feedback"])]
    elif task["feedback"]:
        evidence = [("what-followed-the-reply", task["feedback"])]
    return judge(reply, {**task, "answers": []}, evidence)


class _Grading(Env):
    """As an `Env`, a grader has the threads, the time limit and the rules for faults that a table's reward has."""

    def __init__(self, graders: Graders, timeout: float) -> None:
        self._graders = graders
        self._timeout = timeout

    def reset(self, task: Mapping[str, Any]) -> Start:
        if "feedback" not in task:  # the task itself, and not what `LogAgent` shows of it
            raise InputError("Logs have no environment to play. `erl-data check` shows their turns.")
        self._task = task
        return Start()

    def step(self, text: str) -> Step:
        step = self._graders.for_task(self._task).score(text, Submission(self._task, text, ()), None, self._timeout)
        assert step is not None  # only a reward for TRL may not apply
        return step
