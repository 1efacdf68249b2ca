"""`erl-train --check`: two short steps, with a save and a resume between them, and a look at their export."""

from __future__ import annotations

import dataclasses
import gc
import importlib.metadata
import shutil
import tempfile
from pathlib import Path

import torch

from erl.config.schema import Config
from erl.planning.preflight import Inputs
from erl.runs.history import read_metrics
from erl.system.processes.ranks import Ranks
from erl.training.run import run
from erl.training.samplers import open_sampler
from erl.training.saving.export_check import check_export
from erl.training.step.metrics import peak_memory_gb

_BONUS = 1e-3  # on entropy, so that there is an update to try even where nothing succeeds
_PACKAGES = ("erl", "torch", "transformers", "accelerate", "vllm", "deepspeed", "peft")


def trial(inputs: Inputs, ranks: Ranks) -> str:
    """Runs in a scratch folder beside `run.dir`, so on the same disk. Returns the findings."""

    def scratch() -> str:
        parent = Path(inputs.config.run.dir).parent
        parent.mkdir(parents=True, exist_ok=True)
        return tempfile.mkdtemp(prefix="check-", dir=parent)

    folder = ranks.on_first(scratch)
    try:
        first = _shortened(inputs.config, folder, ranks.size, steps=1)
        with open_sampler(inputs.model, first, inputs.plan, ranks, training=True) as sampler:
            for steps in (1, 2):
                config = _shortened(inputs.config, folder, ranks.size, steps)
                run(dataclasses.replace(inputs, config=config, eval_tasks={}), ranks, sampler)
                sampler.sleep()
        metrics = ranks.on_first(lambda: read_metrics(Path(folder)))
        peak = max(ranks.gather(peak_memory_gb(ranks.device)))
        gc.collect()  # the run's learner, before another is made
        export_gap = check_export(dataclasses.replace(inputs, config=config), ranks)
    finally:
        if ranks.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
    device = torch.cuda.get_device_name(ranks.device) if ranks.device.type == "cuda" else "CPU"
    gaps = ", ".join(
        "none" if step["sampler/mismatch"] is None else f"{step['sampler/mismatch']:.2g}" for step in metrics
    )
    updates = sum(step["updates/done"] for step in metrics)
    plan = inputs.plan
    return "\n".join(
        [
            f"Versions     {', '.join(filter(None, map(_version, _PACKAGES)))}",
            f"Ranks        {ranks.size} x {device}, ZeRO stage {str(plan.zero_stage).lower()}, sampler {plan.backend}",
            f"Mismatch     {gaps} (before and after the resume)",
            f"Updates      {updates}"
            + ("" if updates else " (no row had a signal, so the backward pass was not tried)"),
            f"Export       {export_gap:.2g} from the learner, as transformers loads it",
            f"Peak memory  {peak:.2f} GB; the plan for full steps is {plan.peak / 2**30:.2f} GB",
            "The check passed: sampling, weight sync, save, resume and export work.",
        ]
    )


def _shortened(config: Config, folder: str, ranks: int, steps: int) -> Config:
    tasks = min(config.train.tasks_per_step, max(2, ranks, config.train.minibatches))
    bonus = config.algorithm.entropy_bonus or (0.0 if config.algorithm.supervised else _BONUS)
    return dataclasses.replace(
        config,
        algorithm=dataclasses.replace(config.algorithm, entropy_bonus=bonus),
        sft=dataclasses.replace(config.sft, steps=min(config.sft.steps, 1)),
        train=dataclasses.replace(config.train, steps=steps, tasks_per_step=tasks, schedule="constant"),
        eval=dataclasses.replace(config.eval, every=0, stop_at=None),
        run=dataclasses.replace(
            config.run, dir=folder, keep_checkpoints=1, trackers=(), start_from=None, callbacks=(), keep_best=False
        ),
    )


def _version(package: str) -> str | None:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return None
