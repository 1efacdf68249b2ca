"""Peak memory, against the plan and as a run grows.

`plan`: the memory plan against the measured peak. `soak`: memory and open files over 2,000 steps.
`update`: the update's peak with ten times the rows.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from workload import SMALL, hardware, train, workload

import erl
from erl.planning.preflight import read_for_training
from erl.runs.history import read_metrics


def plan(folder):
    """Two steps, so that the optimiser's state exists, each with a pass that is nearly full."""
    for index, model in enumerate((SMALL, "HuggingFaceTB/SmolLM2-360M-Instruct")):
        settings = workload(folder, model, (2, 8, 2), tasks=1, steps=2)
        settings += ["train.micro_batch_tokens=1024", "rollout.max_context_tokens=1024", "sampler.cache_gb=0.25"]
        planned = read_for_training(erl.load_config(None, settings), resuming=False).plan.peak / 2**30
        measured = train(folder / f"run-{index}", *settings)["peak_gb"]
        print(
            f"{model}: planned {planned:.2f} GB, measured {measured:.2f} GB, {planned / measured - 1:+.0%}", flush=True
        )


def update(folder):
    """SFT has no sampler, so its peak is the update's. The smaller step fills two passes."""
    rng = random.Random(0)
    texts = ["".join(rng.choices("0123456789", k=40)) for _ in range(100)]  # a token a digit
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": text[:6]}] for text in texts]
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    settings = ["frozenlake", "algorithm.name=sft", f"sft.data={folder}/chats.jsonl", "eval.every=0"]
    for rows in (10, 100):
        size = f"train={{steps: 1, tasks_per_step: {rows}, micro_batch_tokens: 320}}"
        ours = train(folder / f"run-{rows}", *settings, size, warm_up=0)
        print(f"{rows} rows, {ours['tokens/distinct']:.0f} tokens: {ours['peak_gb']:.2f} GB", flush=True)


def soak(folder):
    settings = [
        "demo",
        "train={steps: 2000, tasks_per_step: 2}",
        "eval={every: 200, stop_at: null}",
        "env.run_in=thread",
    ]
    command = [
        Path(sys.executable).with_name("erl-train"),
        *settings,
        "algorithm={kl: 0.01, memory: true}",
        f"run.dir={folder}/run",
    ]
    process, marks = psutil.Popen(command, stdout=subprocess.DEVNULL), [250, 500, 1000, 1500, 1950]
    while marks and process.poll() is None:
        time.sleep(1)
        if (step := len(read_metrics(folder / "run")) - 1) >= marks[0]:
            marks.pop(0)
            print(
                f"step {step}: {process.memory_info().rss / 2**20:.0f} MB, {process.num_fds()} open files", flush=True
            )
    sys.exit(process.wait())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["plan", "update", "soak"])
    what = parser.parse_args().what
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        {"plan": plan, "update": update, "soak": soak}[what](Path(scratch))
