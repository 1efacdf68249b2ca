"""FrozenLake with hidden symbols: ERL against GRPO, from a small model taught to reflect on redrawn symbols."""

import argparse
import random
import statistics
from pathlib import Path

from runner import ROOT, curves, plot, table

import erl
from erl.demo.warm_start import Student, save_tiny_model
from erl.envs.catalog import open_suites
from erl.envs.grids.boards import MOVES
from erl.planning.demo_architecture import ARCHITECTURE
from erl.sft.demonstrations import Demonstration, Exchange
from erl.system.files import build_once

SEEDS, TUNING_SEED, RATES = range(3), 3, (5e-4, 1.5e-3)
SYMBOLS, ROLES, TURNS = "ABCD", ("agent", "goal", "hole"), 4
WORDS = [*MOVES, *SYMBOLS, *(f"{role}={symbol}" for role in ROLES for symbol in SYMBOLS), "go", "reflect"]
WORDS += [*(f"{word}," for word in (*MOVES, *SYMBOLS)), *(f"{symbol}." for symbol in SYMBOLS)]
WORDS += ["moved", "onto", "lost", "changed", "won.", "lost."]  # the rest of the game's prose is unknown words to it
SETTINGS = [
    f"model.name={ROOT / 'frozenlake' / 'taught'}",
    f"env={{name: frozenlake, max_turns: {TURNS}}}",
    f"env.options={{min_side: 3, max_side: 3, max_moves: {TURNS}, train_tasks: 1500}}",
    "rollout.max_reflection_tokens=4",
    f"algorithm.prompts={Path(__file__).with_name('lake_prompts.yaml')}",
    "eval={every: 50, samples: 2, stop_at: null}",
]
METHODS = {
    "ERL": ["train.steps=400"],
    "GRPO": ["train={steps: 400, guard: false}", "algorithm.name=rl", "rollout.group_size=10"],
}


def teach(folder):
    """Every example redraws which symbol plays which role, so the model learns no one assignment."""
    config, rng = erl.load_config("demo", [*SETTINGS, "model.name=demo"]), random.Random(0)
    (suite,) = open_suites(config.env, seed=1000).values()
    boards = suite.tasks("train")

    def example(kind):
        symbols, env = "".join(rng.sample(SYMBOLS, 4)), suite.make()
        lesson = " ".join(f"{role}={symbol}" for role, symbol in zip(ROLES, symbols, strict=False))
        start, exchanges = env.reset({**rng.choice(boards).data, "symbols": symbols}), []
        for _ in range(TURNS):
            move = env.expert()[0] if kind == "follow" else rng.choice(list(MOVES))
            exchanges.append(Exchange(move, (step := env.step(move)).observation))
            if step.done:
                break
        if kind == "reflect":
            return (
                example(kind)
                if step.success
                else Demonstration.of("", f"{start.observation} {step.feedback} reflect", [Exchange(lesson)])
            )
        system = f"{start.system} {lesson}" if kind == "follow" else start.system
        return Demonstration.of(system, start.observation, [*exchanges, Exchange("", trained=False)])

    save_tiny_model(folder, WORDS, ARCHITECTURE | {"num_hidden_layers": 3, "num_attention_heads": 4}, seed=0)
    student = Student(folder)
    for steps, rate in [(400, 3e-3)] * 5 + [(300, 7e-4)]:
        student.study(lambda: [example(kind) for kind in ["follow"] * 24 + ["reflect"] * 7 + ["explore"]], steps, rate)
        scores = {kind: student.fidelity([example(kind) for _ in range(200)]) for kind in ("reflect", "follow")}
        print(
            f"step {student.steps}: names the roles {scores['reflect']:.0%}, follows {scores['follow']:.0%}",
            flush=True,
        )
    student.save()


def job(method, rate, seed):
    return (
        f"frozenlake/{method}-{rate}-{seed}",
        "demo",
        [*SETTINGS, *METHODS[method], f"seed={seed}", f"train.learning_rate={rate}"],
    )


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    build_once(ROOT / "frozenlake" / "taught", teach)
    print(erl.evaluate(erl.load_config("demo", [*SETTINGS, "eval.samples=4"]), probe=True)["probe/verdict"])
    tried = curves({(method, rate): job(method, rate, TUNING_SEED) for method in METHODS for rate in RATES})
    area = {key: statistics.fmean(point.success for point in points) for key, points in tried.items()}
    table(
        ["mean success when tuning", *map(str, RATES)],
        [[m, *(f"{area[m, rate]:.0%}" for rate in RATES)] for m in METHODS],
    )
    rates = {method: max(RATES, key=lambda rate, method=method: area[method, rate]) for method in METHODS}
    runs = curves({(method, seed): job(method, rates[method], seed) for method in METHODS for seed in SEEDS})
    results = {method: [runs[method, seed] for seed in SEEDS] for method in METHODS}
    rows = [
        [
            method,
            rates[method],
            *(", ".join(f"{points[index].success:.0%}" for points in seeds) for index in (0, 2, -1)),
            f"{statistics.fmean(points[-1].tokens for points in seeds) / 1000:.0f}",
            f"{statistics.fmean(points[-1].seconds for points in seeds):.0f}",
        ]
        for method, seeds in results.items()
    ]
    table(["method", "rate", "before", "step 100", "step 400", "thousand tokens", "seconds"], rows)
    plot("frozenlake", {("FrozenLake, three seeds", field): results for field in ("tokens", "seconds")})


if __name__ == "__main__":
    main()
