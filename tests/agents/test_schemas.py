"""Agents, environments and tables that ask for a schema, from the request to the update."""

import json

import jsonschema
import openai
import pydantic
import pytest

import erl
from erl.envs.runtime.endings import UNFINISHED
from erl.runs.history import read_metrics
from tests import structured, tiny
from tests.agents.endpoint.playing import LOOK, Scripted, ask, call, client, observe, play

SEEN = []


class Answer(pydantic.BaseModel):
    value: str


def parse(task, llm):
    messages = [{"role": "user", "content": "hi"}]
    client(llm).chat.completions.parse(model=llm.model, messages=messages, response_format=Answer, **task)
    return 1.0


def test_only_a_request_that_asks_is_constrained_and_its_prompt_is_the_same():
    def agent(llm):
        ask(llm, "hi", tools=[LOOK])
        ask(llm, "hi", tools=[LOOK], response_format={"type": "json_object"})
        ask(llm, "hi", tools=[LOOK], tool_choice={"type": "function", "function": {"name": "look"}})

    sampler = Scripted("hello", "{}", call())
    _, attempt = observe(agent, sampler)
    constraints = [request.constraint for request in sampler.requests]
    assert constraints[0] is None
    assert len(set(constraints)) == 3
    assert [each.completion.constraint for each in attempt.calls] == constraints
    assert len(set(sampler.prompts)) == 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "x"}}}},
            "type: x",
        ),
        ({"response_format": {"type": "json_schema"}}, "json_schema must be an object"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [LOOK], "tool_choice": {"type": "function", "function": {"name": "leap"}}}, "'leap'"),
    ],
)
def test_what_cannot_be_enforced_is_refused_and_is_not_the_models_failure(options, reason):
    def agent(llm):
        with pytest.raises(openai.BadRequestError, match=reason):
            ask(llm, "hi", **options)

    _, attempt = observe(agent)
    assert attempt.end == "error"
    assert reason in attempt.feedback


def test_a_client_that_raises_on_a_cut_reply_has_failed_and_not_crashed():
    attempt = play(parse, Scripted('{"value": "austin"}'), task={"max_tokens": 5})
    assert (attempt.end, attempt.success, attempt.crash, attempt.feedback) == ("done", False, None, UNFINISHED)
    assert attempt.metrics == {"crashed": 0}


class Lists(erl.Env):
    """Two turns, each of which should say `c`."""

    def reset(self, task):
        self.turns = 0
        return erl.Start("", task["prompt"], schema=task.get("schema", structured.SCHEMA))

    def step(self, text):
        self.turns += 1
        SEEN.append(text)
        return erl.Step("b", (json.loads(text)["a"] == "c") / 2, done=self.turns == 2)


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    return structured.save(tmp_path_factory.mktemp("writer"))


def config(model, run, env, **more):
    settings = {
        "model": {"name": model, "dtype": "float32"},
        "env": {"run_in": "inline", "train": [{"prompt": "a", "answer": "c"}, {"prompt": "b", "answer": "c"}]} | env,
        "rollout": {"max_turn_tokens": 20, "max_reflection_tokens": 3, "max_context_tokens": 200, "group_size": 8},
        "algorithm.prompts": "bare",
        "sampler.backend": "transformers",
        "train": {"steps": 2, "tasks_per_step": 2, "learning_rate": 1e-3},
        "eval.every": 0,
        "run.dir": str(run),
    }
    return erl.load_config(None, settings | more)


def test_an_env_gets_only_valid_replies_and_every_term_trains_them(writer, tmp_path):
    weights = {"algorithm.weights": {"on_policy": 0.1}, "algorithm.kl": 0.01, "rollout.temperature": 3}
    run = erl.Run(erl.train(config(writer, tmp_path / "run", {"name": Lists}, **weights)))
    for text in SEEN:
        jsonschema.validate(json.loads(text), structured.SCHEMA)
    assert UNFINISHED in [episode["first"]["feedback"] for episode in run.episodes(1)]
    assert any(step["loss/distill"] > 0 for step in run.metrics)
    assert max(step["sampler/mismatch"] for step in run.metrics) < 1e-5


def says_abc(reply, task):
    return float(json.loads(reply)["a"] == "abc")


def test_a_table_learns_under_a_schema_which_a_resumed_run_keeps_as_it_was(writer, tmp_path):
    backwards = structured.SCHEMA | {"properties": dict(reversed(structured.SCHEMA["properties"].items()))}
    table = {"name": "table", "options": {"schema": backwards, "reward": says_abc}}
    more = {"algorithm.name": "rl", "rollout.max_turn_tokens": 30, "train.learning_rate": 3e-3}
    for name, steps in [("whole", 12), ("resumed", 6), ("resumed", 12)]:
        erl.train(config(writer, tmp_path / name, table, **more, **{"train.steps": steps}))
    rewards = [step["reward/first"] for step in read_metrics(tmp_path / "whole")]
    assert rewards[0] < 0.6 < 0.9 < rewards[-1]
    assert tiny.outcome(tmp_path / "whole")["weights"] == tiny.outcome(tmp_path / "resumed")["weights"]


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (
            {"name": "table", "options": {"schema": {"type": "x"}}},
            r"env\.options\.schema cannot be enforced: .*type: x",
        ),
        ({"name": Lists, "train": [{"prompt": "a", "schema": {"not": {}}}] * 2}, r"erl\.Start cannot be enforced"),
        ({"name": Lists, "train": [{"prompt": "a", "schema": "{}"}] * 2}, "a dict as its schema"),
    ],
)
def test_a_bad_schema_of_an_environment_stops_the_run(writer, tmp_path, env, reason):
    with pytest.raises(erl.InputError, match=reason):
        erl.train(config(writer, tmp_path / "run", env))
