"""The rewards that a table's options name, and how they add up to one step."""

from __future__ import annotations

import copy
import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from erl.config.fields import setting
from erl.envs.protocol import Step, succeeded
from erl.envs.runtime.checks import checked_reward
from erl.envs.table.judge import Judge, JudgeOptions
from erl.envs.table.rewards import REWARDS
from erl.errors import InputError, require_extra, suggest
from erl.system.loops import resolve
from erl.system.user_code import Extension

BUILT_IN = (*REWARDS, "judge")


@dataclass(frozen=True)
class RewardOptions:
    function: str | None = setting(None, "Anything that `reward` takes.")
    weight: float = setting(1.0, "Its factor in the sum.")
    required: bool | None = setting(None, "Whether success needs it. Null: if its weight is positive.")
    criteria: str | None = setting(None, "For `judge`: in place of `judge.criteria`.")

    @property
    def decides_success(self) -> bool:
        return self.weight > 0 if self.required is None else self.required


@dataclass(frozen=True)
class Reward:
    function: Callable[[str, Mapping[str, Any]], Any]
    options: RewardOptions
    key: str  # where the config names the function

    def score(self, reply: str, task: Mapping[str, Any], timeout: float) -> Step:
        """Called from plain code, so that a plain function may use signals and may block."""
        step = checked_reward(resolve(self.function(reply, copy.deepcopy(task)), timeout), self.key)
        feedback = step.feedback or step.observation or f"The reply earned {step.reward:g}, where 1 is a success."
        return dataclasses.replace(step, observation=step.observation or feedback, done=True, feedback=feedback)


def combined(rewards: Mapping[str, Reward], steps: Mapping[str, Step]) -> Step:
    """The weighted sum. It is a success if each required reward, before its weight, is one."""
    total = math.fsum(rewards[name].options.weight * step.reward for name, step in steps.items())
    required = [step for name, step in steps.items() if rewards[name].options.decides_success]
    success = all(succeeded(step, step.reward) for step in required)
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
    if not any(options.decides_success for options in rewards.values()):
        raise InputError(f"{key}: no reward decides success. Give one a positive weight, or `required: true`.")


def load_reward(options: RewardOptions, key: str, judge: JudgeOptions, judge_key: str) -> Reward:
    name = str(options.function)
    if name == "judge":
        return Reward(Judge(judge, options.criteria, judge_key), options, key)
    if name == "math":
        require_extra("math_verify", "math", f"{key}=math")
    return Reward(REWARDS[name] if name in REWARDS else _users_function(name, key), options, key)


def _users_function(name: str, key: str) -> Any:
    if ":" not in name:
        raise InputError(f"{key}: no reward {name!r}. {suggest(name, BUILT_IN)} Name your own as file.py:function.")
    return Extension(key, name).load_taking(2, "must be a function of two arguments, (reply, task)")
