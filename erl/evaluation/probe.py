"""Which kind of lesson, if any, makes this model's retry better than a second throw of the dice?"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

from erl.agents.agent import Key
from erl.collection.collector import Collector
from erl.config.schema import Config
from erl.evaluation.scores import Played, ReplayingAgent, count_unsolved_faults, evaluation_key
from erl.evaluation.statistics import Estimate, difference, rate
from erl.experience.arms import ARMS, Arm, has_next_turn, step_yield, tally_first_attempts, tally_retries
from erl.experience.episode import Experience, deserves_retry
from erl.experience.lessons import Failure
from erl.types import Attempt, End, Episode, Round, Task

_SELDOM = 0.5  # of informed retries succeed; below this a chain pays

Arms = dict[str, Round | None]  # one failure's retries, by the arm's name


@dataclass(frozen=True)
class _Failed:
    task: Task
    attempt: Attempt
    key: Key  # one seed for all arms
    slot: int  # the task's place in the evaluation
    sample: int


class Probed(NamedTuple):
    metrics: dict[str, Any]
    retries: list[tuple[str, Episode]]  # each with its arm


def probe(experience: Experience, collector: Collector, played: Played) -> Probed:
    """Retries every failed attempt in each way, with no memory."""
    config = experience.config
    experience = replace(experience, agent=ReplayingAgent(experience.agent))
    failures = [
        [
            _Failed(task, attempt, evaluation_key(config, task, sample), slot, sample)
            for sample, attempt in enumerate(attempts)
            if deserves_retry(attempt)
        ]
        for slot, (task, attempts) in enumerate(played)
    ]
    failures = [task for task in failures if task]
    if not failures:
        return Probed(_nothing_retried(played), [])
    jobs = [[functools.partial(_retry_in_each_way, experience, failed) for failed in task] for task in failures]
    tasks = collector.run("probing", jobs)
    if len(tasks) > 1:
        _add_placebo(experience, collector, failures, tasks)
    rounds = [round_ for task in tasks for arms in task for round_ in arms.values() if round_ is not None]
    retries = [round_.retry for round_ in rounds if round_.retry is not None]
    errors = count_unsolved_faults(retries, config, "retries of the probe")
    greedy = config.eval.temperature == 0 or config.eval.top_k == 1
    episodes = _episodes(failures, tasks)
    metrics = _summary(tasks, _yields(episodes, config), _rewards_differ(played, failures, tasks), greedy)
    return Probed(metrics | {"probe/errors": errors}, episodes)


def _yields(episodes: Sequence[tuple[str, Episode]], config: Config) -> dict[str, float]:
    """Each arm's, as `algorithm.reflection=auto` reckons it, in a step whose tasks are all lost as these were."""
    yields = {}
    for arm in ARMS:
        groups = [[episode] for name, episode in episodes if name == arm.name]
        if groups:
            first = tally_first_attempts(groups, config)
            whole_groups = replace(first, tokens=first.tokens * config.rollout.group_size)
            yields[arm.name] = step_yield(whole_groups, tally_retries(groups, config), 1.0, config)
    return yields


def _episodes(failures: Sequence[Sequence[_Failed]], tasks: Sequence[Sequence[Arms]]) -> list[tuple[str, Episode]]:
    return [
        (arm, Episode(failed.task, failed.slot, failed.sample, failed.attempt, (round_,)))
        for failed, arms in zip(chain(*failures), chain(*tasks), strict=True)
        for arm, round_ in arms.items()
        if round_ is not None
    ]


async def _retry_in_each_way(experience: Experience, failed: _Failed) -> Arms:
    arms: Arms = {}
    for arm in ARMS:
        if arm.next_turn and not has_next_turn(experience.config):
            continue
        round_ = await experience.write_lesson(arm.reflection, Failure(failed.attempt), failed.key)
        if round_ is not None:
            chat = failed.attempt if arm.next_turn else None
            round_ = await experience.retry(failed.task, round_, failed.key, failed=chat, next_turn=arm.next_turn)
        arms[arm.name] = round_
    return arms


def _add_placebo(
    experience: Experience, collector: Collector, failures: Sequence[Sequence[_Failed]], tasks: list[list[Arms]]
) -> None:
    """A retry that reads the reflection on the next task's failure."""

    async def retry(failed: _Failed, other: Round | None) -> Round | None:
        if other is None:
            return None
        return await experience.retry(failed.task, Round(other.lesson, other.reflection), failed.key)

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


