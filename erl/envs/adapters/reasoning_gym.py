"""The generated tasks of reasoning-gym, as one-turn attempts."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import importlib.metadata
import io
import itertools
import json
import random
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from erl.config.fields import UnknownKey, setting
from erl.envs.protocol import Env, Start, Step
from erl.envs.replies import CutOff, without_thoughts
from erl.envs.suite import SeedOptions, Split, Suite, read_seed
from erl.envs.table.marks import Marked, marked_answer
from erl.envs.table.numbers import gold_value, only_number
from erl.errors import InputError, require_extra, suggest
from erl.system.progress import report_progress
from erl.tasks.files import Row
from erl.types import Task

VERSION = "0.1.25"  # whose scorers were read for REFUSED. Read them again before changing it.

_RUNS_THE_ANSWER = "its scorer runs the model's answer as Python"
_REWARDS_WRONG_ANSWERS = "its scorer gives wrong answers full marks"
REFUSED = {
    "binary_matrix": _RUNS_THE_ANSWER,
    "countdown": _RUNS_THE_ANSWER,
    "intermediate_integration": _RUNS_THE_ANSWER,
    "n_queens": _RUNS_THE_ANSWER,
    "polynomial_multiplication": _RUNS_THE_ANSWER,
    "puzzle24": _RUNS_THE_ANSWER,
    "simple_integration": _RUNS_THE_ANSWER,
    "spiral_matrix": _RUNS_THE_ANSWER,
    "string_insertion": _RUNS_THE_ANSWER,
    "coin_flip": _REWARDS_WRONG_ANSWERS,  # "0" is a prefix of every probability
    "game_of_life_halting": _REWARDS_WRONG_ANSWERS,  # "True" and "False" are both true
    "codeio": "it makes its tasks by running thousands of bundled programs",
    "rubiks_cube": "a short answer can make its scorer fill the memory",
    "composite": "it may hold any other task, so list the tasks or use env.mix",
}
_FOOLED_BY_NAN = ("complex_arithmetic", "number_sorting")
# Their scorers pass a number that is near the answer, or take the answer out of a longer one.
_LAX_ON_ONE_NUMBER = ("fraction_simplification", "gsm_symbolic", "number_format")
_LAX_ON_NUMBERS = ("number_sorting", "time_intervals")
_SYSTEM = "Solve the task. Put your final answer, and nothing else, between <answer> and </answer>."
_generating = threading.Lock()


@dataclass(frozen=True)
class ReasoningGymOptions(SeedOptions):
    task: tuple[str, ...] = setting((), "A task of reasoning-gym, such as `chain_sum`, or a list to take in turn.")
    config: dict[str, Any] = setting({}, "The task's own settings, such as `max_terms`.")
    system: str = setting(_SYSTEM, "The system prompt.")
    partial_credit: bool = setting(False, "Reward the library's score for a near miss, and not only a score of 1.")


class ReasoningGymEnv(Env):
    def __init__(self, options: ReasoningGymOptions) -> None:
        self._options = options

    def reset(self, task: Mapping[str, Any]) -> Start:
        self._name = task["task"]
        self._dataset, self._entry = _generated(self._name, task["seed"], json.dumps(self._options.config))
        answer = self._entry["answer"]
        return Start(self._options.system, self._entry["question"], () if answer is None else (str(answer),))

    def step(self, text: str) -> Step:
        answer = _answer(text)
        score = self._score(answer) if answer else 0.0
        success = score == 1
        if success:
            feedback = "The answer is correct."
        elif answer:
            feedback = "The answer is wrong, or is not in the form that the task asks for."
        else:
            feedback = "The reply gave no answer."
        reward = score if self._options.partial_credit else float(success)
        return Step(feedback, reward, done=True, success=success, feedback=feedback, metrics={"score": score})

    def expert(self) -> Sequence[str] | None:
        answer = self._entry["answer"]
        return None if answer is None else [f"<answer>{answer}</answer>"]

    def _score(self, answer: str) -> float:
        if self._name in _FOOLED_BY_NAN and "nan" in answer.lower().replace(" ", ""):
            return 0.0
        try:
            score = float(self._dataset.score_answer(answer, copy.deepcopy(self._entry)))
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError):
            return 0.0  # some scorers raise on a malformed answer, which as a fault would never be penalised
        return 0.0 if score == 1 and _has_other_value(self._name, answer, str(self._entry["answer"])) else score


class ReasoningGymSuite(Suite[ReasoningGymOptions]):
    options_type = ReasoningGymOptions
    columns = ("task", "seed")
    run_in = "process"  # some generators walk through sets, and a worker's hash seed is fixed
    shares_loads = True

    def check(self) -> None:
        needed_by = f"{self.key}.name=reasoning_gym"
        require_extra("reasoning_gym", "reasoning-gym", needed_by)
        installed = importlib.metadata.version("reasoning-gym")
        if installed != VERSION:
            raise InputError(
                f"{needed_by} knows which scorers are safe in reasoning-gym {VERSION} only, and {installed} is "
                f"installed. Run: pip install reasoning-gym=={VERSION}"
            )

    def tasks(self, split: Split) -> list[Task]:
        """Only names and seeds: an item is generated when it is played."""
        report_progress("loading reasoning-gym")
        for name in self.options.task:
            self._check_task(name, f"{self.key}.options.task")
        return super().tasks(split)

    def generate(self, split: Split) -> list[dict[str, Any]]:
        names = self.options.task
        if not names and self.source.train is None:
            raise InputError(f"Set {self.key}.options.task to a task of reasoning-gym, such as chain_sum.")
        seeds = self.options.seeds(split, self.seed, "reasoning_gym")
        return [{"task": name, "seed": seed} for name, seed in zip(itertools.cycle(names), seeds)]

    def read_row(self, row: Row) -> dict[str, Any]:
        name = str(row.need("task"))
        seed = read_seed(row.need("seed"), row.where)
        self._check_task(name, row.where)
        if seed >= 2**32:
            raise InputError(f"{row.where}: seed must be a whole number from 0 and below 2**32, not {seed}.")
        return {"task": name, "seed": seed}

    def kind(self, data: Mapping[str, Any]) -> str:
        return data["task"]

    def make(self) -> Env:
        return ReasoningGymEnv(self.options)

    def _check_task(self, name: str, where: str) -> None:
        if name in REFUSED:
            raise InputError(f"{where}: {name} is refused, because {REFUSED[name]}. Choose another task.")
        from reasoning_gym.factory import DATASETS

        if name not in DATASETS:
            raise InputError(f"{where}: no task {name!r}. {suggest(name, sorted(DATASETS.keys() - REFUSED.keys()))}")
        key = f"{self.key}.options.config"
        config_type = DATASETS[name][1]
        known = [field.name for field in dataclasses.fields(config_type) if field.name not in ("seed", "size")]
        for given in self.options.config:
            if given not in known:
                raise UnknownKey(f"{key}.{given}", [f"{key}.{field}" for field in known])
        try:
            config = config_type(**self.options.config)
            if hasattr(config, "validate"):
                config.validate()
        except (AssertionError, TypeError, ValueError) as error:
            raise InputError(f"{key}: {name} does not take these settings: {error}") from error


@functools.lru_cache(maxsize=8)
def _generated(name: str, seed: int, config: str) -> tuple[Any, dict[str, Any]]:
    """A data set of its own for each item, because some change as they are read."""
    import reasoning_gym

    with _generating, _global_seed(seed), contextlib.redirect_stdout(io.StringIO()):  # one prints dots
        dataset = reasoning_gym.create_dataset(name, seed=seed, size=1, **json.loads(config))
        return dataset, dataset[0]


@contextlib.contextmanager
def _global_seed(seed: int) -> Iterator[None]:
    """Some generators draw from the global random numbers, and some seed them."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _has_other_value(name: str, answer: str, gold: str) -> bool:
    if name in _LAX_ON_ONE_NUMBER:
        return only_number(Marked(answer, boxed=False)) != gold_value(gold)
    return name in _LAX_ON_NUMBERS and _numbers(answer) != _numbers(gold)


def _numbers(text: str) -> list[float]:
    return [float(number) for number in re.findall(r"-?\d*\.?\d+", text)]


def _answer(reply: str) -> str:
    """Between the last tags just as it stands, for a grid or a list must keep its lines and quotes."""
    text = without_thoughts(reply)
    before, closing, _ = text.rpartition("</answer>")
    if closing and "<answer>" in before:
        return before.rpartition("<answer>")[2].strip()
    marked = marked_answer(reply)
    if marked is not None:
        return marked.text
    return "" if isinstance(reply, CutOff) else text
