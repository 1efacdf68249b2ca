"""A model folder from a checkpoint, written by the code that writes a run's model/."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from erl.chat.loading import load_chat
from erl.errors import InputError, RunError
from erl.learning.merging import CheckpointModel
from erl.models.weights.shards import write_tensors
from erl.planning.checkpoint_export import Export
from erl.planning.fingerprints import template_digest
from erl.system.processes.ranks import Ranks
from erl.system.processes.signals import interruptible
from erl.system.progress import report_progress


def export_checkpoint(export: Export, folder: Path) -> None:
    """In this process alone and on the CPU, whatever the run was trained on."""
    weights = export.weights
    report_progress("loading the tokenizer")
    chat = load_chat(export.base, export.config.model)
    if export.template not in (None, template_digest(chat.tokenizer.chat_template)):
        raise InputError(
            f"The chat template has changed since the run in {weights.run} began. To use it all the same, or the "
            "earlier one, name its file with model.chat_template."
        )
    report_progress("loading the checkpoint")
    model = CheckpointModel(export.base, export.config.model, weights.folder)
    if export.origin not in (None, model.origin):
        raise InputError(f"model.name: {export.base} is not the model that the run in {weights.run} began from.")
    report_progress("exporting")
    try:
        write_tensors(folder, "model", model.tensors())
        model.exporter.describe(folder, chat)
    except OSError as error:
        raise RunError(f"Could not write the model of step {weights.step} in {folder.parent}: {error}.") from error


@contextlib.contextmanager
def temporary_export(export: Export, ranks: Ranks) -> Iterator[str]:
    """A model folder under TMPDIR, which the first rank of each node writes."""
    first_of_node = ranks.rank - int(os.environ.get("LOCAL_RANK", 0)) if ranks.size > 1 else 0
    with interruptible(), tempfile.TemporaryDirectory(prefix="erl-model-") as folder:
        if ranks.rank == first_of_node:
            export_checkpoint(export, Path(folder))
        yield ranks.gather(folder)[first_of_node]
