"""Run by test_faults.py: `erl-train` again and again, stopped each time in another stage and another way.

It forks, to pay for the imports once. The child says when it enters the chosen stage, and the stop comes a random
moment later. Prints the stops that hit, and the number of steps that the run came to.
"""

import fcntl
import itertools
import json
import os
import pty
import random
import select
import signal
import sys
import termios
import time
import traceback
from pathlib import Path

import transformers.models.llama.modeling_llama  # noqa: F401

import erl.training.run  # noqa: F401
from erl.cli.train import main
from erl.runs.checkpoints import Checkpoints
from erl.runs.history import read_metrics
from erl.terminal.screen import Screen

SIGNALS = {"kill": signal.SIGKILL, "term": signal.SIGTERM, "ctrl-c": signal.SIGINT, "scheduler": signal.SIGUSR1}
WAYS = ["term", "closed pipe", "fault", "dropped terminal", "ctrl-c", "outage", "scheduler"]
SFT_STAGES = ["loading the model", "updating", "recording", "saving", "writing model/"]
STAGES = ["collecting", "scoring", "updating", "evaluating", "recording", "saving", "starting the sampler"]
USERS_FILES = [
    "weights-best/model.safetensors",
    "weights-0a1b2c3d/model.safetensors",
    "weights-step1.safetensors",
    "notes.partial",
    "model.partial/config.json",
    "model/README.md",
    "best/card/README.md",
    "checkpoints/mine.partial",
    "checkpoints/step-000004/notes.txt",
    "episodes/step-7.jsonl",
    "evaluations/notes.partial",
    "sft/model/README.md",
]
CRASHED = 99
LEG = 2  # steps; also eval.every, so that where a start was going to end changes nothing

run = Path(sys.argv[1])
arguments = sys.argv[2:]
outage = run.with_name("outage")
log = run.with_name("log")
rng = random.Random(0)


def train(steps, stage, visit, way, output, entered, answer):
    """In the child."""
    note = Screen.note
    visits = itertools.count(1)

    def noting(self, name, *progress):
        note(self, name, *progress)
        if name == stage and next(visits) == visit:
            os.write(entered, b".")
            if way == "fault":
                raise MemoryError
            os.read(answer, 1)

    Screen.note = noting
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may be running under nohup
    os.setsid()
    os.dup2(output, 1)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    if way == "dropped terminal":
        os.dup2(output, 2)
        fcntl.ioctl(output, termios.TIOCSCTTY, 0)
    try:
        return main([*arguments, f"train.steps={steps}"])
    except BaseException:
        with log.open("a") as file:
            traceback.print_exc(file=file)
        return CRASHED


def start(steps, stage=None, visit=1, way=None):
    """The exit status, and whether the run came to that stage."""
    reader, output = pty.openpty() if way == "dropped terminal" else os.pipe()
    has_entered, entered = os.pipe()
    answer, answering = os.pipe()
    child = os.fork()
    if child == 0:
        os.close(reader)
        os._exit(train(steps, stage, visit, way, output, entered, answer))
    os.close(entered)
    while has_entered not in select.select([has_entered, reader], [], [])[0]:
        os.read(reader, 1 << 16)
    hit = bool(os.read(has_entered, 1))
    if hit and way == "outage":
        outage.touch()
    os.write(answering, b".")
    time.sleep(rng.uniform(0, 0.004))
    if hit and way in SIGNALS:
        os.kill(child, SIGNALS[way])
    if way in ("closed pipe", "dropped terminal"):
        os.close(reader)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if way not in ("closed pipe", "dropped terminal"):
        os.close(reader)
    for descriptor in (output, has_entered, answer, answering):
        os.close(descriptor)
    outage.unlink(missing_ok=True)
    return status, hit


def recorded(folder):
    return max((record["step"] for record in read_metrics(folder)), default=0)


def saved(folder):
    return max(Checkpoints(folder).folders(), default=0)


def stop(steps, stage, visit, way):
    status, hit = start(steps, stage, visit, way)
    said = f"{way} in {stage}: status {status}\n{log.read_text()}"
    assert "Traceback" not in said, said
    assert status in (0, 1, -SIGNALS.get(way, signal.SIGHUP)), said
    unsound = way == "kill" or (way == "fault" and stage in ("updating", "recording", "saving", "scoring"))
    for folder in () if unsound else (run, run / "sft"):
        assert saved(folder) == recorded(folder), said
    return [[stage, way]] if hit and status else []


def steps_ahead(count):
    return (saved(run) // LEG + count) * LEG


stop(5 * LEG, "updating", 1, "kill")
for name in USERS_FILES:
    (run / name).parent.mkdir(parents=True, exist_ok=True)
    (run / name).write_text(name)

hits = []
ways = itertools.cycle(WAYS)
for stage in SFT_STAGES:
    for way in ("kill", next(each for each in ways if each != "outage")):
        hits += stop(5 * LEG, stage, 1, way)
hits += stop(5 * LEG, "writing best/", 1, "kill")
for stage in STAGES * 2:
    for way in ("kill", next(ways)):
        visit = 1 if stage in ("starting the sampler", "saving") else rng.randint(1, 4)
        hits += stop(steps_ahead(4), stage, visit, way)
    if stage == STAGES[-1]:
        next(ways)  # so that each stage meets another way the second time
for way in ("kill", "kill", "term", "fault"):
    hits += stop(steps_ahead(1), "writing model/", 1, way)
steps = steps_ahead(1)
assert start(steps) == (0, False), log.read_text()
assert [name for name in USERS_FILES if (run / name).read_text() != name] == []
print(json.dumps({"hits": hits, "steps": steps}))
