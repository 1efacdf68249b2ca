"""Evaluating and exporting, from inputs that have passed preflight. Importing this loads torch."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from erl.chat.loading import load_chat
from erl.collection.faults import CrashWatch
from erl.errors import InputError, RunError
from erl.evaluation.comparison import compare
from erl.evaluation.probe import Probed, probe
from erl.evaluation.scores import Played, summarise
from erl.learning.merging import CheckpointModel
from erl.models.weights.shards import write_tensors
from erl.planning.fingerprints import template_digest
from erl.planning.from_checkpoints import Export
from erl.planning.preflight import EvaluationInputs
from erl.runs.kept_episodes import keep_episodes
from erl.system.processes.ranks import Ranks
from erl.system.processes.signals import interruptible
from erl.system.progress import report_progress
from erl.training.parts import Parts, open_parts
from erl.training.process import explained, made, working
from erl.types import Episode


def evaluate(
    inputs: EvaluationInputs, with_probe: bool, against: EvaluationInputs | None = None, episodes: Path | None = None
) -> dict[str, Any]:
    """`against` is another model with the same tasks. The file `episodes` gets what was played, score or no score."""
    config = inputs.config
    old: Played = []
    retries: list[tuple[str, Episode]] = []
    with contextlib.ExitStack() as ending:
        with _opened(inputs) as parts:
            played = parts.play_evaluation(inputs.lessons)
            if episodes is not None and parts.ranks.rank == 0:
                ending.callback(keep_episodes, episodes, played, old, retries)
            if not with_probe:  # whose retries may mend what every first attempt gets wrong
                CrashWatch().check(played)
            metrics = summarise(played, config)
            if with_probe:
                probed = _probe(parts, played)
                metrics |= probed.metrics
                retries += probed.retries
        if against is not None:
            del parts  # the two models need not fit together
            gc.collect()
            with _opened(against) as parts:
                old += parts.play_evaluation()
            metrics |= compare(played, old, config)
        return metrics


def _probe(parts: Parts[EvaluationInputs], played: Played) -> Probed:
    actor = parts.actor.for_evaluation(parts.inputs.config.eval)
    return probe(dataclasses.replace(parts.experience, actor=actor), parts.collector, played)


@contextlib.contextmanager
def _opened(inputs: EvaluationInputs) -> Iterator[Parts[EvaluationInputs]]:
    with contextlib.ExitStack() as stack:
        inputs, ranks = stack.enter_context(working(inputs))
        if inputs.export is not None:
            inputs = dataclasses.replace(inputs, model=stack.enter_context(_temporary_export(inputs.export, ranks)))
        yield stack.enter_context(open_parts(inputs, ranks))


def export_checkpoint(export: Export, folder: Path) -> None:
    with explained():
        _write_model(export, folder)


@contextlib.contextmanager
def _temporary_export(export: Export, ranks: Ranks) -> Iterator[str]:
    """A model folder under TMPDIR, which the first rank of each node writes."""
    first_of_node = ranks.rank - int(os.environ.get("LOCAL_RANK", 0)) if ranks.size > 1 else 0
    with interruptible(), tempfile.TemporaryDirectory(prefix="erl-model-") as folder:
        if ranks.rank == first_of_node:
            _write_model(export, Path(folder))
        yield ranks.gather(folder)[first_of_node]


def _write_model(export: Export, folder: Path) -> None:
    """By the code that writes a run's model/, but in this process alone and on the CPU."""
    weights = export.weights
    base = made(export.base, export.config.seed)
    report_progress("loading the tokenizer")
    chat = load_chat(base, export.config.model)
    if export.template not in (None, template_digest(chat.tokenizer.chat_template)):
        raise InputError(
            f"The chat template has changed since the run in {weights.run} began. To use it all the same, or the "
            "earlier one, name its file with model.chat_template."
        )
    report_progress("loading the checkpoint")
    dtype = torch.bfloat16 if export.bits == 16 else torch.float32
    model = CheckpointModel(base, export.config.model, dtype, weights.folder)
    if export.origin not in (None, model.origin):
        raise InputError(f"model.name: {base} is not the model that the run in {weights.run} began from.")
    report_progress("exporting")
    try:
        write_tensors(folder, "model", model.tensors())
        model.exporter.describe(folder, chat, dtype)
    except OSError as error:
        raise RunError(f"Could not write the model of step {weights.step} in {folder.parent}: {error}.") from error
