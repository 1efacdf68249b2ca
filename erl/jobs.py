"""Training, evaluating, checking and exporting, from inputs that have passed preflight. Importing this loads torch."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from erl.collection.faults import CrashWatch
from erl.config.schema import DEMO_MODEL
from erl.demo.warm_start import demo_model
from erl.errors import RunError
from erl.evaluation.probe import probe
from erl.evaluation.scores import summarise
from erl.planning.checkpoint_export import Export
from erl.planning.memory.plan import Plan
from erl.planning.memory.remedies import advice
from erl.planning.preflight import Inputs
from erl.system.cuda import tuned_for_gpu
from erl.system.files import cache_folder, require_utf8
from erl.system.hardware import keep_freed_memory, return_freed_memory
from erl.system.processes.ranks import Ranks, joined_ranks
from erl.system.progress import report_progress
from erl.training.parts import open_parts
from erl.training.run import run
from erl.training.saving.exporting import export_checkpoint, temporary_export
from erl.training.trial import trial

log = logging.getLogger(__name__)

_TINY = 2_000_000  # parameters; below this a second thread costs more in waiting than it saves
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|memory utilization", re.IGNORECASE)
_PEER_GONE = re.compile(r"Connection (closed|reset) by|Broken pipe|remote process exited")


def train(inputs: Inputs) -> None:
    if not inputs.plan.fits:
        log.warning(f"By the plan that --dry-run prints, this run may not fit in memory. {advice(inputs.plan)}")
    with working(inputs) as (inputs, ranks):
        run(inputs, ranks)


def check(inputs: Inputs) -> str:
    with working(inputs) as (inputs, ranks):
        return trial(inputs, ranks)


def evaluate(inputs: Inputs, with_probe: bool) -> dict[str, Any]:
    config = inputs.config
    with contextlib.ExitStack() as stack:
        inputs, ranks = stack.enter_context(working(inputs))
        if inputs.export is not None:
            model = stack.enter_context(temporary_export(_with_base(inputs.export), ranks))
            inputs = dataclasses.replace(inputs, model=model)
        parts = stack.enter_context(open_parts(inputs, ranks, training=False))
        if inputs.lessons is not None:
            parts = parts.with_lessons(inputs.lessons)
        played = parts.play_evaluation()
        if not with_probe:  # whose retries may mend what every first attempt gets wrong
            CrashWatch().check(played)
        metrics = summarise(played, config)
        if with_probe:
            experience = dataclasses.replace(parts.experience, actor=parts.actor.for_evaluation(config.eval))
            metrics |= probe(experience, parts.collector, played)
        return metrics


def export(planned: Export, folder: Path) -> None:
    with _explained():
        export_checkpoint(_with_base(planned), folder)


def _with_base(planned: Export) -> Export:
    return dataclasses.replace(planned, base=_made(planned.base, planned.config.seed))


def _made(model: str, seed: int) -> str:
    if model != DEMO_MODEL:
        return model
    require_utf8("ERL_CACHE", str(cache_folder()))
    return str(demo_model(seed))


@contextlib.contextmanager
def working(inputs: Inputs) -> Iterator[tuple[Inputs, Ranks]]:
    """Joins the ranks and tunes the process."""
    threads = torch.get_num_threads()
    with _explained(inputs.plan), contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, threads)
        report_progress("joining the ranks")
        ranks = stack.enter_context(joined_ranks())
        if ranks.device.type == "cpu":
            if inputs.plan.shards_weights:  # gathered layers come and go, and would leave the heap full of holes
                return_freed_memory()
            else:
                keep_freed_memory()
            torch.set_num_threads(1 if inputs.plan.parameters < _TINY else threads)
        else:
            stack.enter_context(tuned_for_gpu(inputs.config.sampler.deterministic))
        if inputs.export is None:
            inputs = dataclasses.replace(inputs, model=_made(inputs.model, inputs.config.seed))
        yield inputs, ranks


@contextlib.contextmanager
def _explained(plan: Plan | None = None) -> Iterator[None]:
    """Turns the failures that have a known remedy into one message."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        reason = str(error).partition("\n")[0][:300]
        if "KV cache" in reason or "cache blocks" in reason:
            remedy = "Raise sampler.gpu_share or sampler.cache_gb, or lower rollout.max_context_tokens."
            raise RunError(f"vLLM has too little memory: {reason} {remedy}") from error
        if isinstance(error, MemoryError) or _NO_MEMORY.search(reason):
            raise RunError(f"Out of memory: {reason} {advice(plan) if plan else ''}".strip()) from error
        if "does not have a deterministic implementation" in reason:
            kernel = reason.partition(" does not have")[0]
            raise RunError(f"sampler.deterministic: torch cannot repeat {kernel} on a GPU. Set it to false.") from error
        if _PEER_GONE.search(str(error)):
            raise RunError("Another rank has gone. The same command resumes from the last checkpoint.") from error
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise RunError(f"The disk is full ({error}). Once there is room, the same command resumes.") from error
        raise
