"""What every job does to its process: it joins the ranks, tunes the device, and explains known failures."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import re
from collections.abc import Iterator

import torch

from erl.config.objects import settings_in
from erl.config.schema import DEMO_MODEL
from erl.demo.warm_start import demo_model
from erl.errors import InputError, RunError
from erl.planning.fingerprints import digest
from erl.planning.memory.plan import Plan
from erl.planning.memory.remedies import advice
from erl.planning.preflight import AnyInputs, Inputs
from erl.system.cuda import tuned_for_gpu
from erl.system.files import cache_folder, require_utf8
from erl.system.given import GivenRows
from erl.system.hardware import keep_few_kernels, keep_freed_memory, return_freed_memory
from erl.system.processes.ranks import Ranks, joined_ranks
from erl.system.progress import report_progress
from erl.tasks.listed import Listed

_TINY = 2_000_000  # parameters; below this a second thread costs more in waiting than it saves
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|memory utilization", re.IGNORECASE)
_PEER_GONE = re.compile(r"Connection (closed|reset) by|Broken pipe|remote process exited")


def made(model: str, seed: int) -> str:
    """The model to load for this name. The demo's is taught on first use."""
    if model != DEMO_MODEL:
        return model
    require_utf8("ERL_CACHE", str(cache_folder()))
    return str(demo_model(seed))


@contextlib.contextmanager
def working(inputs: AnyInputs) -> Iterator[tuple[AnyInputs, Ranks]]:
    """Yields the inputs with their model `made`, and the ranks."""
    threads = torch.get_num_threads()
    with explained(inputs.plan), contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, threads)
        report_progress("joining the ranks")
        ranks = stack.enter_context(joined_ranks())
        if ranks.size > 1:
            _require_same_rows(inputs, ranks)
        if ranks.device.type == "cpu":
            keep_few_kernels()
            if inputs.plan.parameters < _TINY:
                torch.set_num_threads(1)
                keep_freed_memory()
            else:
                return_freed_memory()  # what loading frees would leave the heap full of holes
        else:
            stack.enter_context(tuned_for_gpu(inputs.config.sampler.deterministic))
        yield dataclasses.replace(inputs, model=made(inputs.model, inputs.config.seed)), ranks


def have_loaded(plan: Plan) -> None:
    """From now on a CPU keeps what it frees, unless gathered layers come and go."""
    if not plan.hardware.gpu and not plan.shards_weights:
        keep_freed_memory()


def _require_same_rows(inputs: Inputs, ranks: Ranks) -> None:
    """Each rank has run the script that made them."""
    settings = settings_in(dataclasses.asdict(inputs.config))
    for given in (value for _, value in settings if isinstance(value, GivenRows)):
        if len(set(ranks.gather(digest(list(Listed.of(given).rows(keep_nulls=True)))))) > 1:
            raise InputError(
                f"{given.key}: the ranks were given different rows, or the same in another order. Give every rank "
                "all of them, and a seed to whatever shuffles or splits them."
            )


@contextlib.contextmanager
def explained(plan: Plan | None = None) -> Iterator[None]:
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
