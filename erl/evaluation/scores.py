"""Evaluation is first attempts only, with no reflection."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from erl.agents.agent import Actor, Agent, Key, Lesson
from erl.collection.collector import Collector
from erl.collection.faults import count_faults
from erl.config.schema import Config
from erl.evaluation.statistics import pass_at, rate
from erl.types import Attempt, End, Task

Played = list[tuple[Task, list[Attempt]]]


@dataclass(frozen=True)
class ReplayingAgent:
    """Plays an attempt once more after a fault. The seed stays, so the model gets no second throw of the dice."""

    agent: Agent

    async def attempt(self, actor: Actor, task: Task, key: Key, lesson: Lesson | None = None) -> Attempt:
        attempt = await self.agent.attempt(actor, task, key, lesson)
        return await self.agent.attempt(actor, task, key, lesson) if attempt.end is End.ERROR else attempt


def count_unsolved_faults(attempts: Sequence[Attempt], config: Config, what: str) -> int:
    return count_faults(attempts, config.env.max_error_share, what, "were played twice and count as not solved")


def evaluation_key(config: Config, task: Task, sample: int) -> Key:
    """The same at every step, so that two evaluations differ by the weights and not by luck."""
    return config.seed, "eval", task.source, task.id, sample


def play(
    actor: Actor,
    agent: Agent,
    collector: Collector,
    sets: Mapping[str, Sequence[Task]],
    config: Config,
    lessons: Mapping[tuple[str, str], Lesson],  # by a task's source and id
) -> Played:
    actor = actor.for_evaluation(config.eval)
    agent = ReplayingAgent(agent)

    async def attempt(task: Task, sample: int) -> Attempt:
        lesson = lessons.get((task.source, task.id))
        return await agent.attempt(actor, task, evaluation_key(config, task, sample), lesson)

    tasks = [task for members in sets.values() for task in members]
    jobs = [[functools.partial(attempt, task, sample) for sample in range(config.eval.samples)] for task in tasks]
    return list(zip(tasks, collector.run("evaluating", jobs), strict=True))


def summarise(played: Played, config: Config, what: str = "attempts of the evaluation") -> dict[str, Any]:
    """Every task counts: leaving out the faults would reward a model for hanging on the tasks that it cannot solve."""
    everything = [attempt for _, attempts in played for attempt in attempts]
    errors = count_unsolved_faults(everything, config, what)
    sound = [attempt for attempt in everything if attempt.end is not End.ERROR]
    outcomes = [[attempt.success for attempt in attempts] for _, attempts in played]
    metrics: dict[str, Any] = rate(outcomes).as_metrics("eval/success")
    lowest = min(0.0, *(attempt.reward for attempt in sound))  # where failure costs, a fault must not look better
    rewards = [[lowest if each.end is End.ERROR else each.reward for each in attempts] for _, attempts in played]
    metrics["eval/reward"] = fmean(map(fmean, rewards))
    samples = config.eval.samples
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        metrics[f"eval/pass@{k}"] = pass_at(k, outcomes)
    metrics |= {"eval/tasks": len(played), "eval/errors": errors}
    metrics |= environment_metrics(sound, "eval_env")
    subsets = defaultdict(list)
    for (task, _), successes in zip(played, outcomes, strict=True):
        prefix = f"eval/{task.source}" if config.env.mix else "eval"
        for name in {prefix, f"{prefix}/{task.kind}" if task.kind else prefix} - {"eval"}:
            subsets[name].append(successes)
    for name in sorted(subsets):
        metrics |= rate(subsets[name]).as_metrics(f"{name}/success")
    return metrics


def environment_metrics(attempts: Sequence[Attempt], prefix: str) -> dict[str, float]:
    """The mean of each of the environment's own metrics, over the attempts that have it."""
    values = defaultdict(list)
    for attempt in attempts:
        for name, value in attempt.metrics.items():
            values[name].append(value)
    return {f"{prefix}/{name}": fmean(values[name]) for name in sorted(values)}
