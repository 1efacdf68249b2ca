"""`rollout.max_staleness`. tests/sampling/vllm/test_server.py has it through a vLLM server."""

import shutil
import subprocess
import threading
from dataclasses import replace

import numpy as np
import pytest

import erl
from erl.experience.memory import Bank
from erl.runs.checkpoints import Checkpoints
from erl.runs.history import read_episodes, read_metrics
from erl.sampling.local.sampler import TransformersSampler
from erl.training.step.metrics import lag_metrics
from erl.types import Round
from tests import made, needs, tiny
from tests.processes import wait_until
from tests.training.held import HELD, assert_every_task_once, held_run, trained


@pytest.mark.parametrize(
    "more",
    [
        ["algorithm.weights={on_policy: 1, teacher: 0.1}", "env.concurrency=4", "eval={every: 2, samples: 1}"],
        ["algorithm={memory: bank, retries: 2, retry_per: task, reflector: frozen}", "train.updates_per_step=2"],
    ],
    ids=["evaluating with few seats", "bank and frozen reflector"],
)
def test_a_slow_group_is_carried_to_the_bound_and_waited_for_there(settings_for, tmp_path, monkeypatch, more):
    load_weights = TransformersSampler.load_weights

    def load_while_idle(self, weights, version):
        assert not self._waiting, "a reply would mix two versions"
        load_weights(self, weights, version)

    monkeypatch.setattr(TransformersSampler, "load_weights", load_while_idle)
    settings = held_run(tmp_path / "run", 6, 3, {"1.0": {"until": 3}})
    run = erl.train(erl.load_config(None, settings_for(*settings, "algorithm.entropy_bonus=0.1", *more)))
    assert_every_task_once(run, 6, 3)
    assert trained(run)[4][0] == "1.0"
    assert [each["slot"] for each in read_episodes(run, 4)] == [0, 0, 1, 1, 2, 2]
    steps = [step for step in read_metrics(run) if step["step"]]
    assert max(step["lag/max"] for step in steps) == steps[3]["lag/max"] == 3
    assert max(step["sampler/mismatch"] for step in steps) < 1e-4
    assert steps[0]["lag/gap"] < 1e-4 < 1e-2 < steps[3]["lag/gap"]
    assert not any(step["episodes/errors"] or step.get("eval/errors") for step in steps)


def test_a_sync_that_is_lost_stops_a_run_that_carries(settings_for, tmp_path, monkeypatch):
    load_weights = TransformersSampler.load_weights
    first = []

    def load_the_first_again(self, weights, version):
        first[:] = first or [(name, tensor.clone()) for name, tensor in weights]
        load_weights(self, first, version)

    monkeypatch.setattr(TransformersSampler, "load_weights", load_the_first_again)
    settings = [*held_run(tmp_path / "run", 4, 2, {}), "algorithm.entropy_bonus=0.1", "env.run_in=inline"]
    with pytest.raises(erl.RunError, match="weight sync"):
        erl.train(erl.load_config(None, settings_for(*settings)))
    assert list(trained(tmp_path / "run")) == [1]


def test_a_tiny_model_learns_at_a_lag(settings_for):
    run = erl.train(erl.load_config(None, settings_for(*tiny.LEARN, "rollout.max_staleness=3")))
    first, *steps = read_metrics(run)
    assert first["eval/success"] < 0.12 < 0.8 < steps[-1]["eval/success"]
    assert np.mean([step["lag/mean"] for step in steps]) > 0.3


def test_a_signal_saves_the_untrained_tasks_and_a_resume_trains_them_with_or_without_carrying(settings_for, tmp_path):
    run = tmp_path / "run"
    settings = held_run(run, 5, 2, {"1.1": {"until": 3, "signals": True}})
    threads = threading.active_count()
    with pytest.raises(erl.RunError, match="Saved step 3 and stopped"):
        erl.train(erl.load_config(None, settings_for(*settings)))
    assert [1, 1] in Checkpoints(run).latest().feed["untrained"]
    shutil.copytree(run, tmp_path / "waiting")
    for name, lag in (("run", 3), ("waiting", 0)):
        erl.train(erl.load_config(None, settings_for(*settings, f"rollout.max_staleness={lag}", run=name)))
        assert_every_task_once(tmp_path / name, 5, 2)
        assert Checkpoints(tmp_path / name).latest().feed is None
    wait_until(lambda: threading.active_count() <= threads, seconds=30)


