"""An agent that is a command: it reads its task as JSON, and prints its reward as its last line."""

from __future__ import annotations

import contextlib
import json
import shutil
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from erl.envs.programs.process import Finished, running_process
from erl.envs.programs.program import MAX_CHARACTERS, Llm
from erl.envs.protocol import Step
from erl.envs.runtime.checks import EnvFault, WrongType, checked_step, shortened
from erl.envs.runtime.endings import crash_of_process
from erl.errors import InputError
from erl.types import Crash

_FIELDS = {"reward", "feedback", "success", "metrics", "fault"}


@dataclass(frozen=True)
class AgentCommand:
    words: tuple[str, ...]
    key: str

    def check(self) -> None:
        if shutil.which(self.words[0]) is None:
            raise InputError(
                f"{self.key}: {self.words[0]!r} is no program on PATH, and no executable file. "
                "Give the command as a list of words, such as [node, agent.js]."
            )

    def in_process(self, task: Mapping[str, Any], llm: Llm) -> contextlib.AbstractContextManager[Future[Step | Crash]]:
        line = json.dumps(task, default=str) + "\n"
        return running_process(self.words, line.encode(), llm, self._read)

    def _read(self, finished: Finished) -> Step | Crash:
        line = finished.output.decode("utf-8-sig", errors="replace").rstrip().rpartition("\n")[2]
        printed = _parsed(line)
        _raise_if_fault(printed)
        if finished.status:
            return crash_of_process(finished.status, finished.errors)
        try:
            return checked_step(_as_step(printed), MAX_CHARACTERS)
        except (OverflowError, WrongType) as error:
            raise InputError(
                f"{self.key}: the last line that it prints must be a number, or a JSON object with `reward` and any of "
                f"`feedback`, `success` and `metrics`. It was {shortened(line, 200)!r}."
            ) from error


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _raise_if_fault(printed: Any) -> None:
    """A program that prints all its fields has an empty `fault` beside its reward."""
    fault = printed.get("fault") if isinstance(printed, dict) else None
    if fault or (fault == "" and printed.get("reward") is None):
        raise EnvFault(shortened(str(fault), MAX_CHARACTERS))


def _as_step(printed: Any) -> Step:
    if not isinstance(printed, dict):
        return Step(reward=printed)
    if "reward" not in printed or printed.keys() - _FIELDS:
        raise WrongType("a reward", printed)
    given = {name: printed[name] for name in _FIELDS - {"fault"} if printed.get(name) is not None}
    return Step(**{"reward": printed["reward"]} | given)
