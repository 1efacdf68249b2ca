"""`erl-train --check`: two short steps, with a save and a resume between them, and a look at their export."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import importlib.metadata
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch

from erl.chat.loading import load_chat
from erl.config.schema import Config, ModelConfig
from erl.errors import InputError, RunError
from erl.learning.learner import Learner, Setup
from erl.models.internals import plain_kernels
from erl.models.loading import arithmetic_dtype, checkpoint_stop_ids, load_model
from erl.planning.preflight import TrainingInputs
from erl.report.analysis.findings import MISMATCH_LIMITS
from erl.runs.checkpoints import Checkpoints
from erl.runs.history import SFT_STAGE, read_metrics
from erl.runs.weights import MODEL
from erl.system.processes.ranks import Ranks
from erl.training.parts import open_sampler
from erl.training.process import working
from erl.training.run import run
from erl.training.step.metrics import peak_memory_gb
from erl.types import Sample

_BONUS = 1e-3  # on entropy, so that there is an update to try even where nothing succeeds
_PACKAGES = ("erl", "torch", "transformers", "accelerate", "vllm", "deepspeed", "peft")
_TOKENS = 48
_TOLERANCE = 1e-3  # on the mean; rounding gives about 1e-6, and the learner may be on another kind of device


def check(inputs: TrainingInputs) -> str:
    """Returns the findings."""
    with working(inputs) as (inputs, ranks):
        return _try_out(inputs, ranks)


def _try_out(inputs: TrainingInputs, ranks: Ranks) -> str:
    """In a scratch folder beside `run.dir`, so on the same disk."""

    def scratch() -> str:
        parent = Path(inputs.config.run.dir).parent
        parent.mkdir(parents=True, exist_ok=True)
        return tempfile.mkdtemp(prefix="check-", dir=parent)

    folder = ranks.on_first(scratch)
    try:
        first = _shortened(inputs.config, folder, ranks.size, steps=1)
        with open_sampler(inputs.model, first, inputs.plan, ranks) as sampler:
            for steps in (1, 2):
                config = _shortened(inputs.config, folder, ranks.size, steps)
                run(dataclasses.replace(inputs, config=config, eval_tasks={}), ranks, sampler)
                sampler.sleep()
        metrics = ranks.on_first(lambda: read_metrics(Path(folder)))
        peak = max(ranks.gather(peak_memory_gb(ranks.device)))
        gc.collect()  # the run's learner, before another is made
        export_gap = _check_export(dataclasses.replace(inputs, config=config), ranks)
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
        train=dataclasses.replace(
            config.train, steps=steps, tasks_per_step=tasks, schedule="constant", max_tokens=None, max_seconds=None
        ),
        eval=dataclasses.replace(config.eval, every=0, stop_at=None, patience=None),
        run=dataclasses.replace(
            config.run, dir=folder, keep_checkpoints=1, trackers=(), start_from=None, callbacks=(), keep_best=False
        ),
    )


def _version(package: str) -> str | None:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return None


def _check_export(inputs: TrainingInputs, ranks: Ranks) -> float:
    """What is exported is what was trained: loads an ended run's model/ as its user would, beside the learner.

    Returns the mean gap between the two models' log-probabilities of a row, in float32.
    """
    config = inputs.config
    run = Path(config.run.dir)
    chat = load_chat(inputs.model, config.model)
    ids = np.random.default_rng(0).integers(len(chat.tokenizer), size=min(_TOKENS, inputs.plan.context))
    row = Sample(tuple(ids.tolist()), np.arange(1, len(ids)), temperature=1.0)
    trained = _learner_logprobs(inputs, ranks, row)
    exported = ranks.on_first(lambda: _export_logprobs(run / MODEL, config.model, row, chat.stop_ids))
    gap = float(np.abs(trained - exported).mean())
    is_rounded = config.model.lora_rank and arithmetic_dtype(config.model, ranks.device) != torch.float32
    if not gap <= (MISMATCH_LIMITS[16] if is_rounded else _TOLERANCE):
        raise _failure(f"its log-probabilities are {gap:.3g} from the learner's on average")
    return gap


def _learner_logprobs(inputs: TrainingInputs, ranks: Ranks, row: Sample) -> np.ndarray:
    config = dataclasses.replace(inputs.config, model=dataclasses.replace(inputs.config.model, dtype="float32"))
    run = Path(config.run.dir)
    start = str(run / SFT_STAGE / MODEL) if config.sft.steps else inputs.model
    checkpoints = ranks.on_first(Checkpoints(run).folders)
    setup = Setup(inputs.plan.zero_stage, moments=False)
    with contextlib.closing(Learner(start, config, ranks, setup, checkpoints[max(checkpoints)])) as learner:
        return learner.logprobs([row])[0]


@torch.no_grad()
def _export_logprobs(folder: Path, config: ModelConfig, row: Sample, stop_ids: frozenset[int]) -> np.ndarray:
    try:
        model = load_model(str(folder), config)
    except InputError as error:
        raise _failure(f"it does not load ({error})") from error
    if missing := stop_ids - checkpoint_stop_ids(str(folder), model.config):
        raise _failure(f"it would not stop at the ids {sorted(missing)}")
    ids = torch.tensor(row.ids)
    with plain_kernels(model):
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
    return logits.log_softmax(-1).gather(-1, ids[1:, None])[:, 0].numpy()


def _failure(finding: str) -> RunError:
    return RunError(
        f"The check failed: model/ is not the model that was trained, as {finding}. erl does not export this "
        "architecture right. docs/models.md lists those that are tested."
    )
