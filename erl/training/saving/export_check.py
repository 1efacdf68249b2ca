"""What is exported is what was trained: loads a run's model/ as its user would, and compares it with the learner."""

from __future__ import annotations

import contextlib
import dataclasses
from pathlib import Path

import numpy as np
import torch

from erl.chat.loading import load_chat
from erl.config.schema import ModelConfig
from erl.errors import InputError, RunError
from erl.learning.learner import Learner, Setup
from erl.models.internals import plain_kernels
from erl.models.loading import checkpoint_stop_ids, load_model
from erl.planning.preflight import Inputs
from erl.runs.checkpoints import Checkpoints
from erl.runs.history import SFT_STAGE
from erl.runs.weights import MODEL
from erl.system.processes.ranks import Ranks
from erl.types import Sample

_TOKENS = 48
_TOLERANCE = 1e-3  # on the mean; rounding gives about 1e-6, and the learner may be on another kind of device


def check_export(inputs: Inputs, ranks: Ranks) -> float:
    """For a run that has ended. Returns the mean gap between the two models' log-probabilities of a row, in float32."""
    config = inputs.config
    run = Path(config.run.dir)
    chat = load_chat(inputs.model, config.model)
    ids = np.random.default_rng(0).integers(len(chat.tokenizer), size=min(_TOKENS, inputs.plan.context))
    row = Sample(tuple(ids.tolist()), np.arange(1, len(ids)), temperature=1.0)
    trained = _learner_logprobs(inputs, ranks, row)
    exported = ranks.on_first(lambda: _export_logprobs(run / MODEL, config.model, row, chat.stop_ids))
    gap = float(np.abs(trained - exported).mean())
    if not gap <= _TOLERANCE:
        raise _failure(f"its log-probabilities are {gap:.3g} from the learner's on average")
    return gap


def _learner_logprobs(inputs: Inputs, ranks: Ranks, row: Sample) -> np.ndarray:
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
