"""Finds the environments that a config names, loads their tasks, and warns of duplicates and overlap."""

from __future__ import annotations

import hashlib
import itertools
import json
import logging
import pickle
import pkgutil
import pprint
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from erl.config.schema import EnvConfig
from erl.envs.suite import Split, Suite
from erl.errors import InputError, suggest
from erl.system.secrets import refuse_hidden
from erl.tasks.files import column_name
from erl.types import Task

log = logging.getLogger(__name__)

BUILT_IN = {
    "agent": "erl.envs.programs.suite:AgentSuite",
    "alfworld": "erl.envs.games.alfworld:AlfworldSuite",
    "frozenlake": "erl.envs.grids.frozenlake:FrozenLakeSuite",
    "gymnasium": "erl.envs.adapters.gymnasium:GymnasiumSuite",
    "hotpotqa": "erl.envs.hotpotqa:HotpotSuite",
    "logs": "erl.logs.suite:LogSuite",
    "openenv": "erl.envs.adapters.openenv:OpenEnvSuite",
    "paint": "erl.envs.games.paint:PaintSuite",
    "reasoning_gym": "erl.envs.adapters.reasoning_gym:ReasoningGymSuite",
    "sokoban": "erl.envs.grids.sokoban:SokobanSuite",
    "sql": "erl.envs.sql.suite:SqlSuite",
    "swe": "erl.envs.swe.suite:SweSuite",
    "table": "erl.envs.table.suite:TableSuite",
    "textworld": "erl.envs.games.textworld:TextWorldSuite",
    "tickets": "erl.envs.tickets:TicketSuite",
}
_CUSTOM = "erl.envs.adapters.custom:CustomSuite"

_PROMPT_COLUMNS = (
    "prompt",
    "question",
    "problem",
    "problem_statement",
    "messages",
    "message",
    "query",
    "input",
    "instruction",
)


@dataclass(frozen=True)
class Source:
    suite: Suite[Any]
    train: list[Task]
    eval: list[Task]
    fingerprint: str  # of the training tasks in their order
    trained_on: Collection[str] = ()  # the ids of the evaluation tasks that are in the training data


def open_suites(env: EnvConfig, seed: int) -> dict[str, Suite[Any]]:
    suites = {}
    for name, source in env.sources.items():
        key = f"env.mix.{name}" if env.mix else "env"
        if ":" not in source.name and source.name not in BUILT_IN:
            raise InputError(
                f"{key}.name: no environment {source.name!r}. {suggest(source.name, BUILT_IN)} "
                "Name a class of your own as file.py:Class or module:Class."
            )
        refuse_hidden(source.options, f"{key}.options")
        suites[name] = pkgutil.resolve_name(BUILT_IN.get(source.name, _CUSTOM))(name, source, key, seed)
        if suites[name].place == "process":
            pickle.dumps([source.name, source.options])  # a program's object refuses now if it cannot be sent
    return suites


def load_sources(
    env: EnvConfig, seed: int, *, train: bool = True, evaluation: bool = True, sft_prompts: Iterable[str] = ()
) -> dict[str, Source]:
    """Every source with the splits asked for. Duplicates and overlap are logged as warnings."""
    sources = {}
    eval_digests = {}
    # The key of the data that trains on a task, by its prompt, and by its environment and digest.
    trainers: dict[object, str] = dict.fromkeys(map(_plain, sft_prompts), "sft.data")
    for name, suite in open_suites(env, seed).items():
        wanted = train and suite.source.weight > 0
        train_tasks = suite.tasks("train") if wanted else []
        if wanted and not train_tasks:
            raise InputError(f"{suite.key}.train: {suite.source.name} has no training tasks. Name a task file.")
        eval_tasks = suite.tasks("eval") if evaluation else []
        train_digests = _digests(suite, train_tasks, "train")
        eval_digests[name] = _digests(suite, eval_tasks, "eval")
        if evaluation:
            prompts = filter(None, (prompt_of(task.data) for task in train_tasks))
            contents = itertools.product([_environment(suite)], train_digests)
            trainers |= dict.fromkeys([*prompts, *contents], f"{suite.key}.train")
        sources[name] = Source(suite, train_tasks, eval_tasks, hashlib.sha256(b"".join(train_digests)).hexdigest())
    return {
        name: replace(source, trained_on=_trained_on(source, eval_digests[name], trainers))
        for name, source in sources.items()
    }


def _trained_on(source: Source, digests: list[bytes], trainers: Mapping[object, str]) -> set[str]:
    """A prompt that different evaluation tasks share, such as "Solve the puzzle", does not say which task it is."""
    prompts = [prompt_of(task.data) for task in source.eval]
    tasks_with = Counter(prompt for prompt, _ in set(zip(prompts, digests, strict=True)))
    environment = _environment(source.suite)
    found = []
    for task, prompt, digest in zip(source.eval, prompts, digests, strict=True):
        by_prompt = trainers.get(prompt) if tasks_with[prompt] == 1 else None
        if key := trainers.get((environment, digest), by_prompt):
            found.append((task, key))
    if found:
        log.warning(
            f"{len(found)} of the {len(source.eval)} tasks of {source.suite.key}.eval are also in "
            f"{' or '.join(sorted({key for _, key in found}))} (the first is {_place(found[0][0])}), "
            "so evaluation is not held out."
        )
    return {task.id for task, _ in found}


def _environment(suite: Suite[Any]) -> tuple[str, str]:
    """The same data, such as a seed, is another task in another environment."""
    return suite.source.name, pprint.pformat(suite.source.options)  # which sorts the keys


def _digests(suite: Suite[Any], tasks: list[Task], split: Split) -> list[bytes]:
    first_with: dict[bytes, Task] = {}
    digests = []
    repeats = []
    for task in tasks:
        content = json.dumps(suite.identity(task.data), sort_keys=True, default=str)
        digests.append(hashlib.blake2b(content.encode(), digest_size=16).digest())
        original = first_with.setdefault(digests[-1], task)
        if original is not task:
            repeats.append(f"{_place(task)} repeats {_place(original)}")
    if repeats:
        log.warning(f"{len(repeats)} of the {len(tasks)} tasks of {suite.key}.{split} are duplicates ({repeats[0]}).")
    return digests


def _place(task: Task) -> str:
    """The task's file and line, where its data knows them."""
    return str(getattr(task.data, "where", task.id))


def prompt_of(data: Mapping[str, Any]) -> str | None:
    """What a task asks, by which it is known under another id, with other columns, or inside a chat.

    Of a chat, it is the user's last message. None for a task with no prompt, such as a board.
    """
    columns = {column_name(str(name)): value for name, value in data.items()}
    prompt = next(filter(None, map(columns.get, _PROMPT_COLUMNS)), None)
    if isinstance(prompt, list):
        asked = [turn.get("content") for turn in prompt if isinstance(turn, dict) and turn.get("role") == "user"]
        prompt = asked[-1] if asked else None
    return _plain(prompt) if isinstance(prompt, str) else None


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())