def _rewards_differ(played: Played, failures: Sequence[Sequence[_Failed]], tasks: Sequence[Sequence[Arms]]) -> bool:
    """Whether two attempts with no lesson earned different rewards at some task. Plain RL learns from nothing else."""
    unaided = {(task.source, task.id): list(attempts) for task, attempts in played}
    for (failed, *_), retried in zip(failures, tasks, strict=True):
        rounds = [arms["plain"] for arms in retried]
        unaided[failed.task.source, failed.task.id] += [each.retry for each in rounds if each and each.retry]
    return any(len({each.reward for each in group if each.end is not End.ERROR}) > 1 for group in unaided.values())


def _nothing_retried(played: Played) -> dict[str, Any]:
    verdict = "No first attempt failed, so there was nothing to retry."
    if not all(attempt.success for _, attempts in played for attempt in attempts):
        verdict = "Each first attempt that failed ended in a fault or had no reply, so there was nothing to retry."
    return {"probe/tasks": 0, "probe/failures": 0, "probe/errors": 0, "probe/helps": None, "probe/verdict": verdict}


def _summary(
    tasks: Sequence[Sequence[Arms]], yields: Mapping[str, float], rewards_differ: bool, greedy: bool
) -> dict[str, Any]:
    metrics: dict[str, Any] = {"probe/tasks": len(tasks), "probe/failures": sum(map(len, tasks))}
    outcomes = {name: [[_succeeded(arms[name]) for arms in task] for task in tasks] for name in tasks[0][0]}
    for name, successes in outcomes.items():
        metrics |= rate(successes).as_metrics(f"probe/{name}")
    gains = {name: difference(successes, outcomes["plain"]) for name, successes in outcomes.items()}
    rates = {name: metrics[f"probe/{name}"] for name in outcomes}
    metrics |= gains["reflection"].as_metrics("probe/gain")
    metrics |= {f"probe/yield/{name}": value for name, value in yields.items()}
    return metrics | {
        "probe/helps": gains["reflection"].low > 0,
        "probe/verdict": _verdict(gains["reflection"], len(tasks)),
        "probe/advice": advise(gains, rates, yields, rewards_differ=rewards_differ, greedy=greedy),
    }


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


def advise(
    gains: Mapping[str, Estimate],
    rates: Mapping[str, float],
    yields: Mapping[str, float],
    *,
    rewards_differ: bool = True,
    greedy: bool = False,
) -> str:
    """`gains` are each arm's over a plain retry, `rates` its success, and `yields` that for its cost.

    Only what has a gradient is advised.
    `rewards_differ`: between attempts at one task with no lesson. If those were `greedy`, they hardly could.
    """
    best_first = sorted((arm for arm in ARMS if arm.name in yields), key=lambda arm: -yields[arm.name])
    helpful = [arm for arm in best_first if gains[arm.name].low > 0]
    if helpful:
        return f"Advised: {_settings(helpful[0], gains, rates)}"
    if rewards_differ:
        return (
            "Advised: algorithm.name=rl, as no lesson clearly beat a plain retry. "
            "More tasks, richer feedback, an SFT stage or a larger model may change that."
        )
    if greedy:
        return (
            "No advice: no lesson clearly beat a plain retry, and greedy attempts cannot show whether RL has a "
            "gradient. Probe again with eval.temperature=null eval.top_k=0."
        )
    promising = [arm for arm in best_first if gains[arm.name].mean > 0]
    if promising:
        return (
            f"Advised, on little evidence: {_settings(promising[0], gains, rates)} "
            "(plain RL has no gradient here, and some retries with a lesson succeeded)."
        )
    return (
        "Advised: no RL yet. All attempts at a task earned the same reward, and no lesson led to a success, so there "
        "is no gradient. Try SFT first (sft.steps), a denser reward, easier tasks or a larger model."
    )


def _settings(arm: Arm, gains: Mapping[str, Estimate], rates: Mapping[str, float]) -> str:
    settings = arm.settings
    placebo = gains.get("placebo")
    lessons_carry_over = arm.name == "reflection" and placebo is not None and placebo.low > 0
    if rates[arm.name] < _SELDOM or lessons_carry_over:
        settings += ["algorithm.retries=3", "algorithm.retry_per=task"]
    if lessons_carry_over:
        settings.append("algorithm.memory=bank")
    return " ".join(settings)
