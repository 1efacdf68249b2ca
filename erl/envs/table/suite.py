"""One-turn tasks from a table of prompts and answers."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from erl.config.fields import setting
from erl.envs.answers import gold_answers, nested
from erl.envs.protocol import Env, Start, Step
from erl.envs.suite import Split, Suite
from erl.envs.table.rewards import REWARDS, gold_number
from erl.errors import InputError, suggest
from erl.system.user_code import load_object
from erl.tasks.files import Row, stream_rows
from erl.tasks.row_tasks import as_row, row_task, without_id
from erl.types import Task

Reward = Callable[[str, Mapping[str, Any]], Any]

_PROMPT_COLUMNS = ("prompt", "question", "problem", "messages", "input")
_ANSWER_FORMAT = 'End your reply with a line of the form "answer: ...".'


@dataclass(frozen=True)
class TableOptions:
    reward: str = setting("exact", "`exact`, `f1`, `number`, or your function as `file.py:name` or `module:name`.")
    system: str | None = setting(None, "The system prompt of rows that have none; null asks for `answer: ...`.")


class TableEnv(Env):
    def __init__(self, reward: Reward, system: str, key: str) -> None:
        self._reward, self._system, self._key = reward, system, key

    def reset(self, task: Mapping[str, Any]) -> Start:
        self._task = as_row(task)
        return Start(task.get("system") or self._system, task["prompt"], tuple(task["answers"]))

    def step(self, text: str) -> Step:
        result = self._reward(text, copy.deepcopy(self._task))
        reward, feedback = result if isinstance(result, tuple | list) and len(result) == 2 else (result, "")
        if not hasattr(reward, "__float__") or not isinstance(feedback, str | None):
            raise InputError(f"{self._key} must return a number, or a number and a text, not {result!r:.60}.")
        feedback = feedback or f"The reply earned {float(reward):g}, where 1 is a success."
        return Step(feedback, float(reward), done=True, feedback=feedback)

    def expert(self) -> Sequence[str] | None:
        """The first way to give the gold answer that the reward function accepts."""
        answers = self._task["answers"][:1]
        replies = [f"answer: {answer}" for answer in answers] + answers
        return next(([reply] for reply in replies if self.step(reply).reward >= 1), None)


class TableSuite(Suite[TableOptions]):
    options_type = TableOptions
    run_in = "thread"

    def tasks(self, split: Split) -> list[Task]:
        self._reward()
        path = self.path(split)
        return [] if path is None else [self._task(row, split) for row in stream_rows(path, _PROMPT_COLUMNS)]

    def identity(self, data: Mapping[str, Any]) -> Any:
        if self.options.reward in REWARDS:
            return [data.get("system") or "", " ".join(data["prompt"].split())]
        return without_id(data)  # a user's function may read any column

    def make(self) -> Env:
        default = _ANSWER_FORMAT if self.options.reward in REWARDS else ""
        system = default if self.options.system is None else self.options.system
        return TableEnv(self._reward(), system, f"{self.key}.options.reward")

    def _task(self, row: Row, split: Split) -> Task:
        answers = gold_answers(row, required=self.options.reward in REWARDS)
        if self.options.reward == "number":
            answers = [gold_number(answer, row.where) for answer in answers]
        return row_task(row, self.name, split, **_prompts(row), answers=answers)

    def _reward(self) -> Reward:
        name, key = self.options.reward, f"{self.key}.options.reward"
        if name in REWARDS:
            return REWARDS[name]
        if ":" not in name:
            raise InputError(f"{key}: no reward {name!r}. {suggest(name, REWARDS)} Name your own as file.py:function.")
        function: Reward = load_object(name, key)
        try:
            inspect.signature(function).bind("reply", {})
        except (TypeError, ValueError) as error:
            raise InputError(f"{key}: {name} must be a function of two arguments, (reply, task).") from error
        if inspect.iscoroutinefunction(function):
            raise InputError(f"{key}: {name} must be a plain function, not async.")
        return function


def _prompts(row: Row) -> dict[str, str]:
    """`prompt` and `system`, from text or from a chat of one user message."""
    prompt, system = row.need(*_PROMPT_COLUMNS), row.find("system", "system_prompt") or ""
    chat = nested(prompt)
    if isinstance(chat, list) and all(isinstance(message, dict) and "role" in message for message in chat):
        if [message["role"] for message in chat] not in (["user"], ["system", "user"]):
            raise InputError(f"{row.where}: a chat prompt must be one user message, after at most one system message.")
        prompt, system = chat[-1].get("content"), chat[0].get("content") if chat[1:] else system
    if not isinstance(prompt, str | int | float) or not isinstance(system, str):
        raise InputError(f"{row.where}: the prompt and the system prompt must be text.")
    return {"prompt": str(prompt).strip(), "system": system}
