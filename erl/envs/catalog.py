"""Finds the environments that a config names, and loads their tasks."""

from __future__ import annotations

import hashlib
import importlib
import json
import logging
from dataclasses import dataclass
from typing import Any

from erl.config.schema import EnvConfig
from erl.envs.suite import Split, Suite
from erl.errors import InputError, suggest
from erl.system.secrets import refuse_hidden
from erl.types import Task

log = logging.getLogger(__name__)

BUILT_IN = {
    "agent": "erl.envs.adapters.agent:AgentSuite",
    "alfworld": "erl.envs.games.alfworld:AlfworldSuite",
    "frozenlake": "erl.envs.grids.frozenlake:FrozenLakeSuite",
    "gymnasium": "erl.envs.adapters.gymnasium:GymnasiumSuite",
    "hotpotqa": "erl.envs.hotpotqa.suite:HotpotSuite",
    "openenv": "erl.envs.adapters.openenv:OpenEnvSuite",
    "paint": "erl.envs.games.paint:PaintSuite",
    "reasoning_gym": "erl.envs.adapters.reasoning_gym:ReasoningGymSuite",
    "sokoban": "erl.envs.grids.sokoban:SokobanSuite",
    "swe": "erl.envs.swe:SweSuite",
    "table": "erl.envs.table.suite:TableSuite",
    "textworld": "erl.envs.games.textworld:TextWorldSuite",
    "tickets": "erl.envs.tickets.suite:TicketSuite",
}
_CUSTOM = "erl.envs.adapters.custom:CustomSuite"


@dataclass(frozen=True)
class Source:
    suite: Suite[Any]
    train: list[Task]
    eval: list[Task]
    fingerprint: str  # of the training tasks in their order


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
        module, _, attribute = BUILT_IN.get(source.name, _CUSTOM).partition(":")
        suites[name] = getattr(importlib.import_module(module), attribute)(name, source, key, seed)
    return suites


def load_sources(env: EnvConfig, seed: int, *, train: bool = True, evaluation: bool = True) -> dict[str, Source]:
    """Every source with the splits asked for. Duplicates and overlap are logged as warnings."""
    sources = {}
    for name, suite in open_suites(env, seed).items():
        wanted = train and suite.source.weight > 0
        train_tasks = suite.tasks("train") if wanted else []
        if wanted and not train_tasks:
            raise InputError(f"{suite.key}.train: {suite.source.name} has no training tasks. Name a task file.")
        eval_tasks = suite.tasks("eval") if evaluation else []
        train_digests = _digests(suite, train_tasks, "train")
        eval_digests = _digests(suite, eval_tasks, "eval")
        seen = set(train_digests)
        overlap = [task for task, digest in zip(eval_tasks, eval_digests, strict=True) if digest in seen]
        if overlap:
            log.warning(
                f"{len(overlap)} of the {len(eval_tasks)} tasks of {suite.key}.eval are also in {suite.key}.train "
                f"(the first is {_place(overlap[0])}), so evaluation is not held out."
            )
        sources[name] = Source(suite, train_tasks, eval_tasks, hashlib.sha256(b"".join(train_digests)).hexdigest())
    return sources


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
