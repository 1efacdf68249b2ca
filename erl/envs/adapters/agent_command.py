"""An agent that is a command: it reads its task as JSON, and prints its reward as its last line."""

from __future__ import annotations

import contextlib
import json
import shutil
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from erl.envs.adapters.agent_process import Finished, running_process
from erl.envs.adapters.agent_program import MAX_CHARACTERS, Crash, Llm
from erl.envs.protocol import Step
from erl.envs.runtime.checks import EnvFault, WrongType, checked_step, shortened
from erl.errors import InputError

_FIELDS = {"reward", "feedback", "success", "metrics"}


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
        if finished.status:
            return finished.crash()
        line = finished.output.decode("utf-8-sig", errors="replace").rstrip().rpartition("\n")[2]
        try:
            return checked_step(_as_step(json.loads(line)), MAX_CHARACTERS)
        except (ValueError, RecursionError, OverflowError, WrongType) as error:
            raise InputError(
                f"{self.key}: the last line that it prints must be a number, or a JSON object with `reward` and any of "
                f"`feedback`, `success` and `metrics`. It was {shortened(line, 200)!r}."
            ) from error


def _as_step(printed: Any) -> Step:
    if not isinstance(printed, dict):
        return Step(reward=printed)
    if "fault" in printed:
        raise EnvFault(shortened(str(printed["fault"]), MAX_CHARACTERS))
    if "reward" not in printed or printed.keys() - _FIELDS:
        raise WrongType("a reward", printed)
    given = {name: value for name, value in printed.items() if value is not None or name == "reward"}
    return Step(**given)
