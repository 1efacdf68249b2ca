"""Paint at L = 6: what `erl-train paint` and tuned baselines cost to reach 80% held-out success."""

import argparse
import math
import statistics
from dataclasses import dataclass, replace

from runner import curves, in_parallel, plot, table

import erl
from erl.demo.warm_start import demo_model

SEEDS, TUNING_SEEDS, COLLAPSE_SEEDS = range(5), (10, 11, 12), range(10)
GOAL = 0.8
TURNS = 6
BUDGET = 400_000  # tokens of first attempts, after which a baseline has not reached the goal
RATE, TASKS, GROUP = "train.learning_rate", "train.tasks_per_step", "rollout.group_size"
COLUMNS = ("thousand tokens, by seed", "median", "median seconds")


@dataclass(frozen=True)
class Method:
    name: str
    recipe: str
    fixed: tuple[str, ...]
    settings: dict  # where the search starts, or where it ended
    choices: dict  # for each key, the other values to try
    checked_every: int  # tokens of first attempts between evaluations
    budget: int = BUDGET

    def job(self, seed, steps=None):
        """With `steps`, the run goes on past the goal."""
        first_attempts = self.settings[TASKS] * self.settings[GROUP] * TURNS
        every = max(1, self.checked_every // first_attempts)
        overrides = [f"seed={seed}", *self.fixed, *(f"{key}={value}" for key, value in self.settings.items())]
        overrides.append(f"train.steps={steps or every * math.ceil(self.budget / first_attempts / every)}")
        overrides.append(f"eval={{every: {every}, tasks: 100, stop_at: {'null' if steps else GOAL}}}")
        label = "-".join(map(str, [*self.name.split(), *self.settings.values(), steps or self.budget, seed]))
        return f"paint/{label}", self.recipe, overrides


def baseline(name, estimator, rate, own_keys):
    settings = {RATE: rate, TASKS: 8, GROUP: 10} | {key: values[0] for key, values in own_keys.items()}
    choices = own_keys | {RATE: (5e-4, 1e-3, 2e-3, 4e-3), TASKS: (4, 8, 16), GROUP: (5, 10, 20)}
    fixed = ("algorithm.name=rl", f"algorithm.estimator={estimator}", "train.guard=false")  # it may wait long for a win
    return Method(name, "demo", fixed, settings, choices, checked_every=4800)


OURS = Method(
    "paint",
    "paint",
    (),
    {RATE: 2e-3, TASKS: 8, GROUP: 2, "algorithm.retries": 3},
    {"algorithm.retries": (2, 3, 4), RATE: (5e-4, 1e-3, 2e-3, 4e-3), TASKS: (4, 8, 16), GROUP: (1, 2, 4)},
    checked_every=192,
    budget=6000,
)
BASELINES = (
    baseline("GiGPO", "gigpo", 2e-3, {"algorithm.turn_weight": (1.0, 3.0)}),
    baseline("GRPO", "grpo", 2e-3, {"algorithm.entropy_bonus": (0.0, 0.01)}),
)
PAPER = Method("ERL", "demo", (), {RATE: 2e-3, TASKS: 8, GROUP: 4}, {}, checked_every=384, budget=19_200)
CHAIN = ("algorithm={retry_per: task, retries: 3}",)
MECHANISMS = {
    "ERL as in the paper": (),
    "feedback alone": ("algorithm.reflection=feedback",),
    "a chain for each task": CHAIN,
    "a frozen reflector": ("algorithm.reflector=frozen",),
    "the teacher term": ("algorithm.weights.teacher=0.1",),
    "a chain and a bank": (*CHAIN, "algorithm.memory=bank"),
    "retry from the mistake": ("algorithm.retry_from=mistake",),
}
SWITCHES = {
    "first-attempt baseline": ("algorithm.retry_baseline=first",),
    "on-policy distillation": ("algorithm.weights.on_policy=1",),
}
CONTROLS = {
    "raw transcript": ("algorithm.reflection=transcript",),
    "plain retry": ("algorithm.reflection=none",),
    "no RL on reflection or retry": ("algorithm.weights={reflection: 0, second: 0}",),
    "no distillation": ("algorithm.weights.distill=0",),
}


def runs_of(method, seeds):
    return list(curves({seed: method.job(seed) for seed in seeds}).values())


def cost(points, field):
    return getattr(points[-1], field) if points[-1].success >= GOAL else math.inf


def median(runs, field):
    return statistics.median(cost(points, field) for points in runs)


def summary(runs):
    def shown(value):
        return "-" if value == math.inf else f"{value:.1f}"

    by_seed = ", ".join(shown(cost(points, "tokens") / 1000) for points in runs)
    return by_seed, shown(median(runs, "tokens") / 1000), shown(median(runs, "seconds"))


def price(method):
    """Median tokens times median seconds on the tuning seeds, and those tokens."""
    runs = runs_of(method, TUNING_SEEDS[:2])
    if min(cost(points, "tokens") for points in runs) < math.inf:  # or the third cannot change the median
        runs += runs_of(method, TUNING_SEEDS[2:])
    print(f"| {method.name} | {method.settings} | {' | '.join(summary(runs))} |", flush=True)
    return median(runs, "tokens") * median(runs, "seconds"), median(runs, "tokens")


def tuned(method, to_beat=math.inf):
    """One key at a time. Returns the best method, and its tokens.

    A trial is given up once its first attempts alone cost half as much again as the best trial, or as `to_beat`.
    """

    def capped(trial, tokens):
        return replace(trial, budget=int(min(method.budget, 1.5 * tokens, 1.5 * to_beat)))

    best, (lowest, tokens) = method, price(capped(method, math.inf))
    for key, values in method.choices.items():
        for value in (value for value in values if value != method.settings[key]):
            trial = replace(best, settings=best.settings | {key: value})
            if (priced := price(capped(trial, tokens)))[0] < lowest:
                best, (lowest, tokens) = trial, priced
    return best, tokens


def race():
    in_parallel(demo_model, [*SEEDS, *TUNING_SEEDS])
    tuned(OURS)  # the recipe, which is what runs below, was written from this table
    methods, to_beat = [recipe()], math.inf
    for method in BASELINES:
        best, tokens = tuned(method, to_beat)
        methods.append(best)
        to_beat = min(to_beat, tokens)
    runs = {method.name: runs_of(method, SEEDS) for method in methods}
    table(["method", "settings", *COLUMNS], [[m.name, m.settings, *summary(runs[m.name])] for m in methods])
    plot("demo", {("Paint, five seeds", field): runs for field in ("tokens", "seconds")}, log=True)


def recipe():
    config = erl.load_config("paint")
    settings = {RATE: config.train.learning_rate, TASKS: config.train.tasks_per_step, GROUP: config.rollout.group_size}
    return replace(OURS, name="recipe", settings=settings, budget=BUDGET)


def collapse():
    in_parallel(demo_model, COLLAPSE_SEEDS)
    reached = dict(zip(COLLAPSE_SEEDS, (run[-1].step for run in runs_of(recipe(), COLLAPSE_SEEDS)), strict=True))
    runs = curves({seed: recipe().job(seed, steps=5 * step) for seed, step in reached.items()})
    later = [[point.success for point in runs[seed] if point.step >= step] for seed, step in reached.items()]
    rows = [
        ["steps to 80%", *reached.values()],
        ["lowest success after that, %", *(round(100 * min(scores)) for scores in later)],
        ["success at five times the steps, %", *(round(100 * scores[-1]) for scores in later)],
    ]
    table(["seed", *map(str, reached)], rows)


def mechanisms():
    in_parallel(demo_model, SEEDS)
    changes = MECHANISMS | SWITCHES | CONTROLS
    methods = [replace(PAPER, name=name, fixed=fixed) for name, fixed in changes.items()]
    table(["change", *COLUMNS], ([method.name, *summary(runs_of(method, SEEDS))] for method in methods))


def main():
    studies = {"race": race, "collapse": collapse, "mechanisms": mechanisms}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    studies[parser.parse_args().study]()


if __name__ == "__main__":
    main()
