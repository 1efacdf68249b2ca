import json
import logging
import subprocess
import sys

import pytest

import erl
from erl.report.analysis.runs import load_runs, state_of
from erl.runs.endings import Tally, ending_after
from erl.runs.history import check_run, read_metrics
from tests import made, needs, tiny

SETTINGS = ["algorithm.name=rl", "env.options.dense=true", "train.steps=9", "eval={every: 8, samples: 1, tasks: 2}"]

# Only rank 0's clock says that the time is spent.
TWO_RANKS = """
import json, multiprocessing, os, sys, torch
import erl, erl.training.run
from erl.learning.zero import import_deepspeed
from erl.system.processes.launch import RENDEZVOUS
from erl.training.step.trainer import Trainer

step = Trainer.step


def timed(self, *arguments):
    result = step(self, *arguments)
    result.metrics["time/step"] = 0 if self.ranks.rank else 10
    return result


def train(rank):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0, RENDEZVOUS: sys.argv[2]}
    os.environ.update({name: str(value) for name, value in (place | meeting).items()})
    erl.train(erl.load_config(None, json.loads(sys.argv[1])))


Trainer.step = timed
import_deepspeed(torch.device("cpu"))
ranks = [multiprocessing.get_context("fork").Process(target=train, args=(rank,), daemon=True) for rank in (0, 1)]
for process in ranks:
    process.start()
for process in ranks:
    process.join(250)
assert [process.exitcode for process in ranks] == [0, 0]
"""


@pytest.fixture
def train(settings_for):
    return lambda *more, run="run": erl.train(erl.load_config(None, settings_for(*SETTINGS, *more, run=run)))


def ending(run):
    found = check_run(run)["ending"]
    return found["reason"], found["step"]


@pytest.mark.parametrize(
    ("scores", "ends"),
    [([0.5, 0.4], False), ([0.5, 0.4, 0.5], True), ([0.5, 0.4, 0.6, 0.5], False), ([0.1, 0.6, 0.2, 0.3], True)],
)
def test_patience_counts_evaluations_since_the_first_best(scores, ends):
    tally = Tally(scores=dict(enumerate(scores)))
    assert bool(ending_after(len(scores) - 1, tally, made.config("eval.patience=2"))) == ends


def test_tokens_count_through_a_resume_and_the_last_step_is_evaluated(train, caplog):
    unbroken = train("train.steps=3", run="unbroken")
    spent = sum(row["tokens/sampled"] + row["tokens/trained"] for row in read_metrics(unbroken)[1:])
    train(f"train.max_tokens={spent}", "train.steps=2")
    with caplog.at_level(logging.INFO, "erl"):
        run = train()
        assert f"The run has spent train.max_tokens={spent}, with {spent:,} by step 3." in caplog.text
        assert ending(run) == ending(train()) == ("tokens", 3)
        assert "Raise train.max_tokens to go on" in caplog.text
    assert "eval/success" in read_metrics(run)[-1]
    assert tiny.outcome(run)["weights"] == tiny.outcome(unbroken)["weights"]
    assert "train.max_tokens at step 3" in state_of(*load_runs([run])).why
    with pytest.raises(erl.InputError, match=r"Raise train\.max_tokens"):
        train(f"train.max_tokens={spent}", f"run.start_from={run}", run="branch")
    assert ending(train(f"train.max_tokens={spent + 1}")) == ("tokens", 4)


def test_patience_counts_through_a_resume(train):
    still = ["train.learning_rate=1e-12", "eval={every: 1, temperature: 0, patience: 3}"]
    assert ending(train(*still, "train.steps=2")) == ("steps", 2)
    assert ending(train(*still)) == ("patience", 3)
    assert ending(train(*still, "eval.patience=4")) == ("patience", 4)


def test_an_sft_stage_spends_no_budget(train):
    run = train("sft={steps: 2, demonstrations: 3}", "train.max_seconds=1e-9")
    assert (ending(run / "sft"), ending(run)) == (("steps", 2), ("seconds", 1))


@needs.package("deepspeed")
def test_two_ranks_go_by_one_clock(settings_for, tmp_path):
    off_policy = ["algorithm.loss=dppo", "train.updates_per_step=2", "algorithm.length_penalty=0.1"]
    settings = settings_for(*SETTINGS, *off_policy, "train.max_seconds=15")
    command = [sys.executable, "-c", TWO_RANKS, json.dumps(settings), tmp_path / "meeting"]
    result = subprocess.run(command, cwd=needs.ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-4000:]
    assert ending(tmp_path / "run") == ("seconds", 2)
    assert "eval/success" in read_metrics(tmp_path / "run")[-1]
