"""Run by test_faults.py: `erl-train` again and again, killed each time. It forks, to pay for the imports once."""

import os
import random
import signal
import sys
import time
from pathlib import Path

import transformers.models.llama.modeling_llama  # noqa: F401

import erl.jobs  # noqa: F401
from erl.cli.train import main
from erl.runs.reading import read_metrics

run, arguments, rng = Path(sys.argv[1]), sys.argv[2:], random.Random(0)


def start():
    if (child := os.fork()) == 0:
        os._exit(main(arguments))
    return child


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.0005)


def saving():
    return any((run / "checkpoints").glob("*.partial"))


during_a_save = 0
for number in range(20):
    reached, child = len(read_metrics(run)), start()
    if number % 4 == 0:  # while starting up
        time.sleep(rng.uniform(0, 0.3))
    else:
        wait_for(lambda: len(read_metrics(run)) > reached)  # noqa: B023
        wait_for(saving) if number % 2 else time.sleep(rng.uniform(0, 0.1))
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL, "it ended by itself"
    during_a_save += number % 2 and saving()
assert os.waitpid(start(), 0)[1] == 0
print(f"kills during a save: {during_a_save}")
