import itertools
import json
import os
import resource
import signal
import subprocess
import sys

import psutil
import pytest

import erl
from erl.runs.checkpoints import Checkpoints
from erl.runs.history import check_run, read_metrics
from erl.system.files import PARTIAL
from tests import needs, tiny
from tests.processes import wait_until

STEADY = ["env.options.dense=true", "sampler.deterministic=true"]


OUTAGE = """
import os, runpy
class Echo(runpy.run_path({echo!r})["Echo"]):
    def step(self, text):
        if os.path.exists({when!r}):
            raise ConnectionError("the tool server is down")
        return super().step(text)
"""


def outage(folder, when):
    """Settings under which every step of the environment fails while the file `when` exists."""
    (folder / "outage.py").write_text(OUTAGE.format(echo=f"{needs.ROOT}/tests/echo.py", when=str(when)))
    return [f"env.name={folder}/outage.py:Echo", "env.max_error_share=0"]


def start(*arguments, **options):
    return subprocess.Popen(
        tiny.command("erl-train", *arguments), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options
    )


def errors(process):
    text = process.communicate(timeout=120)[1]
    assert "Traceback" not in text, text
    return [line for line in text.splitlines() if line.startswith("error:")]


def test_stops_of_every_kind_in_every_stage_spare_a_users_files_and_end_in_the_unbroken_run(settings_for, tmp_path):
    chat = [{"role": "user", "content": "sun"}, {"role": "assistant", "content": "a"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    settings = [
        *STEADY,
        *outage(tmp_path, when=tmp_path / "outage"),
        f"sft={{steps: 12, batch_size: 2, data: {tmp_path}/chats.jsonl}}",
        "train={tasks_per_step: 2, updates_per_step: 2}",
        "run={checkpoint_every: 3, keep_checkpoints: 1, keep_best: true}",
        "eval={every: 2, samples: 1}",
    ]
    run = tmp_path / "run"
    command = [sys.executable, "-m", "tests.training.stopping", run, *settings_for(*settings)]
    result = subprocess.run(command, cwd=needs.ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    done = json.loads(result.stdout)
    assert len({stage for stage, _ in done["hits"]}) >= 9  # of 10: best/ is sure to be written only once
    assert len({way for _, way in done["hits"]}) == 8
    unbroken = erl.train(erl.load_config(None, settings_for(*settings, f"train.steps={done['steps']}", run="unbroken")))
    assert tiny.outcome(run) == tiny.outcome(unbroken)
    assert (run / "best" / "model.safetensors").read_bytes() == (unbroken / "best" / "model.safetensors").read_bytes()
    evaluations = [{file.name: file.read_text() for file in each.glob("evaluations/step*")} for each in (run, unbroken)]
    assert evaluations[0] == evaluations[1]
    assert not [*run.rglob(f"*{PARTIAL}"), *run.rglob("*.kept*")]


def test_an_outage_keeps_the_finished_steps(settings_for, tmp_path):
    run = tmp_path / "run"
    settings = settings_for(*outage(tmp_path, when=run / "episodes" / "step-000003.jsonl"), "train.steps=9")
    with pytest.raises(erl.RunError, match="the tool server is down"):
        erl.train(erl.load_config(None, settings))
    assert Checkpoints(run).latest().step == 3
    assert check_run(run)["ending"]["reason"] == "failed"


def test_weights_between_two_updates_of_a_step_are_not_saved(settings_for, tmp_path, monkeypatch, caplog):
    from erl.learning.learner import Learner

    update = Learner.update
    calls = itertools.count(1)

    def failing_once_step_3_has_moved_the_weights(self, *arguments):
        if next(calls) == 6:
            raise MemoryError
        return update(self, *arguments)

    monkeypatch.setattr(Learner, "update", failing_once_step_3_has_moved_the_weights)
    with pytest.raises(erl.RunError, match="Out of memory"):
        erl.train(erl.load_config(None, settings_for("algorithm.name=sft", "train={steps: 9, updates_per_step: 2}")))
    assert read_metrics(tmp_path / "run")[-1]["step"] == 2
    assert Checkpoints(tmp_path / "run").latest() is None
    assert "had moved on from step 2" in caplog.text


def test_a_signal_in_the_last_update_of_the_sft_stage_stops_the_run(settings_for, tmp_path, monkeypatch):
    from erl.training.step.trainer import Trainer

    step = Trainer.step

    def signalled_in_the_second_update(self, wait):
        return step(self, lambda: (wait(), self.done and signal.raise_signal(signal.SIGTERM)))

    monkeypatch.setattr(Trainer, "step", signalled_in_the_second_update)
    with pytest.raises(erl.RunError, match="Saved step 2 of the SFT stage"):
        erl.train(erl.load_config(None, settings_for("sft={steps: 2, demonstrations: 3}")))
    assert read_metrics(tmp_path / "run") == []


def test_a_signal_breaks_off_the_loading(settings_for, monkeypatch):
    def prepare(self, tasks):
        signal.raise_signal(signal.SIGTERM)
        pytest.fail("it went on")

    monkeypatch.setattr("erl.envs.adapters.custom.CustomSuite.prepare", prepare, raising=False)
    with pytest.raises(erl.RunError, match="Stopped before the first step") as stopped:
        erl.train(erl.load_config(None, settings_for()))
    assert isinstance(stopped.value.__context__.__context__, KeyboardInterrupt)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_stops(number, settings_for, tmp_path, monkeypatch):
    from erl.collection.feed import Feed

    collect = Feed.episodes
    with monkeypatch.context() as patch:
        patch.setattr(
            Feed,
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
    from erl.training.step.trainer import Trainer

    settings, step = [*STEADY, "eval={every: 2, samples: 1}"], Trainer.step
    with monkeypatch.context() as patch:
        patch.setattr(
            Trainer,
            "step",
            lambda self, wait: (step(self, wait), self.done == 2 and signal.raise_signal(signal.SIGTERM))[0],
        )
        with pytest.raises(erl.RunError, match="Saved step 2 and stopped"):
            erl.train(erl.load_config(None, settings_for(*settings)))
    resumed, unbroken = (erl.train(erl.load_config(None, settings_for(*settings, run=run))) for run in ("run", "b"))
    assert tiny.outcome(resumed) == tiny.outcome(unbroken)


@needs.package("deepspeed")
def test_our_own_ranks_save_on_sigterm_and_in_an_outage_and_end_together_when_one_is_killed(settings_for, tmp_path):
    run, settings = (
        tmp_path / "run",
        settings_for(
            *STEADY,
            *outage(tmp_path, when=tmp_path / "outage"),
            "train={ranks: 2, steps: 9999}",
            "run.checkpoint_every=0",
            "env={run_in: process, workers: 1}",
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
    (tmp_path / "outage").touch()
    (message,) = errors(launcher)
    (tmp_path / "outage").unlink()
    assert "the tool server is down" in message
    assert saved < Checkpoints(run).latest().step == read_metrics(run)[-1]["step"]
    saved = Checkpoints(run).latest().step

    launcher = start(*settings)
    wait_until(lambda: len(read_metrics(run)) > saved, launcher)
    ranks, family = psutil.Process(launcher.pid).children(), psutil.Process(launcher.pid).children(recursive=True)
    assert len(family) > len(ranks) == 2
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
