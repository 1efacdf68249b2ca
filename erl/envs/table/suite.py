"""One-turn tasks from a table of prompts and answers. A prompt is text, or a chat that ends with a user's message."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from erl.config.fields import setting
from erl.envs.answers import gold_answers, nested
from erl.envs.protocol import Env, Start, Step, succeeded
from erl.envs.runtime.checks import WrongType, checked_start
from erl.envs.suite import RowSuite, Split
from erl.envs.table.judge import Judge, JudgeOptions
from erl.envs.table.numbers import gold_number
from erl.envs.table.rewards import REWARDS, accepted_answers
from erl.envs.table.scoring import BUILT_IN, Reward, RewardOptions, check_rewards, combined, load_reward
from erl.errors import InputError
from erl.system.progress import report_progress
from erl.tasks.files import Row, as_row
from erl.tasks.tool_results import in_call_order
from erl.types import Task

_ANSWER_FORMAT = 'End your reply with a line of the form "answer: ...".'
_BOX_FORMAT = "Put your final answer in \\boxed{}."
_UNNAMED = ""  # stands for the one reward of `options.reward`

_PROMPT_COLUMNS = ("prompt", "question", "problem", "messages", "input")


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


class TableSuite(RowSuite[TableOptions]):
    options_type = TableOptions
    columns = _PROMPT_COLUMNS

    def check(self) -> None:
        options = self.options
        key = f"{self.key}.options"
        if options.rewards:
            if self.source.options.get("reward") is not None:
                raise InputError(f"{key} has both reward and rewards. Drop one, or set {key}.reward=null.")
            check_rewards(options.rewards, f"{key}.rewards")
        self._named = options.rewards or {_UNNAMED: RewardOptions(options.reward or "exact")}
        self._functions = {reward.function for reward in self._named.values()}
        if options.judge.url is not None and "judge" not in self._functions:
            raise InputError(f"{key}.judge is set, but no reward uses it. Set {key}.reward=judge.")
        if "math" in self._functions:
            self.run_in = "process"  # its time limits are alarms

    def tasks(self, split: Split) -> list[Task]:
        self._rewards()  # so that a wrong name is refused before a model loads
        return super().tasks(split)

    def identity(self, data: Mapping[str, Any]) -> Any:
        if not self._functions.issubset(BUILT_IN):
            return super().identity(data)  # a user's function may read any column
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

    def read_row(self, row: Row) -> Mapping[str, Any]:
        answers = gold_answers(row, required=not self._functions.isdisjoint(REWARDS))
        if "number" in self._functions:
            numbers = [gold_number(answer, row.where) for answer in answers]
            if self._functions == {"number"}:  # any other reward gets the answers as they are written
                answers = numbers
        return as_row(row.values | _prompt_columns(row) | {"answers": answers}, row.where)

    def _rewards(self) -> dict[str, Reward]:
        key = f"{self.key}.options"
        rewards = {}
        for name, options in self._named.items():
            place = f"{key}.reward" if name == _UNNAMED else f"{key}.rewards.{name}.function"
            rewards[name] = load_reward(options, place, self.options.judge, f"{key}.judge")
        return rewards


def _prompt_columns(row: Row) -> dict[str, Any]:
    """`prompt` and `system`, and `earlier_turns` if there are any."""
    row.refuse_media()
    prompt = row.need(*_PROMPT_COLUMNS)
    system = row.find("system", "system_prompt") or ""
    earlier = []
    chat = nested(prompt)
    if isinstance(chat, list) and all(isinstance(message, dict) and "role" in message for message in chat):
        for message in chat:
            Row(message, row.where, row.number).refuse_media()
        earlier = [{**message, "content": _joined(message.get("content"))} for message in chat]
        if earlier and earlier[0]["role"] in ("system", "developer"):
            system = earlier.pop(0)["content"]
        if not earlier or earlier[-1]["role"] != "user":
            raise InputError(f"{row.where}: a chat prompt must end with one user message, for the model to answer.")
        prompt = earlier.pop()["content"]
    if not isinstance(prompt, str | int | float) or not isinstance(system, str):
        raise InputError(f"{row.where}: the prompt and the system prompt must be text.")
    columns: dict[str, Any] = {"prompt": str(prompt).strip(), "system": system}
    if earlier:
        columns["earlier_turns"] = _checked(earlier, row.where)
    return columns


def _joined(content: Any) -> Any:
    """Content that is given in parts, all of them text, as one text."""
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) and "text" in str(part.get("type") or "text")
        for part in content
    ):
        return "".join(part["text"] for part in content)
    return content


def _checked(turns: list[dict[str, Any]], where: str) -> list[Any]:
    try:
        return in_call_order(list(checked_start(Start(messages=turns)).messages), where)
    except WrongType as error:
        wanted = str(error).removeprefix("must return ")
        raise InputError(f"{where}: the earlier turns of a chat must have {wanted}.") from None
