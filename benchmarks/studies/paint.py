"""Paint: what each method costs to reach 80% held-out success. Rates are tuned on seeds that are not reported."""

import argparse
import math
import statistics

from runner import curves, in_parallel, plot, table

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
VARIANTS = {
    "with memory": ["algorithm.memory=true", "algorithm.prompts=benchmarks/studies/memory_prompts.yaml"],
    "raw transcript": ["algorithm.reflection=transcript"],
    "plain retry": ["algorithm.reflection=none"],
    "no distillation": ["algorithm.weights.distill=0"],
    "no RL on reflection or retry": ["algorithm.weights={reflection: 0, second: 0}"],
    "first-attempt baseline": ["algorithm.retry_baseline=first"],
    "on-policy distillation": ["algorithm.weights.on_policy=1"],
    "leak guard": ["algorithm.leak_guard=true"],
}
VARIANT_STEPS = 200
BASELINE_STEPS = {2: 300, 4: 500, 6: 1000}


def job(label, overrides, length, rate, seed, steps=None):
    settings = [f"seed={seed}", f"env.options.length={length}", f"train.learning_rate={rate}"]
    settings += [f"train.steps={steps or BASELINE_STEPS[length]}", f"eval={{every: 10, tasks: 100, stop_at: {GOAL}}}"]
    settings += ["eval.samples=4"] if length == 2 else []  # it has only 16 held-out tasks
    return f"paint/{label.replace(' ', '-')}-L{length}-{rate}-{seed}", "demo", [*settings, *overrides]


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


def at_every_rate(erl_rate):
    """Two tuning seeds may choose badly, so the headline gives GRPO its best rate on the reported seeds too."""
    keys = [(method, rate) for method in ("ERL", "GRPO") for rate in RATES]
    runs = curves({(m, rate, s): job(m, METHODS[m], 6, rate, s) for m, rate in keys for s in SEEDS})
    seeds = {key: [runs[*key, seed] for seed in SEEDS] for key in keys}
    table(["L = 6", "rate", *COLUMNS], [[*key, *summary(seeds[key])] for key in keys])
    best = min(RATES, key=lambda rate: statistics.median(cost(points, "tokens") for points in seeds["GRPO", rate]))
    pair = {"ERL": seeds["ERL", erl_rate], "GRPO": seeds["GRPO", best]}
    plot("demo", {("Paint, five seeds", field): pair for field in ("tokens", "seconds")}, log=True)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    in_parallel(demo_model, [*SEEDS, *TUNING_SEEDS])
    rates = dict.fromkeys((2, 4), tune(4, METHODS))
    rates[6] = rates[4] | tune(6, ["ERL", "GRPO"])
    results = {}
    for length in (6, 4, 2):
        runs = curves({(m, s): job(m, METHODS[m], length, rates[length][m], s) for m in METHODS for s in SEEDS})
        results[length] = {method: [runs[method, seed] for seed in SEEDS] for method in METHODS}
        rows = [[method, rates[length][method], *summary(seeds)] for method, seeds in results[length].items()]
        table([f"L = {length}", "rate", *COLUMNS], rows)
    plot("paint", {(f"L = {length}", "tokens"): results[length] for length in (2, 4, 6)}, log=True)
    at_every_rate(rates[6]["ERL"])
    runs = curves({(v, s): job(v, VARIANTS[v], 6, rates[6]["ERL"], s, VARIANT_STEPS) for v in VARIANTS for s in SEEDS})
    rows = [[variant, *summary([runs[variant, seed] for seed in SEEDS])] for variant in VARIANTS]
    table(["ERL at L = 6", *COLUMNS], rows)


if __name__ == "__main__":
    main()
