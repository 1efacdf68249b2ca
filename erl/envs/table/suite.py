"""One-turn tasks from a table of prompts and answers. A prompt is text, or a chat that ends with a user's message."""

from __future__ import annotations

import copy
import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from erl.config.fields import Code, setting
from erl.envs.answers import gold_answers, nested
from erl.envs.protocol import Env, Start, Step, succeeded
from erl.envs.runtime.batches import Grader, Submission
from erl.envs.runtime.checks import EnvFault, WrongType, checked_reward, checked_start
from erl.envs.suite import RowSuite, Split
from erl.envs.table.adapters import ADAPTERS, AS_GIVEN, Adapter, AdapterName, TrlReward, VerlReward, adapter_for
from erl.envs.table.judge import Judge, JudgeOptions
from erl.envs.table.numbers import gold_number
from erl.envs.table.rewards import REWARDS, accepted_answers
from erl.errors import InputError, require_extra, suggest
from erl.system.loops import resolve
from erl.system.progress import report_progress
from erl.system.schemas import BadSchema, check_schemas
from erl.system.user_code import Extension
from erl.tasks.files import Row, as_row
from erl.tasks.tool_results import in_call_order
from erl.types import Task

BUILT_IN = (*REWARDS, "judge")

_ANSWER_FORMAT = 'End your reply with a line of the form "answer: ...".'
_BOX_FORMAT = "Put your final answer in \\boxed{}."
_UNNAMED = ""  # stands for the one reward of `options.reward`

_PROMPT_COLUMNS = ("prompt", "question", "problem", "messages", "input")

Scores = Mapping[str, Step | None]  # of one reply, by the name of each reward that takes batches


@dataclass(frozen=True)
class RewardOptions:
    function: str | Code | None = setting(None, "Anything that `reward` takes.")
    weight: float = setting(1.0, "Its factor in the sum.")
    required: bool | None = setting(None, "Whether success needs it. Null: if its weight is positive.")
    criteria: str | None = setting(None, "For `judge`: in place of `judge.criteria`.")
    adapter: AdapterName | None = setting(None, "In place of `adapter`.")

    @property
    def decides_success(self) -> bool:
        return self.weight > 0 if self.required is None else self.required

    def adapted_by(self, default: AdapterName | None) -> RewardOptions:
        return self if self.function in BUILT_IN else dataclasses.replace(self, adapter=self.adapter or default)


@dataclass(frozen=True)
class Reward:
    function: Callable[[str, Mapping[str, Any]], Any] | TrlReward | VerlReward
    options: RewardOptions
    key: str  # where the config names the function

    def score(self, reply: str, submission: Submission, from_batch: Step | None, timeout: float) -> Step | None:
        """None if it does not apply. Called from plain code, so that a plain function may use signals and may block."""
        if isinstance(self.function, TrlReward):
            step = from_batch
        elif isinstance(self.function, VerlReward):
            step = self.function.score(submission, timeout)
        else:
            step = checked_reward(resolve(self.function(reply, copy.deepcopy(submission.task)), timeout), self.key)
        if step is None:
            return None
        feedback = step.feedback or step.observation or f"The reply earned {step.reward:g}, where 1 is a success."
        return dataclasses.replace(step, observation=step.observation or feedback, done=True, feedback=feedback)


def combined(rewards: Mapping[str, Reward], steps: Mapping[str, Step]) -> Step:
    """The weighted sum. It is a success if each required reward, before its weight, is one."""
    total = math.fsum(rewards[name].options.weight * step.reward for name, step in steps.items())
    required = [step for name, step in steps.items() if rewards[name].options.decides_success]
    success = bool(required) and all(succeeded(step, step.reward) for step in required)
    feedback = "\n".join(f"{name}: {step.feedback}" for name, step in steps.items())
    metrics = {metric: value for step in steps.values() for metric, value in step.metrics.items()}
    metrics |= {name: step.reward for name, step in steps.items()}
    return Step(feedback, total, done=True, success=success, feedback=feedback, metrics=metrics)


