"""Does this model retry better after its own reflection than after reading the transcript, or nothing?"""

from __future__ import annotations

import functools
from typing import Any

from erl.evaluation.scores import Played, evaluation_key, interval
from erl.evaluation.statistics import difference, rate
from erl.experience.collect import Collector
from erl.experience.faults import count_faults
from erl.experience.lessons import Failure
from erl.experience.loop import Experience, deserves_retry
from erl.types import Attempt, End, Task

KINDS = {"reflection": "model", "transcript": "transcript", "plain": "none"}


def probe(experience: Experience, collector: Collector, played: Played) -> dict[str, Any]:
    """Retries every failed attempt in each way, with one seed for the three and no memory."""
    config = experience.config

    async def retry(task: Task, first: Attempt, sample: int) -> list[Attempt | None]:
        key = evaluation_key(config, task, sample)
        retries = []
        for kind in KINDS.values():
            writing = await experience.write_lesson(kind, Failure(first), key)
            round_ = await experience.retry(task, writing, key)
            retries.append(None if round_ is None else round_.retry)
        return retries

    jobs = [
        [
            functools.partial(retry, task, first, sample)
            for sample, first in enumerate(attempts)
            if deserves_retry(first)
        ]
        for task, attempts in played
    ]
    retried = collector.run("probing", [group for group in jobs if group])
    count_faults([each for task in retried for trio in task for each in trio if each], config.env.max_error_share)
    sound = [
        [trio for trio in task if all(each is None or each.end is not End.ERROR for each in trio)] for task in retried
    ]
    sound = [task for task in sound if task]
    metrics: dict[str, Any] = {"probe/tasks": len(sound), "probe/failures": sum(map(len, sound))}
    if not sound:
        return metrics | {
            "probe/helps": None,
            "probe/verdict": "No first attempt failed, so there was nothing to retry.",
        }
    outcomes = {
        name: [[(second := trio[index]) is not None and second.success for trio in task] for task in sound]
        for index, name in enumerate(KINDS)
    }
    for name, successes in outcomes.items():
        metrics |= interval(f"probe/{name}", rate(successes))
    gain, low, high = estimate = difference(outcomes["reflection"], outcomes["plain"])
    finding = "Reflection helps" if low > 0 else "Reflection hurts" if high < 0 else "No evidence that reflection helps"
    verdict = (
        f"{finding}: {100 * gain:+.1f} points against a plain retry "
        f"(95% interval {100 * low:+.1f} to {100 * high:+.1f}, {len(sound)} tasks)."
    )
    return metrics | interval("probe/gain", estimate) | {"probe/helps": low > 0, "probe/verdict": verdict}
