"""What the first release offered and stored. tests/fixtures/e5a289d was made by that release, and never changes."""

import dataclasses
import importlib
import json
import re
import runpy
import shutil

import pytest
from pytest import approx

import erl
from erl.cli import data, evaluate, play, report, train
from erl.config.load import recipe_names
from tests import needs

FIXTURE = needs.ROOT / "tests" / "fixtures" / "e5a289d"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())
MAKER = runpy.run_path(str(FIXTURE / "make.py"))
RUNS = pytest.mark.parametrize("name", EXPECTED["runs"])


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The user's folder, as the current one."""
    folder = shutil.copytree(FIXTURE / "project", tmp_path / "project")
    for config in folder.rglob("config.yaml"):
        config.write_text(config.read_text().replace("/fixture", str(folder)))
    monkeypatch.chdir(folder)
    monkeypatch.setenv("ERL_CACHE", str(folder / "cache"))
    return folder


def assert_same_history(run, expected):
    """As the release itself went on, which shows that the weights, the moments and the memory were all read."""
    found = MAKER["history"](run)
    assert found["memory"] == expected["memory"]
    assert found["grad_norms"] == approx(expected["grad_norms"], rel=1e-4)  # CPUs differ in rounding


@RUNS
def test_a_stored_run_evaluates_reports_and_resumes_with_the_command_that_made_it(project, name, capsys):
    expected, run = EXPECTED["runs"][name], project / "runs" / name
    assert evaluate.main([str(run), "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert {key: scores[key] for key in expected["scores"]} == approx(expected["scores"])
    assert report.main([str(run)]) == 0
    assert (run / "report.html").stat().st_size
    stored = (run / "metrics.jsonl").read_text()
    assert train.main([*expected["command"], f"run.dir={run}", "train.steps=4"]) == 0
    assert (run / "metrics.jsonl").read_text().startswith(stored)
    assert_same_history(run, expected)


def test_a_users_program_gives_what_it_gave(project, capsys):
    runpy.run_path("program.py")["main"]()
    found, expected = json.loads(capsys.readouterr().out.splitlines()[-1]), dict(EXPECTED["program"])
    assert set(found.pop("keys")) >= set(expected.pop("keys"))
    assert found == expected


@pytest.mark.parametrize("recipe", EXPECTED["tasks"])
def test_generated_task_files_are_read_and_generated_alike(project, recipe):
    settings, stored = EXPECTED["tasks"][recipe], project / "tasks" / recipe
    assert data.main(["generate", recipe, *settings, "--out", "again"]) == 0
    for name in ("train.jsonl", "eval.jsonl"):
        assert (project / "again" / name).read_text() == (stored / name).read_text()
    files = [f"env.train={stored}/train.jsonl", f"env.eval={stored}/eval.jsonl"]
    assert data.main(["check", recipe, *settings, *files, "--play", "2"]) == 0


def test_a_stored_search_index_answers_and_is_not_built_again(project, monkeypatch, capsys):
    before = sorted((project / "cache").rglob("*"))
    (project / "typed.txt").write_text("Search: tide\n")
    with (project / "typed.txt").open() as typed:
        monkeypatch.setattr("sys.stdin", typed)
        assert play.main([*EXPECTED["search"], "--json"]) == 0
    assert "The tide drives the mill" in capsys.readouterr().out.splitlines()[1]
    assert sorted((project / "cache").rglob("*")) == before


def test_every_config_key_is_still_there():
    config = dataclasses.asdict(erl.load_config(None, ["env.name=frozenlake"]))
    assert set(dict(MAKER["flat"](config))) >= set(EXPECTED["defaults"])


@pytest.mark.parametrize(("command", "flags"), EXPECTED["flags"].items())
def test_every_flag_is_still_offered(command, flags):
    name, *action = command.split()
    printed = MAKER["printed"](importlib.import_module(f"erl.cli.{name}").main, [*action, "--help"])
    assert set(re.findall(r"--[a-z-]+", printed)) >= set(flags)


def test_every_name_is_still_there():
    assert set(recipe_names()) >= set(EXPECTED["recipes"])
    assert all(hasattr(erl, name) and name in erl.__all__ for name in EXPECTED["all"])