def check_rewards(rewards: Mapping[str, RewardOptions], key: str) -> None:
    for name, options in rewards.items():
        if not re.fullmatch(r"[\w-]{1,100}", name):
            raise InputError(f"{key}: the name {name!r:.60} must be letters, digits, - and _.")
        if options.function is None:
            raise InputError(f"Set {key}.{name}.function to {', '.join(BUILT_IN)} or file.py:function.")
        if options.criteria is not None and options.function != "judge":
            raise InputError(f"{key}.{name}.criteria is for `function: judge` only.")
        if options.adapter is not None and options.function in BUILT_IN:
            raise InputError(f"{key}.{name}.adapter is for a function of your own.")
    if not any(options.decides_success for options in rewards.values()):
        raise InputError(f"{key}: no reward decides success. Give one a positive weight, or `required: true`.")


def load_reward(options: RewardOptions, key: str, judge: JudgeOptions, judge_key: str) -> Reward:
    name = options.function or ""
    if name == "judge":
        return Reward(Judge(judge, options.criteria, judge_key), options, key)
    if name == "math":
        require_extra("math_verify", "math", f"{key}=math")
    return Reward(REWARDS[name] if name in REWARDS else _users_function(name, options.adapter, key), options, key)


def _users_function(name: str, adapter: AdapterName | None, key: str) -> Any:
    if ":" not in name:
        raise InputError(f"{key}: no reward {name!r}. {suggest(name, BUILT_IN)} Name your own as file.py:function.")
    extension = Extension(key, name)
    if adapter is not None:
        return ADAPTERS[adapter](extension.load(), key)
    if wanted := adapter_for(extension.load()):
        raise extension.misuse(f"has the arguments that {wanted} gives. Set {key.rpartition('.')[0]}.adapter={wanted}")
    return extension.load_taking(2, "must be a function of two arguments, (reply, task)")


@dataclass(frozen=True)
class TableOptions:
    reward: str | Code | None = setting(
        "exact", "`exact`, `f1`, `number`, `math`, `judge`, or your function as `file.py:name` or `module:name`."
    )
    adapter: AdapterName | None = setting(None, "The trainer for which your reward functions were written, if any.")
    system: str | None = setting(None, "The system prompt of rows that have none; null says how to mark the answer.")
    schema: dict[str, Any] = setting({}, "A JSON Schema that every reply follows. The prompt does not show it.")
    rewards: dict[str, RewardOptions] = setting(
        {}, "Several by name, each with `function`, and any of `weight`, `required`, `criteria` and `adapter`."
    )
    judge: JudgeOptions = setting(JudgeOptions(), "The server behind the reward `judge`.")


