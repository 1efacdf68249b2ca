"""A run's saved weights, and which of them a command gets. Nothing here writes to the run, so it may be going on.

They are its checkpoints, and its exports: model/, adapter/ and best/. run.json has the step and the listing of each.
"""

from __future__ import annotations

import logging
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from erl import migrations
from erl.errors import InputError
from erl.runs.checkpoints import Checkpoints, Damaged, read_checkpoint
from erl.runs.history import SFT_STAGE, Record, check_run, is_run, last_step, read_metrics
from erl.runs.ownership import WEIGHTS, Listing, checksum, file_names, is_as_written
from erl.runs.scores import best_is_comparable, success_by_step

log = logging.getLogger(__name__)

MODEL = "model"
ADAPTER = "adapter"
BEST = "best"

Wanted = int | Literal["best"] | None  # None: the newest


@dataclass(frozen=True)
class Weights:
    run: Path
    step: int
    folder: Path
    is_checkpoint: bool  # otherwise it is a model folder


def whole_export(run: Path, facts: Record, name: str) -> Record | None:
    """Its entry in run.json, if every file is there and the weights are those that were written."""
    folder = run / name
    entry = migrations.exports_of(facts).get(name)
    if entry is None or entry["step"] is None or not folder.is_dir():
        return None
    if not all((folder / file).is_file() for file in entry["files"]):
        return None
    weights = [file for file in entry["files"] if file.endswith(WEIGHTS)]
    return entry if all(is_as_written(folder, file, entry["files"]) for file in weights) else None


def exported_step(run: Path) -> int | None:
    """The step of the run's last export, if model/ still holds that."""
    facts = check_run(run) if is_run(run) else {}
    model = whole_export(run, facts, MODEL)
    return model["step"] if model is not None and model["step"] == facts.get("exported_step") else None


def our_files(run: Path, facts: Record, name: str, coming: Collection[str]) -> Listing:
    """What we wrote there last time. `coming` is what we are about to write."""
    entry = migrations.exports_of(facts).get(name)
    if entry is None:
        return {}
    if entry["files"]:
        return entry["files"]
    files = migrations.ours_if_unlisted(file_names(run / name), coming)
    return {file: checksum(run / name / file) for file in files}


def copy_export(source: Path, target: Path) -> None:
    """Without what the user has added to it, where that is known."""
    entry = check_run(source.parent).get("exports", {}).get(source.name)
    for file in file_names(source):
        if entry is None or file in entry["files"]:
            (target / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / file, target / file)


def choose_weights(run: Path, wanted: Wanted, *, checkpoint_first: bool = False) -> Weights:
    """Says which they are, unless they are model/ of a run that has gone no further."""
    facts = check_run(run)
    saved = _saved_weights(run, facts)
    if checkpoint_first:
        saved.sort(key=lambda each: (each.step, each.is_checkpoint), reverse=True)
    if wanted == "best":
        return _best(run, saved, facts, read_metrics(run))
    weights = next(_whole([each for each in saved if wanted in (None, each.step)], facts), None)
    if weights is None:
        raise InputError(_missing(run, wanted, saved))
    reached = last_step(run)
    if wanted is None and weights.step < reached:
        log.warning(f"{run} has reached step {reached}, but its newest saved weights are those of step {weights.step}.")
    if wanted is not None or weights.folder != run / MODEL:
        _announce(weights)
    return weights


def _saved_weights(run: Path, facts: Record) -> list[Weights]:
    """Newest first, and a model folder before a checkpoint of the same step. Some may be damaged."""
    steps = {name: entry["step"] for name, entry in migrations.exports_of(facts).items()}
    names = [name for name in (MODEL, BEST) if steps.get(name) is not None and (run / name).is_dir()]
    models = [Weights(run, steps[name], run / name, is_checkpoint=False) for name in names]
    folders = Checkpoints(run).folders()
    checkpoints = [Weights(run, step, folder, is_checkpoint=True) for step, folder in folders.items()]
    return sorted(models + checkpoints, key=lambda each: each.step, reverse=True)


def _whole(candidates: list[Weights], facts: Record) -> Iterator[Weights]:
    for weights in candidates:
        try:
            if weights.is_checkpoint:
                read_checkpoint(weights.folder)
            elif whole_export(weights.run, facts, weights.folder.name) is None:
                raise Damaged(f"{weights.folder} does not hold what erl wrote there")
        except Damaged as problem:
            log.warning(f"{problem}, so it is passed over.")
        else:
            yield weights


def _best(run: Path, saved: list[Weights], facts: Record, metrics: list[Record]) -> Weights:
    """best/, or else the weights of the first step with the highest `eval/success` on the latest evaluation's tasks."""
    scores = success_by_step(metrics)
    top = max(scores, key=scores.__getitem__, default=None)
    kept = [each for each in saved if each.folder == run / BEST and best_is_comparable(facts["exports"][BEST], metrics)]
    of_top = [each for each in saved if each.step == top and each not in kept]
    kept_is_top = bool(kept) and (top is None or facts["exports"][BEST]["success"] >= scores[top])
    weights = next(_whole(kept + of_top if kept_is_top else of_top + kept, facts), None)
    if weights is None and top is None:
        raise InputError(f"--step best: {run} has no evaluation to choose by. It needs env.eval and eval.every.")
    if weights is None:
        raise InputError(f"--step best: that is step {top}. {_missing(run, top, saved)} run.keep_best=true keeps it.")
    if not kept_is_top and weights.step != top:
        log.warning(f"Step {top} scored higher than {weights.folder}, but its weights were not kept.")
    _announce(weights)
    return weights


def _announce(weights: Weights) -> None:
    log.info(f"Using the weights of step {weights.step}, from {weights.folder}.")


def _missing(run: Path, wanted: int | None, saved: list[Weights]) -> str:
    others = sorted({each.step for each in saved} - {wanted})
    if wanted is not None and others:
        return f"{run} has no whole weights of step {wanted}. Its saved steps: {', '.join(map(str, others))}."
    stage = f" Its SFT stage is the run folder {run / SFT_STAGE}." if is_run(run / SFT_STAGE) else ""
    return f"{run} has no saved weights{' that are whole' if saved else ' yet'}.{stage}"
