"""Steps to 80% on a four-turn task, with a reward for every right turn against one for a whole right episode."""

import argparse
import itertools
import json
import random
from pathlib import Path

from echo import ANSWERS
from runner import ROOT, curves, table

from erl.demo.warm_start import save_tiny_model
from erl.planning.demo_architecture import ARCHITECTURE
from erl.system.files import build_once

SEEDS, ESTIMATORS, TURNS, STEPS, GOAL = range(3), ("grpo", "ppo"), 4, 300, 0.8
FOLDER = ROOT / "density" / "start"


def prepare(folder):
    save_tiny_model(folder, [*ANSWERS, *ANSWERS.values()], ARCHITECTURE, seed=0)
    rows = [json.dumps({"words": words}) for words in itertools.product(ANSWERS, repeat=TURNS)]
    random.Random(0).shuffle(rows)
    (folder / "eval.jsonl").write_text("\n".join(rows[:64]))
    (folder / "train.jsonl").write_text("\n".join(rows[64:]))


def job(estimator, dense, seed):
    settings = [
        f"seed={seed}",
        f"model.name={FOLDER}",
        f"env={{name: '{Path(__file__).with_name('echo.py')}:Echo', run_in: inline, options: {{dense: {dense}}}}}",
        f"env={{train: {FOLDER}/train.jsonl, eval: {FOLDER}/eval.jsonl}}",
        f"algorithm={{name: rl, estimator: {estimator}}}",
        "rollout.group_size=10",
        f"train={{steps: {STEPS}, guard: false}}",  # a sparse reward may give no gradient for long
        f"eval={{every: 5, stop_at: {GOAL}}}",
    ]
    return f"density/{estimator}-{dense}-{seed}", "demo", settings


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    build_once(FOLDER, prepare)
    runs = curves({key: job(*key) for key in itertools.product(ESTIMATORS, (True, False), SEEDS)})

    def steps(estimator, dense):
        ends = [runs[estimator, dense, seed][-1] for seed in SEEDS]
        return ", ".join(str(end.step) if end.success >= GOAL else "-" for end in ends)

    table(["estimator", "dense", "sparse"], [[name, steps(name, True), steps(name, False)] for name in ESTIMATORS])


if __name__ == "__main__":
    main()
