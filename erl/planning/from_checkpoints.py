"""What a command takes from a run's checkpoint: all that a model folder is made from, or the remembered lessons."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from erl.config.schema import AlgorithmConfig, Config, ModelConfig
from erl.errors import InputError
from erl.experience.memory import Memory, open_memory
from erl.models.locate import locate_model
from erl.runs.checkpoints import Checkpoints, Damaged, read_memory_state
from erl.runs.history import SFT_STAGE, check_run, read_metrics
from erl.runs.settings import config_to_export
from erl.runs.weights import MODEL, Weights
from erl.types import Task

Lessons = Mapping[tuple[str, str], str]  # by a task's source and id


@dataclass(frozen=True)
class Export:
    """A checkpoint holds only what was trained. The rest comes from the model that the run began from."""

    weights: Weights
    base: str  # that model: a hub id or a folder, or DEMO_MODEL until that has been made
    config: Config  # only its seed and its model are the run's
    origin: str | None  # the fingerprint that the base must have
    template: str | None  # the digest that the chat template must have
    bits: int  # of the arithmetic that trained it


def plan_export(weights: Weights, overrides: Sequence[str]) -> Export:
    run = weights.run
    stored = config_to_export(run, overrides)
    if stored.algorithm.lessons_only:
        raise InputError(f"{run} gathered lessons and trained no model. To score them: erl-eval {run} --lessons")
    facts = check_run(run)
    try:
        base = locate_model(str(run / SFT_STAGE / MODEL) if stored.sft.steps else stored.model.name)
    except InputError as error:
        raise InputError(
            f"{weights.folder} needs the model that the run began from ({error}). If that has moved, say where: "
            f"erl-export {run} OUT model.name=..."
        ) from error
    template = stored.model.chat_template
    if template is not None and not Path(template).is_file():
        raise InputError(f"model.chat_template: no such file: {template}. If it has moved, set that key.")
    chosen = any(override.startswith("model.chat_template=") for override in overrides)
    config = Config(seed=stored.seed, model=stored.model)
    bits = next((step.get("model/bits") for step in read_metrics(run) if step["step"] == weights.step), None) or 32
    return Export(weights, base, config, facts.get("model"), None if chosen else facts.get("chat_template"), bits)


def plan_temporary_export(weights: Weights, asked: ModelConfig) -> Export:
    """For an evaluation, whose own settings say whether the model's code is trusted, and may name a template."""
    overrides = [f"model.trust_remote_code={json.dumps(asked.trust_remote_code)}"]
    if asked.chat_template is not None:
        overrides.append(f"model.chat_template={json.dumps(asked.chat_template, ensure_ascii=False)}")
    return plan_export(weights, overrides)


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