class TableEnv(Grader):
    def __init__(
        self, rewards: Mapping[str, Reward], system: str, timeout: float, schema: Mapping[str, Any] | None = None
    ) -> None:
        self._rewards = rewards
        self._system = system
        self._schema = schema
        self._timeout = timeout
        self._submitted: tuple[Submission, Scores] | None = None

    def reset(self, task: Mapping[str, Any]) -> Start:
        self._task = as_row(task)
        system = task.get("system") or self._system
        gold = tuple(accepted_answers(task))
        return Start(system, task["prompt"], gold, task.get("earlier_turns") or (), schema=self._schema)

    def score_batch(self, submissions: Sequence[Submission]) -> list[Scores]:
        columns = {
            name: reward.function.score_batch(submissions, self._timeout)
            for name, reward in self._rewards.items()
            if isinstance(reward.function, TrlReward)
        }
        return [{name: column[place] for name, column in columns.items()} for place in range(len(submissions))]

    def submit(self, submission: Submission, score: Scores | None) -> None:
        self._submitted = submission, score or {}

    def step(self, text: str) -> Step:
        alone = Submission(self._task, text, ())
        submission, from_batch = self._submitted or (alone, self.score_batch([alone])[0])
        scores = {
            name: reward.score(text, submission, from_batch.get(name), self._timeout)
            for name, reward in self._rewards.items()
        }
        steps = {name: step for name, step in scores.items() if step is not None}
        if not steps:
            raise EnvFault("Every reward function returned None for this reply.")
        return steps[_UNNAMED] if _UNNAMED in steps else combined(self._rewards, steps)

    def expert(self) -> Sequence[str] | None:
        """The first way to give the gold answer that succeeds."""
        for answer in self._task["answers"][:1]:
            replies = [f"answer: {answer}", answer, f"\\boxed{{{answer}}}"]
            if self._schema is not None:  # only an answer that is JSON itself shows what a reply would be
                replies = [answer] if answer.lstrip().startswith(("{", "[")) else []
            elif "\n" in answer:  # a worked solution is a reply as it stands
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
        try:
            check_schemas([options.schema])
        except BadSchema as error:
            raise InputError(f"{key}.schema cannot be enforced: {error}.") from None
        named = options.rewards or {_UNNAMED: RewardOptions(options.reward or "exact")}
        self._named = {name: reward.adapted_by(options.adapter) for name, reward in named.items()}
        adapters = {reward.adapter for reward in self._named.values()} - {None}
        if options.adapter is not None and not adapters:
            raise InputError(f"{key}.adapter is for a function of your own. Name it in {key}.reward.")
        if adapters:
            self.grading = "batched" if "trl" in adapters else "whole"
        self._functions = {reward.function for reward in self._named.values()}
        if options.judge.url is not None and "judge" not in self._functions:
            raise InputError(f"{key}.judge is set, but no reward uses it. Set {key}.reward=judge.")
        if "math" in self._functions:
            self.run_in = "process"  # its time limits are alarms

    def tasks(self, split: Split) -> list[Task]:
        rewards = self._rewards()  # so that a wrong name is refused before a model loads
        tasks = super().tasks(split)
        for reward in rewards.values():
            if tasks and isinstance(reward.function, Adapter):
                reward.function.check(tasks[0].data)
        return tasks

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
        return TableEnv(self._rewards(), self._system(), self.source.timeout, self.options.schema or None)

    def _system(self) -> str:
        if self.options.system is not None:
            return self.options.system
        if self.options.schema:
            return ""
        if "math" in self._functions:
            return _BOX_FORMAT
        return _ANSWER_FORMAT if self._functions.intersection(REWARDS) else ""

    def read_row(self, row: Row) -> Mapping[str, Any]:
        answers = gold_answers(row, required=not self._functions.isdisjoint(REWARDS))
        if "number" in self._functions:
            numbers = [gold_number(answer, row.where) for answer in answers]
            if self._functions == {"number"}:  # any other reward gets the answers as they are written
                answers = numbers
        rewritten = _prompt_columns(row) | {"answers": answers}
        if self.grading != "text":
            given = {name: row.values[name] for name in rewritten if name in row.values}
            rewritten[AS_GIVEN] = given | {"prompt": _given_prompt(row)}
        return as_row(row.values | rewritten, row.where)

    def _rewards(self) -> dict[str, Reward]:
        key = f"{self.key}.options"
        rewards = {}
        for name, options in self._named.items():
            place = f"{key}.reward" if name == _UNNAMED else f"{key}.rewards.{name}.function"
            rewards[name] = load_reward(options, place, self.options.judge, f"{key}.judge")
        return rewards


def _given_prompt(row: Row) -> Any:
    """A chat as its list of messages, also where a CSV cell spells it."""
    prompt = row.need(*_PROMPT_COLUMNS)
    return nested(prompt) if _is_chat(nested(prompt)) else prompt


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list) and all(isinstance(message, dict) and "role" in message for message in prompt)


def _prompt_columns(row: Row) -> dict[str, Any]:
    """`prompt` and `system`, and `earlier_turns` if there are any."""
    row.refuse_media()
    prompt = _given_prompt(row)
    system = row.find("system", "system_prompt") or ""
    earlier = []
    if _is_chat(prompt):
        for message in prompt:
            Row(message, row.where, row.number).refuse_media()
        earlier = [{**message, "content": _joined(message.get("content"))} for message in prompt]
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
