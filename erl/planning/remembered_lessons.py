"""`erl-eval --lessons`: what a run has remembered, for the prompt of each evaluation task."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from erl.config.schema import AlgorithmConfig
from erl.errors import InputError
from erl.experience.memory import Memory, open_memory
from erl.runs.checkpoints import Checkpoints, Damaged, read_memory_state
from erl.types import Task

Lessons = Mapping[tuple[str, str], str]  # by a task's source and id


def read_lessons(run: Path, step: int | None, config: AlgorithmConfig, sets: Mapping[str, Sequence[Task]]) -> Lessons:
    """From the memory in the checkpoint of `step`, or in the newest. A task for which it has nothing is left out."""
    checkpoints = Checkpoints(run).folders()
    step = max(checkpoints, default=0) if step is None else step
    if step not in checkpoints:
        kept = ", ".join(map(str, checkpoints)) or "none"
        raise InputError(
            f"--lessons: they are in the checkpoints, and {run} has none of step {step}. Its steps: {kept}."
        )
    try:
        memory = open_memory(config, read_memory_state(checkpoints[step]))
    except Damaged as problem:
        raise InputError(f"--lessons: {problem}.") from problem
    lessons = lessons_for(memory, sets)
    if not lessons:
        raise InputError(f"--lessons: at step {step}, {run} had remembered no lesson for these tasks.")
    return lessons


def lessons_for(memory: Memory, sets: Mapping[str, Sequence[Task]]) -> Lessons:
    lessons = {
        (task.source, task.id): "\n".join(memory.for_retry(task)) or memory.recall(task)
        for tasks in sets.values()
        for task in tasks
    }
    return {key: lesson for key, lesson in lessons.items() if lesson}