@needs.package("deepspeed")
def test_two_ranks_carry_outside_agents_and_after_a_kill_train_no_task_twice(settings_for, tmp_path):
    run = tmp_path / "run"
    settings = [*held_run(run, 7, 3, {"3.0": {"until": 4}, "3.1": {"until": 4}}, "agent"), "run.checkpoint_every=4"]
    killing = ["train.ranks=2", f"run.callbacks=[{HELD}:kill_after_step_5]", "eval={every: 3, samples: 2}"]
    command = tiny.command("erl-train", *settings_for(*settings, *killing))
    killed = subprocess.run(command, capture_output=True, text=True, timeout=900, cwd=needs.ROOT)
    before = trained(run)
    assert (killed.returncode != 0, list(before)) == (True, [1, 2, 3, 4, 5]), killed.stderr[-4000:]
    assert before[5][:2] == ["3.0", "3.1"]  # one of each rank
    assert max(step["sampler/mismatch"] for step in read_metrics(run)[1:]) < 1e-4
    erl.train(erl.load_config(None, settings_for(*settings, "run.callbacks=[]")))
    assert_every_task_once(run, 7, 3)
    assert [trained(run)[step] for step in range(1, 5)] == [before[step] for step in range(1, 5)]


def test_faults_that_end_first_and_fill_a_batch_do_not_stop_the_run(settings_for, tmp_path):
    rows = {"1.0": {"fails": True}, "1.1": {"until": 1}, "2.0": {"fails": True}, "2.1": {"until": 1}}
    run = erl.train(erl.load_config(None, settings_for(*held_run(tmp_path / "run", 2, 2, rows))))
    assert [(step["episodes/errors"], step["success/first"] is None) for step in read_metrics(run)] == [
        (4, True),
        (0, False),
    ]


def test_an_outage_stops_the_run_before_the_slow_groups_are_in(settings_for, tmp_path):
    rows = {f"{step}.{slot}": {"until": "over"} for step in (1, 2) for slot in range(3)}
    rows |= {name: {"fails": True} for name in ("1.0", "1.1", "2.0")}
    with pytest.raises(erl.RunError, match="failed in 4 of 6 first attempts"):
        erl.train(erl.load_config(None, settings_for(*held_run(tmp_path / "run", 2, 3, rows))))
    (tmp_path / "over").touch()


@pytest.mark.parametrize("setting", ["sampler.deterministic=true", "algorithm.name=sft", "algorithm.lessons_only=true"])
def test_carrying_is_refused_where_it_cannot_hold(setting):
    with pytest.raises(erl.InputError, match="max_staleness"):
        made.config("rollout.max_staleness=1", setting)


def test_lag_is_a_mean_over_tokens():
    old = made.episode(made.attempt(0, replies=[(6, 7, 8)]))
    call = old.first.calls[0]
    new = replace(call, completion=replace(call.completion, ids=(6,), version=2))
    assert lag_metrics([old, made.episode(replace(old.first, calls=(new,)))], 2) == {"lag/mean": 1.5, "lag/max": 2}


def test_a_lesson_may_leave_the_bank_while_a_carried_group_reads_it():
    bank = Bank(made.config().algorithm, {"lessons": [{"source": "env", "lesson": "kept", "uses": 0, "gain": 0.0}]})
    round_ = Round("gone\nkept", None, made.attempt(1), recalled=("gone", "kept"))
    bank.update([replace(made.episode(0), rounds=(round_,))])
    assert bank.state()["lessons"] == [{"source": "env", "lesson": "kept", "uses": 1, "gain": 1.0}]
