"""Sampled tokens to 80% on the hard tasks under each `train.task_order`, where nine tasks in ten are always won."""

import argparse
import itertools
import json
import statistics
from pathlib import Path

from echo import ANSWERS
from runner import ROOT, curves, table

from erl.demo.warm_start import save_tiny_model
from erl.planning.demo_architecture import ARCHITECTURE
from erl.runs.history import read_metrics
from erl.system.files import build_once

SEEDS = range(3)
ORDERS = ("shuffled", "adaptive")
TURNS = (2, 3)  # which give 160 and 640 tasks
GOAL = 0.8
FOLDER = ROOT / "order" / "start"


def prepare(folder):
    """A task that is always won takes as many tokens as a hard one."""
    save_tiny_model(folder, [*ANSWERS, *ANSWERS.values()], ARCHITECTURE, seed=0)
    for turns in TURNS:
        hard = [{"words": words} for words in itertools.product(ANSWERS, repeat=turns)]
        gifts = [task | {"gift": number} for task in hard for number in range(1, 10)]
        for name, tasks in (("hard", hard), ("all", hard + gifts)):
            (folder / f"{name}-{turns}.jsonl").write_text("\n".join(map(json.dumps, tasks)))


def job(turns, order, seed):
    settings = [
        f"seed={seed}",
        f"model.name={FOLDER}",
        f"env={{name: '{Path(__file__).with_name('echo.py')}:Echo', run_in: inline, options: {{dense: true}}}}",
        f"env={{train: {FOLDER}/all-{turns}.jsonl, eval: {FOLDER}/hard-{turns}.jsonl}}",
        "algorithm.name=rl",
        f"train.task_order={order}",
        f"eval={{every: 10, samples: {256 // 4**turns}, stop_at: {GOAL}}}",
    ]
    return f"order/{turns}-{order}-{seed}", "demo", settings


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    build_once(FOLDER, prepare)
    jobs = {key: job(*key) for key in itertools.product(TURNS, ORDERS, SEEDS)}
    runs = curves(jobs)

    def thousands(key):
        sampled = sum(step.get("tokens/sampled", 0) for step in read_metrics(ROOT / jobs[key][0]))
        return sampled / 1000 if runs[key][-1].success >= GOAL else float("inf")

    rows = []
    for turns, order in itertools.product(TURNS, ORDERS):
        costs = [thousands((turns, order, seed)) for seed in SEEDS]
        by_seed = ", ".join(f"{cost:.1f}" for cost in costs)
        rows.append([10 * len(ANSWERS) ** turns, order, by_seed, f"{statistics.median(costs):.1f}"])
    table(["tasks", "order", "thousand sampled tokens, by seed", "median"], rows)


if __name__ == "__main__":
    main()
