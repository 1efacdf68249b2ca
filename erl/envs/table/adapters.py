"""Reward functions that were written for TRL or for verl, called as those trainers call them."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import numbers
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from erl.envs.answers import nested
from erl.envs.protocol import Step
from erl.envs.runtime.batches import Submission
from erl.envs.runtime.checks import checked_reward
from erl.errors import InputError
from erl.system.loops import resolve
from erl.tasks.files import Row

AdapterName = Literal["trl", "verl"]

AS_GIVEN = "as_given"  # in a task: the columns that `table` rewrites, as the row has them


@dataclass(frozen=True)
class Adapter:
    function: Callable[..., Any]
    key: str  # where the config names it

    def check(self, task: Mapping[str, Any]) -> None:
        """Refuse a function that cannot be called for this task."""
        arguments = self.example_arguments(task)
        try:
            inspect.signature(self.function).bind(**arguments)
        except TypeError as error:
            raise InputError(
                f"{self.key} cannot be called by its adapter: {error}. It is given {', '.join(arguments)}."
            ) from None

    def example_arguments(self, task: Mapping[str, Any]) -> dict[str, Any]:
        raise NotImplementedError


class TrlReward(Adapter):
    """`function(prompts=, completions=, completion_ids=, **columns)`: each is a list, and so is the result."""

    def score_batch(self, submissions: Sequence[Submission], timeout: float) -> list[Step | None]:
        """None where the function says that it does not apply, by None or by NaN."""
        logged: dict[str, list[float]] = defaultdict(list)
        arguments = _trl_arguments(submissions, lambda name, value: logged[name].append(float(value)))
        rewards = resolve(self.function(**arguments), timeout)
        rewards = rewards.tolist() if hasattr(rewards, "tolist") else rewards
        if not isinstance(rewards, list | tuple) or len(rewards) != len(submissions):
            raise InputError(
                f"{self.key} must return a list with a reward for each of {len(submissions)} completions, "
                f"not {rewards!r:.60}."
            )
        metrics = {name: statistics.fmean(values) for name, values in logged.items()}
        return [None if reward is None or reward != reward else _step(reward, metrics, self.key) for reward in rewards]

    def example_arguments(self, task: Mapping[str, Any]) -> dict[str, Any]:
        return _trl_arguments([Submission(task, "", ())], print)


def _trl_arguments(submissions: Sequence[Submission], log_metric: Callable[..., None]) -> dict[str, Any]:
    rows = [copy.deepcopy({**each.task, **each.task[AS_GIVEN]}) for each in submissions]
    names = dict.fromkeys(name for row in rows for name in row if name not in ("prompt", AS_GIVEN))
    return {name: [row.get(name) for row in rows] for name in names} | {
        "prompts": [row["prompt"] for row in rows],
        "completions": [
            [{"role": "assistant", "content": each.text}] if isinstance(row["prompt"], list) else each.text
            for row, each in zip(rows, submissions, strict=True)
        ],
        "completion_ids": [list(each.ids) for each in submissions],
        "trainer_state": _NoTrainerState(),
        "log_metric": log_metric,
        "log_extra": lambda column, values: None,  # for TRL's table of completions, whose place episodes take
    }


class _NoTrainerState:
    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise InputError(
            f"A reward function reads trainer_state.{name}, which only TRL has. To follow the step, have one of "
            "run.callbacks note it."
        )


class VerlReward(Adapter):
    """`function(data_source=, solution_str=, ground_truth=, extra_info=)` gives a number, or a dict with `score`."""

    def score(self, submission: Submission, timeout: float) -> Step:
        result = resolve(self.function(**_verl_arguments(submission)), timeout)
        if not isinstance(result, Mapping):
            return _step(result, {}, self.key)
        if "score" not in result:
            raise InputError(f"{self.key} must return a number, or a dict with `score`, not {result!r:.60}.")
        figures = {name: value for name, value in result.items() if name != "score" and _is_figure(value)}
        return _step(result["score"], figures, self.key)

    def example_arguments(self, task: Mapping[str, Any]) -> dict[str, Any]:
        return _verl_arguments(Submission(task, "", ()))


def _verl_arguments(submission: Submission) -> dict[str, Any]:
    task = submission.task
    row = Row(copy.deepcopy({**task, **task[AS_GIVEN]}), getattr(task, "where", "A row"), 0)
    grading = nested(row.find("reward_model"))
    has_truth = isinstance(grading, dict) and "ground_truth" in grading
    return {
        "data_source": row.find("data_source"),
        "solution_str": submission.text,
        "ground_truth": grading["ground_truth"] if has_truth else row.need("ground_truth", "answer"),
        "extra_info": nested(row.find("extra_info")) or {},
    }


def _is_figure(value: Any) -> bool:
    return isinstance(value.item() if getattr(value, "ndim", None) == 0 else value, numbers.Real)


def _step(reward: Any, metrics: Mapping[str, Any], key: str) -> Step:
    return checked_reward(dataclasses.replace(checked_reward(reward, key), metrics=metrics), key)


ADAPTERS: dict[AdapterName, type[TrlReward | VerlReward]] = {"trl": TrlReward, "verl": VerlReward}


def adapter_for(function: Callable[..., Any]) -> AdapterName | None:
    """The one that its arguments ask for. Many such functions would take (reply, task), and score nonsense."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # a function written in C does not say what it takes
        return None
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if takes_any and parameters.keys() & {"completions", "completion_ids"}:
        return "trl"
    return "verl" if parameters.keys() >= {"solution_str", "ground_truth"} else None
