"""Which training tasks go to the expert for SFT, and which to RL."""

from __future__ import annotations

from erl.collection.schedule import shuffled
from erl.config.schema import Config
from erl.envs.catalog import Source
from erl.errors import InputError
from erl.types import Task


def split_tasks(config: Config, sources: dict[str, Source]) -> tuple[list[Task], dict[str, list[Task]]]:
    """The expert's tasks, and those of RL by source, within the budget."""
    if not (config.algorithm.supervised or config.sft.steps or config.sft.budget):
        return [], {name: source.train for name, source in sources.items()}
    tasks = shuffled([task for source in sources.values() for task in source.train], config.seed, "split")
    demonstrated = _expert_task_count(config, len(tasks))
    practised = _rl_task_count(config, len(tasks) - demonstrated)
    if demonstrated + practised > len(tasks):
        raise InputError(
            f"sft.demonstrations and sft.budget ask for {demonstrated} demonstrated tasks and {practised} "
            f"others for RL, but there are {len(tasks)} training tasks."
        )
    rest = tasks[demonstrated : demonstrated + practised]
    return tasks[:demonstrated], {name: [task for task in rest if task.source == name] for name in sources}


def _expert_task_count(config: Config, available: int) -> int:
    has_sft = config.algorithm.supervised or config.sft.steps
    if config.sft.data or not has_sft:
        return 0
    return config.sft.demonstrations or available


def _rl_task_count(config: Config, left: int) -> int:
    sft = config.sft
    if config.algorithm.supervised:
        return 0
    if sft.budget:
        return sft.budget - sft.cost * (sft.demonstrations or 0)
    return max(left, 1)
