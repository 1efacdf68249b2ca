"""What `algorithm.reflection=auto` costs: against recipes whose lesson pays, and against GRPO where none does."""

import argparse
import json
import math
import statistics
from pathlib import Path

from runner import ROOT, curves, table

import erl
from erl.config.load import read_yaml
from erl.runs.history import read_metrics

GOAL = 0.8
AUTO = "algorithm.reflection=auto"
EVALUATION = {"paint": ["eval={every: 2, tasks: 100}", "train.steps=100"], "helpdesk": ["train.steps=60"]}
WARM_UP = 5  # steps, after which the overhead is measured


def race(arguments):
    """To 80% on held-out tasks. The runs differ in that one setting."""
    recipe = arguments.study
    settings = [*EVALUATION[recipe], f"eval.stop_at={GOAL}"]
    methods = {"recipe": [], "auto": [AUTO]}
    runs = curves(
        {
            (method, seed): (f"auto/{recipe}-{method}-{seed}", recipe, [f"seed={seed}", *settings, *own])
            for seed in arguments.seeds
            for method, own in methods.items()
        }
    )
    rows = []
    for method in methods:
        ends = [runs[method, seed][-1] for seed in arguments.seeds]
        row = [method]
        for field in ("step", "tokens", "seconds"):
            costs = [getattr(end, field) if end.success >= GOAL else math.inf for end in ends]
            row += [", ".join(f"{cost:.5g}" for cost in costs), f"{statistics.median(costs):.5g}"]
        rows.append(row)
    table([recipe, "steps", "median", "tokens", "median", "seconds", "median"], rows)


def overhead(arguments):
    """The demo's model on Paint with lessons that say nothing, and a short row, which GRPO can learn alone.

    Its rate is so low that every method samples from much the same policy throughout.
    """
    ROOT.mkdir(parents=True, exist_ok=True)
    prompts = ROOT / "empty_lessons.yaml"
    bare = read_yaml(Path(erl.__file__).parent / "experience" / "bare_prompts.yaml")
    prompts.write_text(json.dumps(bare | {"lesson": "{{ system }}", "next_turn": "{{ observation }}"}))
    settings = [
        f"algorithm.prompts={prompts}",
        "env={max_turns: 2, options: {length: 2}}",
        "train={steps: 100, learning_rate: 1.0e-7}",
        "eval={every: 100, tasks: 4, stop_at: null}",
    ]
    methods = {"GRPO": "algorithm.name=rl", "auto": AUTO, "paper": "algorithm.reflection=model"}
    jobs = {
        (method, seed): (f"auto/overhead-{method}-{seed}", "demo", [f"seed={seed}", *settings, own])
        for seed in arguments.seeds
        for method, own in methods.items()
    }
    curves(jobs)

    def spent(method, seed, keys):
        steps = read_metrics(ROOT / jobs[method, seed][0])
        return sum(step[key] for step in steps if step["step"] > WARM_UP for key in keys)

    def ratios(method, *keys):
        return ", ".join(f"{spent(method, seed, keys) / spent('GRPO', seed, keys):.2f}" for seed in arguments.seeds)

    rows = [[each, ratios(each, "tokens/sampled", "tokens/trained"), ratios(each, "time/step")] for each in methods]
    table([f"after step {WARM_UP}", "tokens, against GRPO's", "seconds, against GRPO's"], rows[1:])


def main():
    studies = {"paint": race, "helpdesk": race, "overhead": overhead}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("seeds", nargs="*", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    studies[arguments.study](arguments)


if __name__ == "__main__":
    main()
