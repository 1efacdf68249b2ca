"""Paint with fewer turns, where reward is easier to find: what the paper's ERL and others cost to reach 80%."""

import argparse
import math
import statistics

from runner import curves, in_parallel, table

from erl.demo.warm_start import demo_model

SEEDS, TUNING_SEEDS, RATES = range(5), (5, 6), (5e-4, 1e-3, 2e-3)
GOAL = 0.8
COLUMNS = ("steps, by seed", "median thousand tokens", "median seconds")
RL = ["algorithm.name=rl", "rollout.group_size=10"]
METHODS = {
    "ERL": [],
    "GRPO": RL,
    "RLOO": [*RL, "algorithm.estimator=rloo"],
    "PPO": [*RL, "algorithm.estimator=ppo"],
    "GiGPO": [*RL, "algorithm.estimator=gigpo"],
}
STEPS = {2: 300, 4: 500}


def job(label, overrides, length, rate, seed):
    settings = [f"seed={seed}", f"env.options.length={length}", f"train.learning_rate={rate}"]
    settings += [f"train.steps={STEPS[length]}", f"eval={{every: 10, tasks: 100, stop_at: {GOAL}}}"]
    settings += ["eval.samples=4"] if length == 2 else []  # it has only 16 held-out tasks
    return f"paint-lengths/{label}-L{length}-{rate}-{seed}", "demo", [*settings, *overrides]


def cost(points, field):
    return getattr(points[-1], field) if points[-1].success >= GOAL else math.inf


def summary(runs):
    def median(field, scale, form):
        value = statistics.median(cost(points, field) for points in runs)
        return "not reached" if value == math.inf else format(value / scale, form)

    steps = ", ".join("-" if cost(points, "step") == math.inf else str(points[-1].step) for points in runs)
    return steps, median("tokens", 1000, ".0f"), median("seconds", 1, ".1f")


def tune(length, methods):
    """The rate that reaches the goal on most tuning seeds, and then with the fewest tokens."""
    keys = [(method, rate, seed) for method in methods for rate in RATES for seed in TUNING_SEEDS]
    runs = curves({key: job(key[0], METHODS[key[0]], length, *key[1:]) for key in keys})

    def rank(method, rate):
        ends = [runs[method, rate, seed][-1] for seed in TUNING_SEEDS]
        return sum(end.success < GOAL for end in ends), sum(end.tokens for end in ends)

    rows = [
        [method, *(summary([runs[method, rate, seed] for seed in TUNING_SEEDS])[0] for rate in RATES)]
        for method in methods
    ]
    table([f"steps to the goal when tuning, L = {length}", *map(str, RATES)], rows)
    return {method: min(RATES, key=lambda rate, method=method: rank(method, rate)) for method in methods}


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    in_parallel(demo_model, [*SEEDS, *TUNING_SEEDS])
    rates = tune(4, METHODS)
    for length in STEPS:
        runs = curves({(m, s): job(m, METHODS[m], length, rates[m], s) for m in METHODS for s in SEEDS})
        rows = [[method, rates[method], *summary([runs[method, seed] for seed in SEEDS])] for method in METHODS]
        table([f"L = {length}", "rate", *COLUMNS], rows)


if __name__ == "__main__":
    main()
