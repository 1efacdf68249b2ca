"""What `rollout.max_staleness` saves where one task in eight has tools twenty times as slow.

python -m benchmarks waiting [--seconds 0.1] [key=value ...]

Trains twelve steps of ERL at a staleness of 0 and of 3. The model is tiny and random, so the time is that of waiting.
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import erl
from erl.demo.warm_start import save_tiny_model
from erl.runs.history import read_episodes, read_metrics

STEPS = 12
TASKS_PER_STEP = 16
TURNS = 3
ONE_IN = 8
SLOWER = 20
WORDS = ["go", "echo", "sun", "moon", "wrong", "a", "b", "c"]
SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}


class SlowTools(erl.Env):
    def reset(self, task: Mapping[str, Any]) -> erl.Start:
        self.seconds = task["seconds"]
        self.turns = 0
        return erl.Start(system="echo", observation="sun")

    def step(self, text: str) -> erl.Step:
        time.sleep(self.seconds)
        self.turns += 1
        done = self.turns == TURNS
        return erl.Step("moon", reward=float(done and "a" in text.split()), done=done, feedback="wrong")


def is_slow(number: int) -> bool:
    return number % ONE_IN == 0


def write_tasks(path: Path, seconds: float) -> None:
    """As many as the run trains. The trainer shuffles them."""
    tasks = range(STEPS * TASKS_PER_STEP)
    rows = [{"number": number, "seconds": seconds * (SLOWER if is_slow(number) else 1)} for number in tasks]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def train(folder: Path, staleness: int, overrides: list[str]) -> float:
    """Prints the run's line, and returns the seconds of its steps."""
    settings = [
        f"model={{name: '{folder}/model', dtype: float32}}",
        f"env={{name: '{__file__}:SlowTools', train: '{folder}/tasks.jsonl'}}",
        "rollout={max_turn_tokens: 4, max_reflection_tokens: 4, max_context_tokens: 256}",
        "algorithm.prompts=bare",
        f"train={{steps: {STEPS}, tasks_per_step: {TASKS_PER_STEP}, learning_rate: 1e-4}}",
        "eval.every=0",
        *overrides,
        f"rollout.max_staleness={staleness}",
        f"run.dir={folder}/staleness-{staleness}",
    ]
    with contextlib.redirect_stdout(sys.stderr):
        run = erl.train(erl.load_config(None, settings))
    steps = read_metrics(run)
    episodes = [episode for step in steps for episode in read_episodes(run, step["step"])]
    tasks = [int(episode["task"].removeprefix("train-")) for episode in episodes]
    seconds = sum(step["time/step"] for step in steps)
    print(
        f"max_staleness={staleness}: {seconds:.1f} s for {len(steps)} steps; "
        f"slow tasks are {statistics.fmean(map(is_slow, tasks)):.1%} of the episodes; "
        f"{sum(step['tokens/sampled'] for step in steps):,} tokens sampled; "
        f"mean lag {statistics.fmean(step.get('lag/mean', 0) for step in steps):.2f}, "
        f"largest {max(step.get('lag/max', 0) for step in steps)}"
    )
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.1, help="that a fast task's tool takes")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        save_tiny_model(folder / "model", WORDS, SHAPE, seed=0)
        write_tasks(folder / "tasks.jsonl", arguments.seconds)
        waiting = train(folder, 0, arguments.overrides)
        carrying = train(folder, 3, arguments.overrides)
    print(f"Carrying is {waiting / carrying:.2f} times as fast.")


if __name__ == "__main__":
    main()
