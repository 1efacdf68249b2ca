import pytest

from erl.errors import InputError
from erl.report.analysis.runs import load_runs
from tests.report.folders import write_run


def test_runs_are_named_apart_and_counted_once(tmp_path):
    first, second = write_run(tmp_path / "x" / "run"), write_run(tmp_path / "y" / "run")
    (tmp_path / "link").symlink_to(first)
    assert [run.name for run in load_runs([first, second, tmp_path / "link"])] == ["x/run", "y/run"]


def test_a_config_that_was_edited_into_nonsense_is_named(tmp_path):
    with pytest.raises(InputError, match=r"config\.yaml: train\.steps must be a number"):
        load_runs([write_run(tmp_path / "run", settings={"train.steps": "many"})])
