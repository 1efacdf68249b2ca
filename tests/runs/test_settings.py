"""Opening a run folder runs no code unasked, and hands on no word in place of a credential."""

import re
import shlex

import pytest

import erl
from erl.config.load import to_yaml
from erl.envs.catalog import open_suites
from erl.runs.settings import config_to_evaluate


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A run folder with these settings, in a project that is the current folder."""
    project = tmp_path / "project"
    (project / "run").mkdir(parents=True)
    (project / "mine.py").touch()
    monkeypatch.chdir(project)

    def stored(*settings):
        config = erl.load_config(None, [*settings, "run.dir=run"])
        (project / "run" / "config.yaml").write_text(to_yaml(config))
        (project / "run" / "run.json").write_text('{"format": 1}')
        return project / "run"

    return stored


@pytest.mark.parametrize(
    "setting",
    [
        "env={name: run/inside.py:Env}",
        "env={name: agent, options: {function: run/inside.py:solve}}",
        "env={name: agent, options: {function: 'os:system'}}",
        "env={name: agent, options: {command: [node, agent.js]}}",
        "env={name: swe, options: {container: docker run}}",
        "env={name: table, options: {rewards: {a: {function: number}, b: {function: 'anything:at_all'}}}}",
        "env={name: table, options: {judge: {url: 'http://127.0.0.1:9/v1'}}}",
        "env={mix: {one: {name: table, options: {not_invented_yet: ['shutil:rmtree']}}}}",
    ],
)
def test_code_that_the_folder_names_needs_its_key_on_the_command_line(stored, setting):
    run = stored(setting)
    with pytest.raises(erl.InputError, match="If you trust it") as refusal:
        config_to_evaluate(run, ["env.options={}"])
    consent = shlex.split(str(refusal.value).partition("command: ")[2])
    assert config_to_evaluate(run, consent).env == erl.load_config(None, [setting]).env


def test_the_users_own_file_and_plain_text_need_no_consent_and_callbacks_are_forgotten(stored):
    run = stored("env={name: table, options: {reward: mine.py:reward, system: 'Rules:none'}}", "run.callbacks=os:abort")
    assert config_to_evaluate(run, []).run.callbacks == ()


def test_a_users_memory_needs_consent_only_where_it_is_opened(stored):
    run = stored("env.name=frozenlake", "algorithm={memory: 'os:system', estimator: 'os:abort', loss: 'os:abort'}")
    config_to_evaluate(run, [])
    with pytest.raises(erl.InputError, match=r"command: algorithm\.memory=os:system$"):
        config_to_evaluate(run, [], with_memory=True)
    config_to_evaluate(run, ["algorithm.memory=os:system"], with_memory=True)


def test_code_that_moved_with_the_folder_runs_only_for_one_who_works_there(stored, tmp_path, monkeypatch):
    moved = stored("env.name=mine.py:Env").parent.rename(tmp_path / "moved")
    monkeypatch.chdir(moved)
    assert config_to_evaluate(moved / "run", []).env.name == f"{moved}/mine.py:Env"
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    with pytest.raises(erl.InputError, match=re.escape(f"env.name={moved}/mine.py:Env")):
        config_to_evaluate(moved / "run", [])


@pytest.mark.parametrize(
    "option", ["api_key: hunter2", "db: 'postgres://me:pw@db'", "url: 'http://host/?key=${oc.env:HF_TOKEN}'"]
)
def test_a_hidden_option_must_be_given_again(stored, option, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefghijklmnop")
    run = stored(f"env={{name: gymnasium, options: {{id: FrozenLake-v1, kwargs: {{{option}}}}}}}")
    key = f"env.options.kwargs.{option.partition(':')[0]}"
    for config in (config_to_evaluate(run, []), erl.load_config(run / "config.yaml")):
        with pytest.raises(erl.InputError, match=re.escape(f"Give it again: {key}=")):
            open_suites(config.env, 0)
    assert "(hidden)" not in str(config_to_evaluate(run, [f"{key}=again"]))
