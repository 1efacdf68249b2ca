"""Training and evaluating from Python."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from erl.config.schema import Config
from erl.errors import InputError
from erl.planning.fingerprints import given_objects
from erl.planning.object_digests import changes_overlooked
from erl.planning.preflight import read_for_comparison, read_for_evaluation, read_for_training
from erl.system.processes.launch import is_first_rank, launched
from erl.system.progress import report_progress
from erl.system.secrets import redacting
from erl.terminal.messages import showing_log
from erl.terminal.screen import open_screen


def train(config: Config) -> Path:
    """Train, or resume the run in `run.dir`, and return that folder.

    A run that is resumed keeps its stored settings, but for the keys that you gave to `load_config` or changed since.
    It runs in this process. For several ranks, start the script with torchrun or `accelerate launch`.
    """
    with _job(config):
        inputs = read_for_training(_in_this_process(config))
        report_progress("loading PyTorch")
        from erl.training import run

        run.train(inputs)
    return Path(config.run.dir)


def evaluate(config: Config, *, probe: bool = False, against: str | Path | None = None) -> dict[str, Any]:
    """Score `model.name` on `env.eval`: of a run folder, its newest weights. Returns what `erl-eval --json` prints.

    `against` is another model to compare it with, task by task.
    """
    with _job(config):
        inputs = read_for_evaluation(_in_this_process(config))
        old = None if against is None else read_for_comparison(inputs, str(against))
        report_progress("loading PyTorch")
        from erl import jobs

        return jobs.evaluate(inputs, probe, old)


@contextlib.contextmanager
def _job(config: Config) -> Iterator[None]:
    """It shows what a command would, but leaves the log to a program that has set up logging."""
    log = contextlib.nullcontext() if logging.getLogger("erl").hasHandlers() else showing_log()
    objects = [given.code for given in given_objects(config)]
    with redacting(), log, open_screen(status=is_first_rank()), changes_overlooked(objects):
        yield


def _in_this_process(config: Config) -> Config:
    if launched():
        return config
    if config.train.ranks not in ("auto", 1):
        raise InputError("train.ranks is for the commands. To give a script ranks, start it with torchrun.")
    return dataclasses.replace(config, train=dataclasses.replace(config.train, ranks=1))
