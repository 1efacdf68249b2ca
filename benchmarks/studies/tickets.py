"""BANKING77: `erl-train tickets` beside GRPO with the queues' names in its prompt."""

import argparse
import math
import statistics
from dataclasses import dataclass, replace
from pathlib import Path

from runner import ROOT, curves, plot, table

from erl.runs.history import read_metrics
from erl.tasks.downloads import default_folder

SEEDS, TUNING_SEED = range(3), 10
TUNING_STEPS = 24
EVALUATED = 200  # test messages
LAST_STEPS = 10  # over which the retries' success is averaged


@dataclass(frozen=True)
class Method:
    name: str
    overrides: tuple[str, ...]
    steps: int
    evaluations: int = 1

    def job(self, seed, data):
        files = f"env={{train: '{data}/train.csv', eval: '{data}/test.csv'}}"
        evaluation = f"eval={{every: {self.steps // self.evaluations}, tasks: {EVALUATED}}}"
        overrides = [files, f"seed={seed}", f"train.steps={self.steps}", evaluation, *self.overrides]
        return self.folder(seed), "tickets", overrides

    def folder(self, seed):
        return "-".join(["tickets/run", *self.name.replace(",", "").split(), str(self.steps), str(seed)])


def shape(rate, tasks, group):
    return f"train.learning_rate={rate}", f"train.tasks_per_step={tasks}", f"rollout.group_size={group}"


def ours(rate, tasks, group, updates=1):
    baseline = "first" if group == 1 else "group"
    overrides = (
        *shape(rate, tasks, group),
        f"algorithm.retry_baseline={baseline}",
        f"train={{minibatches: {updates}, updates_per_step: {updates}}}",
    )
    name = f"feedback alone, {rate}, {tasks} tasks by {group}"
    return Method(name if updates == 1 else f"{name}, in {updates} updates", overrides, TUNING_STEPS)


def grpo(rate, tasks, group, steps=2 * TUNING_STEPS, evaluations=1):
    """Its steps take half as long as ours, so a trial has twice as many. It starts too slowly for a falling rate."""
    overrides = (
        "algorithm.name=rl",
        "env.options.list_queues=true",
        "train={schedule: constant, warmup_steps: 0}",
        *shape(rate, tasks, group),
    )
    return Method(f"GRPO, {rate}, {tasks} tasks by {group}", overrides, steps, evaluations)


def instructed(method):
    """With the one of three system prompts under which the untrained model is right most often."""
    system = "Classify the bank customer's message. Answer with exactly one queue."
    overrides = (*method.overrides, f'env.options.system="{system}"')
    return replace(method, name=f"{method.name}, instructed", overrides=overrides)


TRIALS = (
    ours(1e-4, 16, 2),
    ours(2e-4, 16, 2),
    ours(2e-4, 16, 1),
    ours(2e-4, 16, 2, updates=2),
    grpo(3e-5, 8, 8),
    grpo(3e-5, 16, 4),
    grpo(6e-5, 8, 8),
    grpo(1.2e-4, 8, 8),
    instructed(grpo(3e-5, 8, 8)),
    instructed(grpo(6e-5, 8, 8)),
)

RECIPE = Method("feedback alone", (), steps=120, evaluations=6)
TUNED_GRPO = instructed(grpo(6e-5, 8, 8, steps=100, evaluations=2))  # the best of `tune`
SFT = Method("SFT on the labels", ("algorithm.name=sft",), steps=120, evaluations=2)
OWN_REFLECTIONS = Method(
    "own reflections",
    ("algorithm.reflection=model", "rollout.max_reflection_tokens=64", "train.schedule=constant"),
    steps=20,
)


def retry_success(method, seed):
    steps = read_metrics(ROOT / method.folder(seed))[-LAST_STEPS:]
    shares = [step["success/retry"] for step in steps if step.get("success/retry") is not None]
    return f"{statistics.fmean(shares):.0%}" if shares else ""


def report(seeds_of, data):
    """Runs {method: seeds}, prints a row for each method, and returns {method: each seed's points}."""
    found = curves({(method, seed): method.job(seed, data) for method, seeds in seeds_of.items() for seed in seeds})
    runs = {method: [found[method, seed] for seed in seeds] for method, seeds in seeds_of.items()}
    rows = [
        [
            method.name,
            method.steps,
            ", ".join(f"{points[-1].success:.1%}" for points in runs[method]),
            ", ".join(f"{points[-1].seconds:.0f}" for points in runs[method]),
            ", ".join(filter(None, (retry_success(method, seed) for seed in seeds))),
        ]
        for method, seeds in seeds_of.items()
    ]
    table(["method", "steps", "success", "seconds", "retries that succeed at the end"], rows)
    return runs


def tune(data):
    report(dict.fromkeys(TRIALS, (TUNING_SEED,)), data)


def seconds_to(success, points):
    """By the first evaluation that reaches it."""
    return next((point.seconds for point in points if point.success >= success), math.inf)


def recipe_until(success):
    """Scored every ten steps, and stopped there."""
    return replace(RECIPE, name=f"{RECIPE.name}, to {success}", overrides=(f"eval.stop_at={success}",), evaluations=12)


def race(data):
    runs = report({RECIPE: SEEDS, TUNED_GRPO: SEEDS, SFT: SEEDS[:1], OWN_REFLECTIONS: SEEDS[:1]}, data)
    finals = {seed: points[-1] for seed, points in zip(SEEDS, runs[TUNED_GRPO], strict=True)}
    until = curves({seed: recipe_until(final.success).job(seed, data) for seed, final in finals.items()})
    rows = []
    for seed, final in finals.items():
        seconds = seconds_to(final.success, until[seed])
        rows.append([seed, f"{final.success:.1%}", f"{seconds:.0f}", f"{seconds / final.seconds:.2f}"])
    table(["seed", "GRPO's final success", "our seconds to reach it", "share of GRPO's time"], rows)
    by_name = {method.name: points for method, points in runs.items()}
    plot("tickets", {("BANKING77, SmolLM2-135M", field): by_name for field in ("step", "seconds")})


def main():
    studies = {"tune": tune, "race": race}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--data", type=Path, default=default_folder("banking77"), help="has train.csv and test.csv")
    arguments = parser.parse_args()
    studies[arguments.study](arguments.data.resolve())


if __name__ == "__main__":
    main()
