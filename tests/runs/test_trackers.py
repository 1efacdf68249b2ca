import os
import subprocess
import sys

import pytest

from erl.runs.trackers import Trackers
from tests import needs

CONFIG = {"seed": 3, "train": {"learning_rate": 0.125}, "env": {"options": {"api_key": "config-secret"}}}


@pytest.fixture
def state():
    from accelerate import PartialState

    PartialState(cpu=True)


def logged_to_tensorboard(folder, key):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    return [(event.step, event.value) for event in events.Scalars(key)]


def test_no_tracker_imports_nothing_heavy(tmp_path):
    code = (
        "import sys, pathlib; from erl.runs.trackers import Trackers\n"
        "trackers = Trackers([], pathlib.Path(), {}); trackers.log({'step': 1}); trackers.close()\n"
        "print(sorted({'torch', 'accelerate', 'wandb', 'tensorboard'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=tmp_path) == "[]\n"
    assert not list(tmp_path.iterdir())


@needs.package("tensorboard")
def test_tensorboard_shows_one_curve_after_a_resume_from_an_earlier_step(tmp_path, state, caplog):
    for values in ({1: 0.25, 2: 0.5, 3: 0.5}, {2: 0.75, 3: 1.0}):
        trackers = Trackers(["tensorboard"], tmp_path, CONFIG)
        for step, value in values.items():
            trackers.log({"step": step, "success/first": value, "success/retry": None})
        trackers.close()
    assert not caplog.records
    assert logged_to_tensorboard(tmp_path, "success/first") == [(1, 0.25), (2, 0.75), (3, 1.0)]


@needs.package("tensorboard")
def test_a_tracker_that_cannot_write_warns_once(tmp_path, state, caplog):
    (tmp_path / "tensorboard").write_text("a file is in the way")
    trackers = Trackers(["tensorboard"], tmp_path, CONFIG)
    for step in range(3):
        trackers.log({"step": step, "loss": 1.0})
    trackers.close()
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert "The tensorboard tracker failed" in record.message


@needs.package("tensorboard")
def test_a_missing_tracker_gives_its_install_command_and_leaves_the_other_working(tmp_path, state, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    trackers = Trackers(["wandb", "tensorboard"], tmp_path, CONFIG)
    trackers.log({"step": 1, "loss": 2.0})
    trackers.close()
    (record,) = caplog.records
    assert 'pip install ".[wandb]"' in record.message
    assert logged_to_tensorboard(tmp_path, "loss") == [(1, 2.0)]


@needs.package("wandb")
def test_wandb_continues_one_run_and_leaves_no_key_in_the_folder(tmp_path):
    key, run, home = "0123456789" * 4, tmp_path / "run", tmp_path / "home"
    run.mkdir()
    home.mkdir()
    code = f"""
import pathlib, accelerate
from erl.runs.trackers import Trackers
accelerate.PartialState(cpu=True)
for step, value in [(2, 0.4375), (1, 0.8125)]:
    trackers = Trackers(["wandb"], pathlib.Path({str(run)!r}), {CONFIG!r})
    trackers.log({{"step": step, "success/first": value, "success/retry": None}})
    trackers.close()
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "XDG_"))}
    environment |= {"HOME": str(home), "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_API_KEY": key}
    done = subprocess.run(
        [sys.executable, "-c", code, "env.options.api_key=config-secret"],
        env=environment,
        cwd=home,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "tracker failed" not in done.stderr

    logs = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert len({log.name for log in logs}) == 1  # named for the run's id
    recorded = b"".join(log.read_bytes() for log in logs)
    for expected in (b"success/first", b"0.8125", b"train.learning_rate"):
        assert expected in recorded
    everything = b"".join(path.read_bytes() for path in run.rglob("*") if path.is_file())
    assert key.encode() not in everything
    assert b"config-secret" not in everything
