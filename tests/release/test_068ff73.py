"""Runs that the second release began, before its defaults were corrected. Their fixtures never change."""

import json
import runpy
import shutil

import pytest

import erl
from erl.cli import evaluate, export, report, train
from erl.config.load import read_stored_config
from erl.runs.history import read_episodes, read_metrics
from tests import needs, tiny
from tests.release.test_e5a289d import assert_same_history

FIXTURES = needs.ROOT / "tests" / "fixtures"
EXPECTED = json.loads((FIXTURES / "068ff73" / "expected.json").read_text())
MORE = json.loads((FIXTURES / "068ff73-more" / "expected.json").read_text())


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The user's folder, as the current one. It has moved since the runs began."""
    without_runs = shutil.ignore_patterns("runs")
    folder = shutil.copytree(FIXTURES / "e5a289d" / "project", tmp_path / "project", ignore=without_runs)
    shutil.copytree(FIXTURES / "068ff73" / "runs", folder / "runs")
    shutil.copytree(FIXTURES / "068ff73-more" / "runs", folder / "runs", dirs_exist_ok=True)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("ERL_CACHE", str(folder / "cache"))
    return folder


@pytest.mark.parametrize("name", EXPECTED)
def test_a_run_resumes_by_its_own_command_and_ends_as_it_would_have(project, name):
    run = project / "runs" / name
    before = read_stored_config(run / "config.yaml")
    assert train.main([*EXPECTED[name]["command"], "train.steps=3"]) == 0
    assert_same_history(run, EXPECTED[name])
    after = read_stored_config(run / "config.yaml")
    assert (after.algorithm, after.rollout, after.eval) == (before.algorithm, before.rollout, before.eval)


@pytest.mark.parametrize("name", ["two-ranks", "chain-bank"])
def test_shards_and_a_bank_resume_on_one_rank_and_the_old_exports_are_replaced(project, name):
    run = project / "runs" / name
    assert report.main([str(run)]) == 0
    assert train.main([*MORE[name]["command"], "train={steps: 3, ranks: 1, zero_stage: none}"]) == 0
    assert_same_history(run, MORE[name])
    assert not list(run.glob("*.kept"))


def test_the_shards_of_two_ranks_export_as_the_model_that_they_wrote(project):
    run = project / "runs" / "two-ranks"
    written = shutil.move(run / "model", project / "written")
    assert export.main([str(run), "out"]) == export.main([str(run), "best", "--step", "best"]) == 0
    found, expected = tiny.tensors(project / "out"), tiny.tensors(written)
    assert found.keys() == expected.keys()
    assert all(found[name].equal(expected[name]) for name in expected)


def test_tasks_that_were_begun_and_not_trained_are_trained_after_a_resume(project):
    run = project / "runs" / "stale"
    state = json.loads((run / "checkpoints" / "step-000001" / "state.json").read_text())
    assert len(state["feed"]["untrained"]) == 3
    assert train.main([*MORE["stale"]["command"], "train.steps=3"]) == 0
    assert train.main([*MORE["stale"]["command"], "train.steps=3", "rollout.max_staleness=0", "run.dir=new"]) == 0

    def tasks(folder):
        return sorted(episode["task"] for step in (1, 2, 3) for episode in read_episodes(folder, step))

    assert tasks(run) == tasks(project / "new")


def test_a_users_program_gives_what_it_gave(project, capsys):
    shutil.copy(FIXTURES / "068ff73-more" / "ideas.py", project)
    runpy.run_path("ideas.py")["main"]()
    found = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert found == json.loads((FIXTURES / "068ff73-more" / "ideas.json").read_text())


def test_the_command_that_once_got_the_demos_settings_keeps_them_only_in_its_own_run(project):
    command = [*EXPECTED["demo-sft"]["command"], "train.steps=2"]
    old = erl.train(erl.load_config(None, command))
    assert old == project / "runs" / "demo-sft"
    assert read_metrics(old)[-1]["learning_rate"] == 1e-3
    assert export.main([str(old), "out"]) == evaluate.main([str(old)]) == 0
    shutil.rmtree(old)
    new = erl.train(erl.load_config(None, command))
    assert new == project / "runs" / "run-sft"
    assert [(step["learning_rate"], "eval/success" in step) for step in read_metrics(new)] == [(1e-6, False)] * 2


def test_a_runs_config_file_scores_the_model_that_it_began_from(project, capsys):
    """As examples/alfworld.sh does."""
    run = project / "runs" / "in-sft-stage"
    assert train.main([*EXPECTED["in-sft-stage"]["command"], "train.steps=1"]) == 0
    capsys.readouterr()
    assert evaluate.main([str(run / "config.yaml"), "--json"]) == 0
    untrained = read_metrics(project / "runs" / "partial-rewards")[0]
    assert json.loads(capsys.readouterr().out)["eval/reward"] == untrained["eval/reward"]


def test_a_branch_is_a_new_run_with_todays_defaults_and_says_where_it_differs(project, capsys):
    branching = ["run.start_from=runs/partial-rewards", "run.dir=runs/branch", "train.steps=2"]
    assert train.main([*EXPECTED["partial-rewards"]["command"], *branching]) == 0
    assert "algorithm.distill_when (was 'rewarded', now 'better')" in capsys.readouterr().err
    norm = read_metrics(project / "runs" / "branch")[2]["grad_norm"]
    assert norm != pytest.approx(EXPECTED["partial-rewards"]["grad_norms"][1], rel=1e-2)
