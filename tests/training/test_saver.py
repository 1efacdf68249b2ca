"""Checkpoints are written in the background, by every rank, and resume on any ranks."""

import errno
import json
import shutil
import subprocess
import sys
import threading

import pytest
import torch

import erl
from erl.cli import export
from erl.models.weights import shards
from erl.runs.checkpoints import Checkpoints
from erl.runs.history import check_run, read_metrics
from erl.training.saver import Saver
from erl.training.step.trainer import Trainer
from tests import naive, needs, tiny
from tests.training.changing_ranks import LEGS, SETTINGS

STEMS = ("policy", "critic", "teacher")


@pytest.fixture
def train(settings_for):
    return lambda *more, run="run": erl.train(erl.load_config(None, settings_for(*SETTINGS, *more, run=run)))


def saved(run, step):
    folder = run / "checkpoints" / f"step-{step:06d}"
    return {f"{stem}/{name}": each for stem in STEMS for name, each in tiny.tensors(folder, stem).items()}


def checkpoint_names(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


@pytest.fixture
def slow_disk(monkeypatch):
    """No file of a checkpoint is written until the run waits for it, or gives it up."""
    save_file = shards.save_file
    start = Saver.start_checkpoint
    gate = threading.Event()

    def saving(*arguments):
        assert gate.wait(60)
        save_file(*arguments)

    def starting(self):
        if self._tried == self._trainer.done:
            return
        gate.clear()
        start(self)
        for waiter, name in ((self._writing, "result"), (self._thread, "shutdown")):
            monkeypatch.setattr(waiter, name, opening(getattr(waiter, name)))

    def opening(wait):
        return lambda: gate.set() or wait()

    monkeypatch.setattr(shards, "save_file", saving)
    monkeypatch.setattr(Saver, "start_checkpoint", starting)


def test_the_next_step_samples_during_a_save_which_still_holds_its_own_step(train, request, monkeypatch, tmp_path):
    expected = saved(train("train.steps=1", run="short"), 1)
    request.getfixturevalue("slow_disk")
    collect = Trainer._collect
    on_disk = []

    def collecting(self, step):
        collected = collect(self, step)
        on_disk.append(list(Checkpoints(tmp_path / "run").folders()))
        return collected

    monkeypatch.setattr(Trainer, "_collect", collecting)
    found = saved(train("train.steps=3"), 1)
    assert on_disk == [[], [], [1]]
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name], expected[name]) for name in expected)


@pytest.mark.parametrize(("fault", "left"), [(erl.RunError("outage"), ["step-000001"]), (KeyboardInterrupt(), [])])
def test_a_fault_lets_a_save_finish_and_a_second_ctrl_c_gives_it_up(
    train, slow_disk, monkeypatch, tmp_path, fault, left
):
    step = Trainer.step

    def failing(self, wait):
        if self.done:
            raise fault
        return step(self, wait)

    monkeypatch.setattr(Trainer, "step", failing)
    with pytest.raises(type(fault)):
        train()
    assert checkpoint_names(tmp_path / "run") == left
    assert not [each for each in threading.enumerate() if each.name.startswith("erl-checkpoint")]


def test_a_save_that_fails_in_the_background_ends_the_run_within_a_step(train, monkeypatch, tmp_path):
    save_file = shards.save_file

    def saving(tensors, path, metadata):
        if "000002" in path.parent.name and path.name.startswith("critic"):
            raise OSError(errno.ENOSPC, "No space left on device")
        save_file(tensors, path, metadata)

    monkeypatch.setattr(shards, "save_file", saving)
    with pytest.raises(erl.RunError, match=r"checkpoint of step 2.*No space left"):
        train("train.steps=9", "run.keep_checkpoints=1")
    run = tmp_path / "run"
    assert checkpoint_names(run) == ["step-000001"]
    assert read_metrics(run)[-1]["step"] == 2
    assert check_run(run)["ending"]["reason"] == "failed"


def test_a_checkpoint_of_a_newer_format_is_refused_and_left_as_it_is(train, tmp_path, capsys):
    run = train("train.steps=1")
    state = run / "checkpoints" / "step-000001" / "state.json"
    assert json.loads(state.read_text())["format"] == 2
    state.write_text(json.dumps({"format": 3}))
    with pytest.raises(erl.InputError, match="has format 3, and this erl reads up to 2"):
        train()
    assert export.main([str(run), str(tmp_path / "out")]) == 2
    assert "Upgrade erl" in capsys.readouterr().err
    assert checkpoint_names(run) == ["step-000001"]


@needs.package("deepspeed")
def test_a_run_whose_ranks_and_zero_stage_change_at_every_step_is_the_unbroken_run(model, train, tmp_path):
    command = [sys.executable, "-m", "tests.training.changing_ranks", model, tmp_path]
    result = subprocess.run(command, cwd=needs.ROOT, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-6000:]
    run = tmp_path / "changing"

    ranks = [size for size, _ in LEGS]
    written = [folder.glob("policy-rank*") for folder in Checkpoints(run).folders().values()]
    assert [len({path.name.split(".")[0].split("-")[1] for path in files}) for files in written] == ranks

    exported = tmp_path / "exported"
    shutil.move(run / "model", tmp_path / "written-by-ranks")
    assert export.main([str(run), str(exported)]) == 0
    assert len(list((tmp_path / "written-by-ranks").glob("model-*"))) > ranks[-1]
    together = naive.load(tmp_path / "written-by-ranks").state_dict()
    assert all(torch.equal(together[name], each) for name, each in tiny.tensors(exported).items())

    steps = len(LEGS) + 1
    found = saved(train(f"train.steps={steps}", run="changing"), steps)
    unbroken = train(f"train.steps={steps}", run="unbroken")
    expected = saved(unbroken, steps)
    first = saved(unbroken, 1)
    assert found.keys() == expected.keys()
    for stem in STEMS[:2]:
        for moment in (".exp_avg", ".exp_avg_sq"):
            names = [name for name in expected if name.startswith(stem) and name.endswith(moment)]
            assert naive.gap({name: found[name] for name in names}, {name: expected[name] for name in names}) < 1e-3
    for stem in STEMS:
        names = [name for name in expected if name.startswith(stem) and ".exp_avg" not in name]
        moves = [{name: each[name] - first[name] for name in names} for each in (found, expected)]
        assert naive.gap(*moves) < 1e-2
