"""A run resumes with the settings that it stored, for every key that its command leaves unsaid."""

import dataclasses
import json
import shlex
from pathlib import Path

import pytest

import erl
from erl.cli import train
from erl.config.load import read_stored_config
from erl.runs.folder import RunFolder
from erl.runs.settings import config_to_train
from erl.system.processes.ranks import join_ranks


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def begin(recipe, *settings):
    """A run that has taken one step."""
    config = erl.load_config(recipe, ["run.dir=run", *settings])
    folder = RunFolder(config, join_ranks(), {}, None)
    folder.record_metrics({"step": 1})
    folder.close()
    return config


def resumed(recipe, *settings):
    return config_to_train(erl.load_config(recipe, ["run.dir=run", *settings]))


def forget_the_recipe():
    """As in a run of version 0.1."""
    Path("run/run.json").write_text('{"format": 1}')


@pytest.mark.parametrize("recipe", ["sokoban", None])
def test_what_is_unsaid_is_the_runs_and_what_is_said_is_the_commands(recipe):
    began = begin("sokoban", "seed=3", "env.options.hints=true", "train.steps=7", "eval.samples=2")
    assert resumed(recipe) == began
    again = resumed(recipe, "train.steps=9")
    assert (again.seed, again.train.steps, again.eval.samples) == (3, 9, 2)


@pytest.mark.parametrize("setting", ["seed=0", "env.options.hints=false", "env.options=null", "algorithm.name=sft"])
def test_a_said_key_that_would_make_another_run_is_refused_even_at_its_default(setting):
    begin("sokoban", "seed=3", "env.options.hints=true")
    with pytest.raises(erl.InputError, match=f"other settings: {setting.partition('=')[0]}"):
        resumed("sokoban", setting)


def test_a_users_file_says_its_keys_and_the_recipe_beneath_it_does_not():
    Path("shared.yaml").write_text("base: sokoban\ntrain: {learning_rate: 0.5}")
    Path("mine.yaml").write_text("base: shared.yaml\ntrain: {steps: 5}")
    began = begin("mine.yaml", "rollout.group_size=6")
    assert resumed("mine.yaml") == began
    Path("mine.yaml").write_text("base: shared.yaml\ntrain: {steps: 8}")
    assert resumed("mine.yaml").train.steps == 8
    Path("shared.yaml").write_text("base: sokoban\ntrain: {learning_rate: 0.25}")
    with pytest.raises(erl.InputError, match=r"settings: train\.learning_rate \(was 0\.5, now 0\.25\)\. For"):
        resumed("mine.yaml")


def test_what_a_program_changes_in_a_loaded_config_is_said():
    begin("sokoban", "seed=3")
    config = erl.load_config("sokoban", ["run.dir=run"])
    longer = config_to_train(dataclasses.replace(config, train=dataclasses.replace(config.train, steps=99)))
    assert (longer.seed, longer.train.steps) == (3, 99)
    with pytest.raises(erl.InputError, match=r"seed \(was 3, now 4\)"):
        config_to_train(dataclasses.replace(config, seed=4))


def test_the_terminal_names_what_was_kept_such_as_a_line_that_has_left_the_users_file(capsys):
    Path("mine.yaml").write_text("base: demo\ntrain: {learning_rate: 0.5}")
    begin("mine.yaml")
    Path("mine.yaml").write_text("base: demo")
    assert train.main(["mine.yaml", "run.dir=run", "--dry-run"]) == 0
    printed = capsys.readouterr()
    assert "does not say: train.learning_rate=0.5." in printed.err
    assert "learning_rate: 0.5" in printed.out


def test_only_training_takes_the_settings_of_a_run_that_lies_in_run_dir():
    begin("sokoban", "model.name=mine/other")
    assert erl.load_config("sokoban", ["run.dir=run"]).model == erl.load_config("sokoban").model


def test_a_run_that_has_taken_no_step_keeps_nothing():
    begin("sokoban", "seed=3")
    Path("run/metrics.jsonl").unlink()
    assert resumed("sokoban").seed == 0


def test_another_recipe_does_not_resume_the_run():
    begin("paper/sokoban")
    with pytest.raises(erl.InputError, match=r"algorithm\.name \(was 'erl', now 'rl'\)"):
        resumed("paper/sokoban-grpo")
    forget_the_recipe()
    with pytest.raises(erl.InputError, match=r"env\.name \(was 'sokoban', now 'frozenlake'\)"):
        resumed("frozenlake")


@pytest.mark.parametrize(("earlier", "now"), [("paper/hotpotqa-hard", "paper/hotpotqa"), ("alfworld", "household")])
def test_a_run_outlives_a_change_to_its_recipe(earlier, now):
    began = begin(earlier, "algorithm.reflection=none")
    forget_the_recipe()
    assert resumed(now, "algorithm.reflection=none") == began


def test_a_key_that_the_run_never_stored_has_the_value_that_held_then():
    begin("sokoban")
    stored = Path("run/config.yaml")
    stored.write_text(stored.read_text().replace("  distill_when: better\n", "").replace("  guard: true\n", ""))
    assert resumed("sokoban").train.guard is False
    assert resumed("sokoban").algorithm.distill_when == read_stored_config(stored).algorithm.distill_when == "rewarded"


def test_a_mixture_keeps_its_entries_and_their_order():
    began = begin(None, "env.mix={b: {name: sokoban, weight: 3}, a: {name: paint}}")
    again = resumed(None, "env.mix.a.timeout=5")
    assert list(again.env.mix) == ["b", "a"]
    assert (again.env.mix["b"], again.env.mix["a"].timeout) == (began.env.mix["b"], 5)


@pytest.mark.parametrize("key", ["env.options.api_key", "algorithm.reflector_server.request.api_key"])
def test_a_credential_must_be_given_again(key):
    began = begin("sokoban", f"{key}=hunter2")
    with pytest.raises(erl.InputError, match=f"Give it again: {key}="):
        resumed("sokoban")
    assert resumed("sokoban", f"{key}=hunter2") == began


@pytest.mark.parametrize(
    "setting",
    [
        "env.name=run/inside.py:Env",
        "env={name: agent, options: {command: [node, agent.js]}}",
        "run.callbacks=[run/inside.py:after]",
        "algorithm.loss=json:loads",
        "model.trust_remote_code=true",
        "sampler.url=http://127.0.0.1:9",
        "algorithm={reflector: 'http://127.0.0.1:9/v1', reflector_server: {key_variable: MINE}}",
    ],
)
def test_code_or_a_service_that_only_the_folder_names_needs_its_key_on_the_command_line(setting):
    began = begin("sokoban", setting)
    with pytest.raises(erl.InputError, match="If you trust it") as refusal:
        resumed(None)
    assert resumed(None, *shlex.split(str(refusal.value).partition("command: ")[2])) == began


def test_the_users_own_files_are_kept_and_follow_their_project(tmp_path, monkeypatch):
    (tmp_path / "old").mkdir()
    monkeypatch.chdir("old")
    Path("mine.py").touch()
    begin(None, "env.name=mine.py:Env", "run.callbacks=[mine.py:after]")
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))
    again = resumed(None)
    assert (again.env.name, again.run.callbacks) == (f"{Path.cwd()}/mine.py:Env", (f"{Path.cwd()}/mine.py:after",))
    assert json.loads(Path("run/run.json").read_text())["recipe"] is None
