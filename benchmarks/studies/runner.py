"""Runs many small trainings side by side, one core each, and draws their curves. Finished runs are not repeated."""

import concurrent.futures
import contextlib
import functools
import itertools
import logging
import multiprocessing
import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

os.environ.setdefault("OMP_NUM_THREADS", "1")

import erl
import erl.training.run  # before forking, so that each worker need not import torch
from erl.runs.history import read_metrics
from erl.system.hardware import cores

ROOT = Path("runs/studies")
IMAGES = Path(__file__).resolve().parents[2] / "docs" / "images"
WORKERS = int(os.environ.get("WORKERS") or cores())


@dataclass(frozen=True)
class Point:
    """An evaluation, and what training had cost by then."""

    step: int
    tokens: int  # sampled + trained, as in the report
    seconds: float  # of one core, in training steps
    success: float


def curve(job):
    name, recipe, overrides = job
    folder = ROOT / name
    if not (folder / "finished").exists():
        config = erl.load_config(
            recipe, [f"run={{dir: '{folder}', checkpoint_every: 0, episodes_every: 0}}", *overrides]
        )
        logging.getLogger("erl").setLevel(logging.ERROR)
        # Steps are timed in CPU seconds, so that other work on the machine counts against no method.
        clock = mock.patch("erl.training.step.metrics.time", SimpleNamespace(perf_counter=time.process_time))
        with clock, open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
            erl.train(config)
        for weights in ("checkpoints", "model"):
            shutil.rmtree(folder / weights)
        (folder / "finished").touch()
    metrics = read_metrics(folder)
    tokens = itertools.accumulate(step.get("tokens/sampled", 0) + step.get("tokens/trained", 0) for step in metrics)
    seconds = itertools.accumulate(step.get("time/step", 0) for step in metrics)
    costs = zip(metrics, tokens, seconds, strict=True)
    return [Point(step["step"], *cost, step["eval/success"]) for step, *cost in costs if "eval/success" in step]


@functools.cache
def workers():
    return concurrent.futures.ProcessPoolExecutor(WORKERS, multiprocessing.get_context("fork"))


def in_parallel(function, items):
    return list(workers().map(function, items))


def curves(jobs):
    """From {key: (name, recipe, overrides)} to {key: points}."""
    return dict(zip(jobs, in_parallel(curve, jobs.values()), strict=True))


def table(header, rows):
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def plot(name, panels, log=False):
    """`panels` is {(title, field of Point): {method: [each seed's points]}}."""
    import matplotlib.pyplot as plt

    labels = {"step": "steps", "tokens": "tokens sampled + trained", "seconds": "seconds of one core"}
    figure, axes = plt.subplots(1, len(panels), figsize=(4.2 * len(panels) + 1, 3.2), sharey=True, squeeze=False)
    for axis, ((title, field), methods) in zip(axes[0], panels.items(), strict=True):
        for index, (method, seeds) in enumerate(methods.items()):
            for number, points in enumerate(seeds):
                xs, ys = zip(*((getattr(each, field), each.success) for each in points[log:]), strict=True)
                axis.plot(xs, ys, color=f"C{index}", alpha=0.75, linewidth=1.2, label=None if number else method)
        axis.set(title=title, xlabel=labels[field], ylim=(0, 1), xscale="log" if log else "linear")
        axis.spines[["top", "right"]].set_visible(False)
    axes[0][0].set_ylabel("held-out success, first attempt")
    axes[0][-1].legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    figure.tight_layout()
    figure.savefig(IMAGES / f"{name}.png", dpi=100)
