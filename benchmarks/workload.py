"""The fixed workloads of trl_baseline.py as an environment, and what the speed benchmarks share."""

import json
import os
import platform
import random
import statistics
import subprocess
import sys
import time
import zlib
from pathlib import Path

import erl
from erl.runs.history import read_metrics
from erl.system.hardware import cores, cpu_has_bfloat16, gpu_memory

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM_TOKENS, TASK_TOKENS, OBSERVATION_TOKENS = 256, 64, 40
WORKLOADS = {"single": (8, 1, 32), "multi": (4, 6, 8)}  # rollouts a task, turns, sampled tokens a turn


class Fixed(erl.Env):
    """Every observation differs, and so does every reward: no row can be merged with another, or skipped."""

    def __init__(self, turns, pause=0.0):
        self.turns, self.pause = turns, pause

    def reset(self, task):
        self.words, self.rng = task["words"], random.Random()
        return erl.Start(system=task["system"], observation=task["task"])

    def step(self, text):
        time.sleep(self.pause)
        self.turns -= 1
        reward = 0.0 if self.turns else zlib.crc32(text.encode()) / 2**33 + self.rng.random() / 2
        return erl.Step("".join(self.rng.choices(self.words, k=OBSERVATION_TOKENS)), reward, done=not self.turns)


def workload(folder, model, shape, tasks, steps):
    """Overrides that run a workload with default speed settings. Each word of its text is one token."""
    import transformers

    (group, turns, reply_tokens), rng = shape, random.Random(0)
    vocabulary = sorted(transformers.AutoTokenizer.from_pretrained(model).get_vocab())
    words = [f" {word[1:]}" for word in vocabulary if word[0] == "Ġ" and word[1:].isascii() and word[1:].isalpha()]
    system = "".join(rng.choices(words, k=SYSTEM_TOKENS))
    rows = [
        {"system": system, "task": "".join(rng.choices(words, k=TASK_TOKENS)), "words": rng.sample(words, 500)}
        for _ in range(tasks * steps)
    ]
    (folder / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "bare.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    return [
        f"model={{name: '{model}', chat_template: '{folder}/bare.jinja', history: sampled}}",
        f"env={{name: '{Path(__file__).resolve()}:Fixed', train: '{folder}/tasks.jsonl', max_turns: {turns}}}",
        f"env.options.turns={turns}",
        f"rollout={{group_size: {group}, temperature: 1, max_turn_tokens: {reply_tokens}, ignore_eos: true}}",
        "algorithm={name: rl, kl: 0}",
        f"train={{steps: {steps}, tasks_per_step: {tasks}, ranks: 1}}",
        "eval.every=0",
    ]


def measure(command):
    """A process's standard output, and its peak resident memory in GB."""
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(map(str, command))}")
    return output, usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def train(run, *arguments, warm_up=1, typical=statistics.median):
    """Run erl-train. Returns what is `typical` of each metric in the steps after the warm-up, and `peak_gb`."""
    _, resident = measure([Path(sys.executable).with_name("erl-train"), *arguments, f"run.dir={run}"])
    steps = [step for step in read_metrics(run) if step["step"] > warm_up]
    metrics = {
        key: typical(step[key] for step in steps)
        for key in steps[0]
        if all(step.get(key) is not None for step in steps)
    }
    return metrics | {"peak_gb": steps[-1]["memory/peak_gb"] if gpu_memory() else resident}


def hardware():
    if gpu_memory():
        return subprocess.check_output(
            ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], text=True
        ).splitlines()[0]
    info = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    name = next((line.partition(": ")[2] for line in info if line.startswith("model name")), platform.processor())
    return (
        f"{cores()} cores of {name}, {'with' if cpu_has_bfloat16() else 'no'} bfloat16, load {os.getloadavg()[0]:.1f}"
    )
