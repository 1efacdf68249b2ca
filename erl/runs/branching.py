"""`run.start_from`: a new run that goes on from another's checkpoint. The other run is only read."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from erl.config.changes import differences
from erl.config.schema import Config
from erl.errors import InputError
from erl.runs.checkpoints import Checkpoints, has_critic
from erl.runs.endings import Idle, Tally, ending_after
from erl.runs.history import SFT_STAGE, is_run, read_metrics, step_of
from erl.runs.scores import marked_if_changed
from erl.runs.settings import stored_config
from erl.runs.weights import MODEL

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Branch:
    parent: Path  # a run folder
    checkpoint: Path
    step: int
    keeps_memory: bool


def find_branch(config: Config, needs_critic: bool, eval_digest: int | None) -> Branch | None:
    """None also once the run has a checkpoint of its own, after which it needs the other run no more."""
    if config.run.start_from is None or Checkpoints(Path(config.run.dir)).folders():
        return None
    parent, step, checkpoint = _locate(Path(config.run.start_from))
    stored = stored_config(parent)
    _check_settings(stored, config, parent)
    history = marked_if_changed(read_metrics(parent), stored, config)
    _check_unfinished(config, replace(Tally.of(history, eval_digest), idle=Idle()), step)
    if needs_critic and not has_critic(checkpoint):
        raise InputError(
            f"run.start_from: {checkpoint} has no critic for this algorithm.estimator. To start from its model alone, "
            "write it out with erl-export, and set model.name."
        )
    changes = differences(stored, config)
    if changes:  # a default or a recipe may have changed since the parent began
        log.info(f"This branch differs from {parent} in {'; '.join(changes.values())}.")
    keeps_memory = "algorithm.memory" not in changes
    if not keeps_memory and config.algorithm.memory:
        log.warning(f"algorithm.memory is not that of {parent}, so the memory starts empty.")
    if stored.train.tasks_per_step != config.train.tasks_per_step:
        log.warning(
            f"train.tasks_per_step is not that of {parent}. The order of tasks goes on from place "
            f"{step * config.train.tasks_per_step}, and not from {step * stored.train.tasks_per_step}."
        )
    return Branch(parent, checkpoint, step, keeps_memory)


def _locate(named: Path) -> tuple[Path, int, Path]:
    """The run folder, the step and the checkpoint."""
    parent = named if is_run(named) else named.parent.parent
    if not is_run(parent):
        raise InputError(f"run.start_from: {named} is neither a run folder nor a checkpoint in one.")
    checkpoints = Checkpoints(parent).folders()
    step = max(checkpoints, default=None) if named == parent else step_of(named.name)
    if step is None or step not in checkpoints:
        kept = ", ".join(map(str, checkpoints.values())) or "none"
        raise InputError(f"run.start_from: no checkpoint at {named}. Those of that run: {kept}.")
    return parent, step, checkpoints[step]


def _check_settings(stored: Config, config: Config, parent: Path) -> None:
    """What made the weights, and their shape, cannot change. The starting model is compared once it has loaded."""
    if stored.algorithm.lessons_only:
        raise InputError(f"run.start_from: {parent} gathered lessons only, and has no weights to go on from.")
    fixed: tuple[str, ...] = ("model.lora_",)
    if stored.sft.steps or config.sft.steps:
        fixed += ("model.name", "sft.")
    changes = [change for key, change in differences(stored, config).items() if key.startswith(fixed)]
    if changes:
        raise InputError(f"run.start_from: a branch of {parent} cannot change {'; '.join(changes)}.")
    if stored.sft.steps and not (parent / SFT_STAGE / MODEL).is_dir():
        raise InputError(f"run.start_from: {parent / SFT_STAGE / MODEL} is gone, and that run's RL began from it.")


def _check_unfinished(config: Config, tally: Tally, step: int) -> None:
    if config.train.steps <= step:
        raise InputError(
            f"train.steps is {config.train.steps}, and run.start_from is at step {step}. "
            "Steps count from the start of that run, so raise it."
        )
    if ending := ending_after(step, tally, config):
        raise InputError(f"run.start_from: at step {step} that run {ending.why}. Raise {ending.key}, or set null.")
