"""SmolLM2-135M on TextWorld: held-out success before training, after SFT, and after RL."""

import argparse
import time

from runner import ROOT, table

import erl
from erl.runs.history import read_metrics

SETTINGS = [
    "env={max_turns: 3, options: {games: [w2-o3-q2], train_tasks: 72, eval_tasks: 40}}",
    "rollout={group_size: 6, max_turn_tokens: 12}",
    "sft={demonstrations: 32, steps: 12, batch_size: 8, learning_rate: 1.0e-4}",
    "algorithm={name: rl, kl: 0}",
    "train={steps: 10, tasks_per_step: 4, learning_rate: 1.0e-5}",
    "eval={every: 10, samples: 4}",
    f"run={{dir: {ROOT / 'textworld'}, checkpoint_every: 5, keep_checkpoints: 1}}",
]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    started, config = time.perf_counter(), erl.load_config("textworld", SETTINGS)
    before = erl.evaluate(config)
    print(before, flush=True)
    metrics = read_metrics(erl.train(config))
    rows = [
        [stage, f"{each['eval/success']:.1%}", f"{each['eval/success_low']:.1%} to {each['eval/success_high']:.1%}"]
        for stage, each in (("untrained", before), ("after SFT", metrics[0]), ("after RL", metrics[-1]))
    ]
    table(["model", "held-out success", "95% interval"], rows)
    print(f"\n{(time.perf_counter() - started) / 60:.0f} minutes")


if __name__ == "__main__":
    main()
