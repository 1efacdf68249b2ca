import contextlib
import os
import subprocess
from pathlib import Path

import pytest

import erl
from erl.envs.adapters.openenv import Session
from erl.envs.replies import CutOff
from erl.envs.runtime.checks import EnvFault
from erl.errors import InputError, RunError
from erl.runs.history import read_episodes, read_metrics
from tests import needs
from tests.envs.playing import load, play, serving

# OpenEnv and vLLM want different versions of mcp, so the server has a virtual environment of its own.
PYTHON = Path(os.environ.get("ERL_OPENENV_PYTHON") or needs.ROOT / ".venv/openenv/bin/python")


@pytest.fixture(scope="module")
def server():
    if not PYTHON.exists():
        pytest.skip(f"{PYTHON}, with openenv installed, is missing")
    command = [PYTHON, "-I", Path(__file__).with_name("openenv_server.py")]
    variables = os.environ | {"GRADIO_ANALYTICS_ENABLED": "False"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def prepared(url, train=None, timeout=120, **options):
    source = load(name="openenv", train=train, timeout=timeout, options={"url": url, **options})
    source.suite.prepare(source.train)
    return source


def test_the_reply_is_the_actions_only_field(server):
    source = prepared(f"{server}/parrot", observation="text", system="Repeat.")
    (start,) = play(source)
    assert start.system == "Repeat.\nYour whole reply is taken as the action's `word`. The word to say."
    _, cut, miss, hit = play(source, CutOff(f"{start.observation} is not"), "x", f"<think>x</think>{start.observation}")
    assert (cut.reward, cut.done, cut.observation[:23]) == (0, False, "That was not an action.")
    assert miss == erl.Step("no", 0, False, None, "Say it back.")
    assert (hit.reward, hit.done, hit.success) == (0.5, True, True)
    assert not {task.data["seed"] for task in source.train} & {task.data["seed"] for task in source.eval}


def test_a_rows_columns_go_to_reset(server, tmp_path):
    (tmp_path / "a.csv").write_text("Seed,words\n3,ahoy\n")
    source = prepared(f"{server}/parrot/ws".replace("http", "ws"), tmp_path / "a.csv")
    assert play(source)[0].observation == "text: ahoy"


def test_a_malformed_action_is_the_models_mistake(server):
    source = prepared(f"{server}/walk", observation="text")
    right = 'Not {"way": "left", "steps": 1}, but ```json\n{"way": "right", "steps": 2, "metadata": {"a": 1}}\n```'
    start, prose, invalid, won = play(source, "I go right.", '{"way": "up", "steps": 2}', right)
    assert '"enum": ["left", "right"]' in start.system
    assert prose.observation.startswith("That was not an action.")
    assert invalid.observation == "That action is not valid. way: Input should be 'left' or 'right'."
    assert [(step.reward, step.done) for step in (prose, invalid, won)] == [(0, False), (0, False), (1, True)]
    refused = play(source, '{"way": "left", "steps": 13}')[1]
    assert (refused.observation, refused.reward, refused.done) == ("That action is not valid.", 0, True)


def test_an_exception_on_the_server_is_a_fault(server):
    with pytest.raises(EnvFault, match="the parrot fell"):
        play(prepared(f"{server}/parrot"), "crash")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "two resets with .* gave different observations"),
        ({"observation": "txet"}, "Did you mean text"),
        ({"action": "way"}, "also needs 'steps'"),
        ({"action": "wai"}, "Did you mean way"),
    ],
)
def test_a_dropped_seed_and_wrong_fields_are_refused_before_training(server, options, message):
    with pytest.raises(InputError, match=message):
        prepared(f"{server}/walk", **options)


def test_a_server_that_stays_full_is_named(server):
    with contextlib.closing(Session(f"{server}/parrot", 120)) as other:
        other.reset({})
        with pytest.raises(RunError, match="stays full: it takes 1 session"):
            prepared(f"{server}/parrot", timeout=4)


def test_what_is_no_openenv_server_is_refused():
    with serving(lambda *_: (200, b"<html>")) as url, pytest.raises(RunError, match="No OpenEnv server answers"):
        prepared(url)
    with pytest.raises(InputError, match=r"env\.options\.url must look like"):
        load(name="openenv")


def test_erl_steps_complete_on_a_server_that_takes_one_client(server, settings_for):
    settings = ["env.name=openenv", "env.train=null", "env.eval=null", "env.run_in=auto", "env.max_turns=2"]
    settings += [f"env.options={{url: '{server}/parrot', observation: text}}", "sampler.deterministic=true"]
    run = erl.train(
        erl.load_config(None, settings_for(*settings, "train.tasks_per_step=2", "rollout.max_context_tokens=512"))
    )
    assert [metrics["episodes/errors"] for metrics in read_metrics(run)] == [0, 0]
    retried = [episode for episode in read_episodes(run, 2) if episode["second"]]
    assert retried
    assert all(episode["second"]["observation"] == episode["first"]["observation"] for episode in retried)
    assert any(turn["observation"] == "no" for episode in retried for turn in episode["second"]["turns"])
