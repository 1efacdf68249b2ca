"""Evaluation is first attempts only, with no reflection."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from erl.config.schema import Config
from erl.evaluation.statistics import pass_at, rate
from erl.experience.collect import JobRunner
from erl.experience.faults import count_faults
from erl.rollout.actor import Actor, Key
from erl.rollout.agent import Agent
from erl.types import Attempt, End, Task

Played = list[tuple[Task, list[Attempt]]]


def evaluation_key(config: Config, task: Task, sample: int) -> Key:
    """The same at every step, so that two evaluations differ by the weights and not by luck."""
    return config.seed, "eval", task.source, task.id, sample


def play(
    actor: Actor, agent: Agent, collector: JobRunner, sets: Mapping[str, Sequence[Task]], config: Config
) -> Played:
    actor = actor.for_evaluation(config.eval)
    tasks = [task for members in sets.values() for task in members]
    samples = range(config.eval.samples)
    jobs = [
        [functools.partial(agent.attempt, actor, task, evaluation_key(config, task, sample)) for sample in samples]
        for task in tasks
    ]
    return list(zip(tasks, collector.run("evaluating", jobs), strict=True))


def summarise(played: Played, config: Config) -> dict[str, Any]:
    errors = count_faults([attempt for _, attempts in played for attempt in attempts], config.env.max_error_share)
    sound = _without_faults(played)
    outcomes = [[attempt.success for attempt in attempts] for _, attempts in sound]
    metrics: dict[str, Any] = interval("eval/success", rate(outcomes))
    metrics["eval/reward"] = fmean(fmean(attempt.reward for attempt in attempts) for _, attempts in sound)
    samples = config.eval.samples
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        metrics[f"eval/pass@{k}"] = pass_at(k, outcomes)
    metrics |= {"eval/tasks": len(sound), "eval/errors": errors}
    metrics |= environment_metrics([attempt for _, attempts in sound for attempt in attempts], "eval_env")
    subsets = defaultdict(list)
    for (task, _), successes in zip(sound, outcomes, strict=True):
        prefix = f"eval/{task.source}" if config.env.mix else "eval"
        for name in {prefix, f"{prefix}/{task.kind}" if task.kind else prefix} - {"eval"}:
            subsets[name].append(successes)
    for name in sorted(subsets):
        metrics |= interval(f"{name}/success", rate(subsets[name]))
    return metrics


def environment_metrics(attempts: Sequence[Attempt], prefix: str) -> dict[str, float]:
    """The mean of each of the environment's own metrics, over the attempts that have it."""
    values = defaultdict(list)
    for attempt in attempts:
        for name, value in attempt.metrics.items():
            values[name].append(value)
    return {f"{prefix}/{name}": fmean(values[name]) for name in sorted(values)}


def _without_faults(played: Played) -> Played:
    kept = [(task, [attempt for attempt in attempts if attempt.end is not End.ERROR]) for task, attempts in played]
    return [(task, attempts) for task, attempts in kept if attempts]


def interval(key: str, estimate: tuple[float, float, float]) -> dict[str, float]:
    return dict(zip((key, f"{key}_low", f"{key}_high"), estimate, strict=True))
