"""Which kind of lesson, if any, makes this model's retry better than a second throw of the dice?"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from erl.evaluation.advice import Estimate, advise
from erl.evaluation.scores import Played, evaluation_key, interval
from erl.evaluation.statistics import difference, rate
from erl.experience.collect import Collector
from erl.experience.faults import count_faults
from erl.experience.lessons import Failure, Writing
from erl.experience.loop import Experience, deserves_retry
from erl.rollout.actor import Key
from erl.types import Attempt, Round, Task

KINDS = {"reflection": "model", "feedback": "feedback", "transcript": "transcript", "plain": "none"}

Arms = dict[str, Round | None]  # one failure's retries, by the arm's name


@dataclass(frozen=True)
class _Failed:
    task: Task
    attempt: Attempt
    key: Key  # one seed for all arms


def probe(experience: Experience, collector: Collector, played: Played) -> dict[str, Any]:
    """Retries every failed attempt in each way, with no memory."""
    config = experience.config
    failures = [
        [
            _Failed(task, attempt, evaluation_key(config, task, sample))
            for sample, attempt in enumerate(attempts)
            if deserves_retry(attempt)
        ]
        for task, attempts in played
    ]
    failures = [task for task in failures if task]
    jobs = [[functools.partial(_retry_in_each_way, experience, failed) for failed in task] for task in failures]
    tasks = collector.run("probing", jobs)
    if len(tasks) > 1:
        _add_placebo(experience, collector, failures, tasks)
    rounds = [round_ for task in tasks for arms in task for round_ in arms.values() if round_ is not None]
    count_faults([round_.retry for round_ in rounds if round_.retry is not None], config.env.max_error_share)
    sound = [[arms for arms in task if _without_fault(arms)] for task in tasks]
    return _summary([task for task in sound if task])


async def _retry_in_each_way(experience: Experience, failed: _Failed) -> Arms:
    arms: Arms = {}
    for name, kind in KINDS.items():
        writing = await experience.write_lesson(kind, Failure(failed.attempt), failed.key)
        arms[name] = None if writing is None else await experience.retry(failed.task, writing, failed.key)
    return arms


def _add_placebo(
    experience: Experience, collector: Collector, failures: Sequence[Sequence[_Failed]], tasks: list[list[Arms]]
) -> None:
    """A retry that reads the reflection on the next task's failure."""

    async def retry(failed: _Failed, other: Round | None) -> Round | None:
        if other is None:
            return None
        return await experience.retry(failed.task, Writing(other.lesson, other.reflection), failed.key)

    jobs = [
        [
            functools.partial(retry, failed, others[number % len(others)]["reflection"])
            for number, failed in enumerate(task)
        ]
        for task, others in zip(failures, [*tasks[1:], tasks[0]], strict=True)
    ]
    for task, placebos in zip(tasks, collector.run("probing with placebos", jobs), strict=True):
        for arms, placebo in zip(task, placebos, strict=True):
            arms["placebo"] = placebo


def _without_fault(arms: Arms) -> bool:
    return all(round_ is None or round_.reward is not None for round_ in arms.values())


def _summary(tasks: Sequence[Sequence[Arms]]) -> dict[str, Any]:
    metrics: dict[str, Any] = {"probe/tasks": len(tasks), "probe/failures": sum(map(len, tasks))}
    if not tasks:
        return metrics | {
            "probe/helps": None,
            "probe/verdict": "No first attempt failed, so there was nothing to retry.",
        }
    outcomes = {name: [[_succeeded(arms[name]) for arms in task] for task in tasks] for name in tasks[0][0]}
    for name, successes in outcomes.items():
        metrics |= interval(f"probe/{name}", rate(successes))
    gains = {name: Estimate(*difference(successes, outcomes["plain"])) for name, successes in outcomes.items()}
    return (
        metrics
        | interval("probe/gain", gains["reflection"])
        | {
            "probe/helps": gains["reflection"].low > 0,
            "probe/verdict": _verdict(gains["reflection"], len(tasks)),
            "probe/advice": advise(gains, {name: metrics[f"probe/{name}"] for name in outcomes}),
        }
    )


def _succeeded(round_: Round | None) -> bool:
    return round_ is not None and round_.succeeded


def _verdict(gain: Estimate, tasks: int) -> str:
    finding = "No evidence that reflection helps"
    if gain.low > 0:
        finding = "Reflection helps"
    elif gain.high < 0:
        finding = "Reflection hurts"
    return (
        f"{finding}: {100 * gain.mean:+.1f} points against a plain retry "
        f"(95% interval {100 * gain.low:+.1f} to {100 * gain.high:+.1f}, {tasks} tasks)."
    )
