"""`erl-train geoquery` beside tuned GRPO that is given the same glossary, and beside `reflection=auto`."""

import argparse
import json
import math
import random
import statistics

from runner import ROOT, curves, table

import erl
from erl.envs.catalog import open_suites
from erl.evaluation.statistics import difference
from erl.runs.history import EVALUATIONS, read_episodes
from erl.tasks.downloads import GEOQUERY, default_folder

GRPO = (
    "algorithm.name=rl",
    "env.options.glossary_in_prompt=true",
    "train={steps: 70, task_order: shuffled}",  # which take about the recipe's time
    "eval.every=70",
)
HELD_BACK = 120  # training questions that join the 48 of `dev` in tuning


def job(data, method, seed, *settings):
    return (
        f"geoquery/{method}-{seed}",
        "geoquery",
        [f"env.train={data}", f"seed={seed}", "run.episodes_every=1", *settings],
    )


def recipe_runs(data, seeds):
    return curves({seed: job(data, "recipe", seed) for seed in seeds})


def grpo_runs(data, seeds):
    return curves({seed: job(data, "grpo", seed, *GRPO) for seed in seeds})


def outcomes(method, seed, step):
    episodes = read_episodes(ROOT / "geoquery" / f"{method}-{seed}", step, EVALUATIONS)
    return [episode["first"]["success"] for episode in episodes]


def race(arguments):
    """The last row pairs the questions over all seeds."""
    runs = {"recipe": recipe_runs(arguments.data, arguments.seeds), "grpo": grpo_runs(arguments.data, arguments.seeds)}

    def gain(seeds):
        sides = ([outcomes(method, seed, runs[method][seed][-1].step) for seed in seeds] for method in runs)
        found = difference(*(list(zip(*side, strict=True)) for side in sides))
        return f"{100 * found.mean:+.1f} ({100 * found.low:+.1f} to {100 * found.high:+.1f})"

    def cell(start, *points):
        return f"{start.success:.1%} to {points[-1].success:.1%}, {points[-1].step} steps, {points[-1].seconds:.0f} s"

    rows = [[seed, *(cell(*side[seed]) for side in runs.values()), gain([seed])] for seed in arguments.seeds]
    table(["seed", *runs, "paired gain, in points"], [*rows, ["all", "", "", gain(arguments.seeds)]])


def auto(arguments):
    """Until it has GRPO's final score."""
    goals = {seed: points[-1] for seed, points in grpo_runs(arguments.data, arguments.seeds).items()}
    settings = ("algorithm.reflection=auto", "eval.every=14")
    runs = curves(
        {seed: job(arguments.data, "auto", seed, *settings, f"eval.stop_at={goals[seed].success}") for seed in goals}
    )
    ends = {seed: points[-1] for seed, points in runs.items()}
    ratios = {
        seed: end.seconds / goals[seed].seconds if end.success >= goals[seed].success else math.inf
        for seed, end in ends.items()
    }
    rows = [
        [seed, f"{goals[seed].success:.1%}", f"{end.success:.1%}", end.step, f"{ratios[seed]:.2f}"]
        for seed, end in ends.items()
    ]
    median = ["median", "", "", "", f"{statistics.median(ratios.values()):.2f}"]
    table(["seed", "GRPO", "auto", "steps", "seconds, against GRPO's"], [*rows, median])


def tune(arguments):
    """One trial, which sees no test question."""
    config = erl.load_config("geoquery", [f"env.train={arguments.data}", "env.options.eval_split=dev"])
    suite = open_suites(config.env, config.seed)["sql"]
    train, dev = ([task.data for task in suite.tasks(split)] for split in ("train", "eval"))
    random.Random(0).shuffle(train)
    folder = ROOT / "geoquery"
    folder.mkdir(parents=True, exist_ok=True)
    settings = [f"env.options.database={arguments.data}/{GEOQUERY['database']}"]
    for split, questions in {"train": train[HELD_BACK:], "eval": train[:HELD_BACK] + dev}.items():
        lines = (json.dumps({"question": each["question"], "query": each["query"]}) + "\n" for each in questions)
        (folder / f"{split}.jsonl").write_text("".join(lines))
        settings.append(f"env.{split}={folder}/{split}.jsonl")
    name = "".join(filter(str.isalnum, "".join(arguments.settings)))
    (points,) = curves({name: (f"geoquery/trial-{name}", "geoquery", [*settings, *arguments.settings])}).values()
    table(
        ["step", "seconds", "success"], [[each.step, f"{each.seconds:.0f}", f"{each.success:.1%}"] for each in points]
    )


def main():
    studies = {"race": race, "auto": auto, "tune": tune}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="for tune: a trial's changes to the recipe")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--data", default=default_folder("geoquery"), help="GeoQuery's folder")
    arguments = parser.parse_args()
    studies[arguments.study](arguments)


if __name__ == "__main__":
    main()
