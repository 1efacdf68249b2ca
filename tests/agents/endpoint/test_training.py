"""ERL steps with agents that know nothing of erl."""

import json

import pytest

import erl
from erl.runs.history import read_metrics
from erl.training.step import trainer
from erl.types import End
from tests import needs, tiny
from tests.chat import tool_words

HERE = needs.ROOT / "tests" / "agents" / "endpoint"
SUMMARISING = {"function": f"{HERE}/users_agents.py:summarising"}
WORDS = ["sun", "moon", "star"]


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    calls = [("look", {"at": word}) for word in WORDS]
    return tool_words.save(tmp_path_factory.mktemp("caller"), [*WORDS, "echo", "over", "wrong"], calls)


def settings(model, run, options, *more):
    tasks = tiny.task_file(run.parent, turns=1)
    env = {"name": "agent", "options": options, "train": str(tasks), "eval": str(tasks), "max_turns": 30}
    return [
        f"model={{name: '{model}', dtype: float32}}",
        f"env={json.dumps(env)}",
        "rollout={group_size: 8, temperature: 2, max_context_tokens: 256}",
        "rollout={max_turn_tokens: 3, max_reflection_tokens: 3}",
        "algorithm.prompts=bare",
        "sampler.backend=transformers",
        "train={steps: 2, tasks_per_step: 3, learning_rate: 1e-3}",
        "eval={every: 2, samples: 1}",
        f"run.dir={run}",
        *more,
    ]


@pytest.fixture
def batches(monkeypatch):
    """The episodes and rows of every step."""
    seen = []
    make_rows = trainer.make_rows

    def recording(episodes, *arguments):
        seen.append((episodes, make_rows(episodes, *arguments)))
        return seen[-1][1]

    monkeypatch.setattr(trainer, "make_rows", recording)
    return seen


def assert_sound(run):
    first, *steps = read_metrics(run)
    assert (first["eval/errors"], steps[-1]["eval/errors"]) == (0, 0)
    for step in steps:
        assert step["sampler/mismatch"] < 1e-4
        assert (step["updates/done"], step["env/crashed"]) == (1, 0)
    assert any(step["loss/distill"] > 0 for step in steps)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"function": f"{HERE}/users_agents.py:on_agents_sdk"}, marks=needs.package("agents"), id="sdk"),
        pytest.param({"command": ["node", f"{HERE}/agent.mjs"]}, marks=needs.program("node"), id="node"),
    ],
)
def test_other_frameworks_and_languages_complete_erl_steps(caller, tmp_path, batches, options):
    assert_sound(erl.train(erl.load_config(None, settings(caller, tmp_path / "run", options, "rollout.group_size=4"))))
    attempts = [attempt for episodes, _ in batches for episode in episodes for attempt in episode.attempts]
    assert {attempt.end for attempt in attempts} == {End.DONE}
    assert {call.row for attempt in attempts for call in attempt.calls} == {0}
    assert any(attempt.calls[0].reply.tool_calls and "over" in attempt.calls[0].observation for attempt in attempts)


@pytest.mark.parametrize("estimator", ["grpo", "rloo", "gigpo", "reinforce_pp", "ppo"])
def test_with_a_summary_every_estimator_trains_each_reply_once(caller, tmp_path, batches, estimator):
    more = [f"algorithm.estimator={estimator}", "train.steps=1"]
    assert_sound(erl.train(erl.load_config(None, settings(caller, tmp_path / "run", SUMMARISING, *more))))
    ((episodes, rows),) = batches
    for index, episode in enumerate(episodes):
        own = [row for row in rows if row.episode == index and row.term == "first"]
        sampled = [id_ for call in episode.first.calls for id_ in call.completion.ids]
        assert [row.ids[position] for row in own for position in row.positions] == sampled
        assert len(own) == 2


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_a_tiny_model_learns_through_each_api(caller, tmp_path, api):
    tasks = tmp_path / "tasks.jsonl"
    tasks.write_text("".join(json.dumps({"words": word, "api": api}) + "\n" for word in WORDS))
    more = [
        f"env={{train: {tasks}, eval: {tasks}}}",
        "rollout={temperature: 1, max_turn_tokens: 1}",
        "train={steps: 60, learning_rate: 3e-3}",
        "eval={every: 4, samples: 12, stop_at: 0.85}",
    ]
    looking = {"function": f"{HERE}/users_agents.py:looking"}
    run = erl.train(erl.load_config(None, settings(caller, tmp_path / "run", looking, *more)))
    assert_sound(run)
    first, *_, last = read_metrics(run)
    assert first["eval/success"] < 0.2 < 0.8 < last["eval/success"]


def test_a_deterministic_run_repeats(caller, tmp_path):
    more = ["sampler.deterministic=true", "rollout.group_size=4"]
    runs = [erl.train(erl.load_config(None, settings(caller, tmp_path / name, SUMMARISING, *more))) for name in "ab"]
    assert tiny.outcome(runs[0]) == tiny.outcome(runs[1])


def test_each_rank_serves_its_own_agents(caller, tmp_path):
    tiny.run("erl-train", *settings(caller, tmp_path / "run", SUMMARISING, "train={ranks: 2, steps: 1}"))
    assert_sound(tmp_path / "run")
