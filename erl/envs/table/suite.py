"""One-turn tasks from a table of prompts and answers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from erl.config.fields import setting
from erl.envs.answers import gold_answers
from erl.envs.protocol import Env, Start, Step, succeeded
from erl.envs.suite import Split, Suite
from erl.envs.table.judge import Judge, JudgeOptions
from erl.envs.table.numbers import gold_number
from erl.envs.table.prompts import PROMPT_COLUMNS, prompt_columns
from erl.envs.table.rewards import REWARDS, accepted_answers
from erl.envs.table.scoring import BUILT_IN, Reward, RewardOptions, check_rewards, combined, load_reward
from erl.errors import InputError
from erl.system.progress import report_progress
from erl.tasks.files import Row, as_row, row_task, stream_rows, without_id
from erl.types import Task

_ANSWER_FORMAT = 'End your reply with a line of the form "answer: ...".'
_BOX_FORMAT = "Put your final answer in \\boxed{}."
_UNNAMED = ""  # stands for the one reward of `options.reward`


@dataclass(frozen=True)
class TableOptions:
    reward: str | None = setting(
        "exact", "`exact`, `f1`, `number`, `math`, `judge`, or your function as `file.py:name` or `module:name`."
    )
    system: str | None = setting(None, "The system prompt of rows that have none; null says how to mark the answer.")
    rewards: dict[str, RewardOptions] = setting(
        {}, "Several by name, in place of `reward`: each has `function`, and may have `weight`, `required`, `criteria`."
    )
    judge: JudgeOptions = setting(JudgeOptions(), "The server behind the reward `judge`.")


class TableEnv(Env):
    def __init__(self, rewards: Mapping[str, Reward], system: str, timeout: float) -> None:
        self._rewards = rewards
        self._system = system
        self._timeout = timeout

    def reset(self, task: Mapping[str, Any]) -> Start:
        self._task = as_row(task)
        system = task.get("system") or self._system
        return Start(system, task["prompt"], tuple(accepted_answers(task)), task.get("earlier_turns") or ())

    def step(self, text: str) -> Step:
        steps = {name: reward.score(text, self._task, self._timeout) for name, reward in self._rewards.items()}
        return steps[_UNNAMED] if _UNNAMED in steps else combined(self._rewards, steps)

    def expert(self) -> Sequence[str] | None:
        """The first way to give the gold answer that succeeds."""
        for answer in self._task["answers"][:1]:
            replies = [f"answer: {answer}", answer, f"\\boxed{{{answer}}}"]
            if "\n" in answer:  # a worked solution is a reply as it stands
                replies.insert(0, answer)
            elif self._system == _BOX_FORMAT:
                replies.reverse()
            for reply in replies:
                step = self.step(reply)
                if succeeded(step, step.reward):
                    return [reply]
        return None


class TableSuite(Suite[TableOptions]):
    options_type = TableOptions

    def read_options(self) -> TableOptions:
        options: TableOptions = super().read_options()
        key = f"{self.key}.options"
        if options.rewards:
            if self.source.options.get("reward") is not None:
                raise InputError(f"{key} has both reward and rewards. Drop one, or set {key}.reward=null.")
            check_rewards(options.rewards, f"{key}.rewards")
        self._named = options.rewards or {_UNNAMED: RewardOptions(options.reward or "exact")}
        self._functions = {reward.function for reward in self._named.values()}
        if options.judge.url is not None and "judge" not in self._functions:
            raise InputError(f"{key}.judge is set, but no reward uses it. Set {key}.reward=judge.")
        self.run_in = "process" if "math" in self._functions else "thread"  # math's time limits are alarms
        return options

    def tasks(self, split: Split) -> list[Task]:
        self._rewards()  # so that a wrong name is refused before a model loads
        path = self.path(split)
        return (
            [] if path is None else [self._task(row, split) for row in stream_rows(path, PROMPT_COLUMNS, self.encoding)]
        )

    def identity(self, data: Mapping[str, Any]) -> Any:
        if not self._functions.issubset(BUILT_IN):
            return without_id(data)  # a user's function may read any column
        return [data.get("system") or "", " ".join(data["prompt"].split()), *(data.get("earlier_turns") or ())]

    def prepare(self, tasks: Sequence[Task]) -> None:
        for reward in self._rewards().values():
            if isinstance(reward.function, Judge):
                report_progress("trying the judge")
                reward.function.check()

    def make(self) -> Env:
        return TableEnv(self._rewards(), self._system(), self.source.timeout)

    def _system(self) -> str:
        if self.options.system is not None:
            return self.options.system
        if "math" in self._functions:
            return _BOX_FORMAT
        return _ANSWER_FORMAT if self._functions.intersection(REWARDS) else ""

    def _task(self, row: Row, split: Split) -> Task:
        answers = gold_answers(row, required=not self._functions.isdisjoint(REWARDS))
        if "number" in self._functions:
            numbers = [gold_number(answer, row.where) for answer in answers]
            if self._functions == {"number"}:  # any other reward gets the answers as they are written
                answers = numbers
        return row_task(row, self.name, split, **prompt_columns(row), answers=answers)

    def _rewards(self) -> dict[str, Reward]:
        key = f"{self.key}.options"
        rewards = {}
        for name, options in self._named.items():
            place = f"{key}.reward" if name == _UNNAMED else f"{key}.rewards.{name}.function"
            rewards[name] = load_reward(options, place, self.options.judge, f"{key}.judge")
        return rewards
