import os
import resource
import signal
import subprocess
import sys

import psutil
import pytest

import erl
from erl.runs.checkpoints import Checkpoints
from erl.runs.reading import read_metrics
from tests import needs, tiny
from tests.processes import wait_until

STEADY = ["env.options.dense=true", "sampler.deterministic=true"]


def start(*arguments, **options):
    return subprocess.Popen(
        tiny.command("erl-train", *arguments), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options
    )


def errors(process):
    text = process.communicate(timeout=120)[1]
    assert "Traceback" not in text, text
    return [line for line in text.splitlines() if line.startswith("error:")]


def test_twenty_kills_end_in_the_weights_and_metrics_of_an_unbroken_run(settings_for, tmp_path):
    settings = [
        *STEADY,
        "train={steps: 90, tasks_per_step: 2}",
        "run={checkpoint_every: 2, keep_checkpoints: 1}",
        "eval={every: 7, samples: 1}",
    ]
    command = [sys.executable, "-m", "tests.training.killing", tmp_path / "run", *settings_for(*settings)]
    result = subprocess.run(command, cwd=needs.ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    assert int(result.stdout.split()[-1]) >= 2
    unbroken = erl.train(erl.load_config(None, settings_for(*settings, run="unbroken")))
    assert tiny.outcome(tmp_path / "run") == tiny.outcome(unbroken)
    assert not list((tmp_path / "run").rglob("*.partial"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_stops(number, settings_for, tmp_path, monkeypatch):
    from erl.training.feeds import ExperienceFeed

    collect = ExperienceFeed.episodes
    with monkeypatch.context() as patch:
        patch.setattr(
            ExperienceFeed,
            "episodes",
            lambda self, step, memory: (step == 3 and os.kill(os.getpid(), number)) or collect(self, step, memory),
        )
        with pytest.raises(erl.RunError, match="Saved step 2 and stopped"):
            erl.train(erl.load_config(None, settings_for(*STEADY, "train.steps=4")))
    resumed, unbroken = (
        erl.train(erl.load_config(None, settings_for(*STEADY, "train.steps=4", run=run))) for run in ("run", "b")
    )
    assert tiny.outcome(resumed) == tiny.outcome(unbroken)


def test_an_evaluation_that_a_signal_cut_short_is_made_up_for(settings_for, monkeypatch):
    from erl.training.trainer import Trainer

    settings, step = [*STEADY, "eval={every: 2, samples: 1}"], Trainer.step
    with monkeypatch.context() as patch:
        patch.setattr(
            Trainer, "step", lambda self: (step(self), self.done == 2 and signal.raise_signal(signal.SIGTERM))[0]
        )
        with pytest.raises(erl.RunError, match="Saved step 2 and stopped"):
            erl.train(erl.load_config(None, settings_for(*settings)))
    resumed, unbroken = (erl.train(erl.load_config(None, settings_for(*settings, run=run))) for run in ("run", "b"))
    assert tiny.outcome(resumed) == tiny.outcome(unbroken)


@needs.package("deepspeed")
def test_our_own_ranks_save_on_sigterm_and_end_together_when_one_is_killed(settings_for, tmp_path):
    run, settings = (
        tmp_path / "run",
        settings_for(
            *STEADY, "train={ranks: 2, steps: 9999}", "run.checkpoint_every=0", "env={run_in: process, workers: 1}"
        ),
    )
    launcher = start(*settings)
    wait_until(lambda: len(read_metrics(run)) >= 2, launcher)
    launcher.terminate()
    (message,) = errors(launcher)
    saved = Checkpoints(run).latest().step
    assert (launcher.returncode, saved) == (1, read_metrics(run)[-1]["step"])
    assert f"Saved step {saved}" in message

    launcher = start(*settings)
    wait_until(lambda: len(read_metrics(run)) > saved, launcher)
    ranks, family = psutil.Process(launcher.pid).children(), psutil.Process(launcher.pid).children(recursive=True)
    assert (len(ranks), len(family)) == (2, 4)
    ranks[1].kill()
    (message,) = errors(launcher)
    assert "was killed by SIGKILL" in message
    wait_until(
        lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in family), seconds=20
    )
    assert (launcher.returncode, Checkpoints(run).latest().step) == (1, saved)


def test_a_killed_environment_worker_costs_nothing(settings_for, tmp_path):
    settings = [*STEADY, "env={run_in: process, workers: 1}", f"env.options.die_once={tmp_path}/died"]
    hit, spared = (erl.train(erl.load_config(None, settings_for(*settings, run=run))) for run in ("hit", "spared"))
    assert (tmp_path / "died").exists()
    assert tiny.outcome(hit) == tiny.outcome(spared)


def test_a_disk_that_really_refuses_the_checkpoint_gives_one_message(settings_for, tmp_path):
    run = erl.train(erl.load_config(None, settings_for("run.keep_checkpoints=1")))
    limit = (run / "checkpoints" / "step-000002" / "policy.safetensors").stat().st_size // 2
    process = start(
        *settings_for("run.keep_checkpoints=1", "train.steps=3"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    (message,) = errors(process)
    assert "Could not write the checkpoint of step 3" in message
    assert (process.returncode, Checkpoints(run).latest().step) == (1, 2)
