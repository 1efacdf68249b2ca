"""examples/sql, from a random model to `vllm serve`, as docs/agents.md and docs/evaluation.md have it."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import httpx
import openai
import pytest

import erl
from erl.envs.programs.program import Llm
from erl.planning.preflight import read_for_evaluation
from erl.runs.history import read_metrics
from erl.system.processes.ranks import join_ranks
from erl.system.user_code import load_object
from erl.training.parts import open_parts
from tests import needs
from tests.agents.endpoint import clients, harnesses, playing
from tests.processes import free_port
from tests.sampling.vllm import test_server

EXAMPLE = needs.ROOT / "examples" / "sql"
RECIPE = "examples/sql/recipe.yaml"
AS_ENV = "env.name=examples/sql/env.py:Sql"
WARM = ["model.name=runs/sql/sft", "sft={steps: 0, data: null}"]
TRAINED = ["model.name=runs/sql", "sft={steps: 0, data: null}"]


def example(reference):
    return load_object(f"{EXAMPLE}/{reference}", "example")


@pytest.fixture(scope="module", autouse=True)
def checkout(tmp_path_factory):
    """The current folder, which has the example and its data."""
    folder = tmp_path_factory.mktemp("checkout")
    (folder / "examples").symlink_to(EXAMPLE.parent)
    with contextlib.chdir(folder):
        example("make_data.py:make_data")(Path("data/sql"))
        yield folder


@pytest.fixture(scope="module")
def trained(checkout):
    example("make_tiny_model.py:make_tiny_model")(Path("data/sql"))
    return erl.train(erl.load_config(RECIPE))


def played(*overrides):
    """A greedy attempt at each held-out task."""
    inputs = read_for_evaluation(erl.load_config(RECIPE, [*overrides, "eval={samples: 1, temperature: 0}"]))
    with open_parts(inputs, join_ranks()) as parts:
        return [(task, attempt) for task, (attempt,) in parts.play_evaluation()]


def assert_learned(run):
    first, *steps = read_metrics(Path(run))
    assert first["eval/success"] < 0.5 < 0.8 < steps[-1]["eval/success"]  # a query drawn by lot is right 1 time in 3
    assert max(step["sampler/mismatch"] for step in steps) < 1e-4


def test_the_openai_agent_learns_to_send_the_right_query(trained):
    assert_learned(trained)
    right = [attempt.calls[0].observation == task.data["answer"] for task, attempt in played(*TRAINED)]
    assert sum(right) > 0.7 * len(right)


def test_the_env_form_learns_and_gives_the_same_ids(trained):
    assert_learned(erl.train(erl.load_config(RECIPE, [*WARM, AS_ENV, "run.dir=runs/env"])))
    as_agent, as_env = (
        [[(call.added_ids, call.completion.ids) for call in attempt.calls] for _, attempt in played(*TRAINED, *form)]
        for form in ([], [AS_ENV])
    )
    assert as_agent == as_env


@needs.package("vllm")
def test_both_forms_learn_through_vllm(trained):
    common = [*WARM, "sampler={backend: vllm, cache_gb: 0.1}"]
    runs = [[*common, "run.dir=runs/vllm-agent"], [*common, AS_ENV, "run.dir=runs/vllm-env"]]
    command = [sys.executable, Path(__file__).with_name("with_vllm.py"), json.dumps(runs)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    assert_learned("runs/vllm-agent")
    assert_learned("runs/vllm-env")


def prompts_in_training(agent, monkeypatch):
    """For the first held-out task: it, and the prompt ids of each call that `agent(task, llm)` makes."""
    monkeypatch.setattr(playing, "functions", [agent])
    function = f"env.options.function={playing.__name__}:latest_function"
    ((task, attempt),) = played(
        *TRAINED, function, "env.max_turns=6", "eval.tasks=1", "rollout.max_context_tokens=1024"
    )
    assert attempt.crash is None
    rows = {}
    prompts = []
    for call in attempt.calls:
        prompts.append(rows.get(call.row, ()) + call.added_ids)
        rows[call.row] = prompts[-1] + call.completion.ids
    return task, prompts


def assert_each_api_is_served_as_it_is_trained(server, monkeypatch):
    """Only chat completions can return their prompt's ids. For each API, /render gives those of a request."""
    sent = []

    def converse(task, llm):
        for api in (clients.Chat, clients.Responses, clients.Messages):
            query = example("agent.py:QUERY")["function"]
            conversation = api(llm, example("shop.py:SYSTEM"), query, extra_body={"temperature": 0})
            _, (arguments,) = conversation.say(task["question"])
            conversation.say(example("shop.py:run_sql")(task["database"], arguments["sql"]))
        return 1.0

    def post(llm, path, body):
        headers = {"Authorization": f"Bearer {llm.api_key}"}
        response = httpx.post(llm.anthropic_base_url + path, json=body, headers=headers, timeout=600, trust_env=False)
        assert response.is_success, response.text
        return response.json()

    def rendered(path, body):
        return tuple(post(server, f"{path}/render", body | {"model": server.model})["token_ids"])

    task, trained = prompts_in_training(converse, monkeypatch)
    for http in (clients.OPENAI_HTTP, clients.ANTHROPIC_HTTP):
        monkeypatch.setitem(http.event_hooks, "request", [sent.append])
    converse(task.data, server)
    assert len(trained) == 6
    assert [rendered(request.url.path, json.loads(request.content)) for request in sent] == trained

    bodies = {
        "/v1/chat/completions": harnesses.CHAT | {"max_tokens": 1},
        "/v1/responses": harnesses.CODEX | {"max_output_tokens": 1},
        "/v1/messages": harnesses.CLAUDE_CODE | {"max_tokens": 1},
    }
    # This template has no field for a thought, so its server has no parser that would give the client one.
    bodies = json.loads(json.dumps(bodies).replace('"Hm."', '""'))
    _, trained = prompts_in_training(lambda _, llm: len([post(llm, *each) for each in bodies.items()]), monkeypatch)
    assert [rendered(*each) for each in bodies.items()] == trained


@needs.package("vllm")
def test_vllm_serve_gets_the_prompt_ids_of_training_and_can_be_the_sampler(trained, checkout, monkeypatch):
    key = test_server.ENVIRONMENT["VLLM_API_KEY"]
    monkeypatch.setenv("VLLM_API_KEY", key)
    flags = "--enable-auto-tool-choice --tool-call-parser hermes --enable-scale-out --max-model-len 1024"
    monkeypatch.setattr(test_server, "SMALL", f"{test_server.SMALL} {flags}")
    port = free_port()
    address = f"http://127.0.0.1:{port}"
    client = openai.OpenAI(
        base_url=f"{address}/v1", api_key=key, http_client=openai.DefaultHttpxClient(trust_env=False)
    )
    create = client.chat.completions.create
    served = []

    def create_greedily(**request):
        completion = create(**request, temperature=0, extra_body={"return_token_ids": True})
        served.append(tuple(completion.prompt_token_ids))
        return completion

    monkeypatch.setattr(client.chat.completions, "create", create_greedily)
    model = str(trained / "model")
    with test_server.serving(model, port, checkout / "server.log"):
        for task, attempt in played(*TRAINED, "eval.tasks=8"):
            served.clear()
            reply = example("agent.py:ask")(client, model, task.data["database"], task.data["question"])
            query, answer = attempt.calls
            assert served == [query.added_ids, query.added_ids + query.completion.ids + answer.added_ids]
            assert reply == answer.reply.text
        assert_each_api_is_served_as_it_is_trained(Llm(f"{address}/v1", key, model), monkeypatch)

        short = ["train={steps: 2, tasks_per_step: 2}", "eval={every: 0, stop_at: null}", "run.dir=runs/server"]
        reflecting = ["algorithm={name: erl, prompts: bare}", "rollout.max_reflection_tokens=2"]
        run = erl.train(erl.load_config(RECIPE, [*WARM, *short, *reflecting, f"sampler.url={address}"]))
    assert [step["sampler/mismatch"] < 1e-4 for step in read_metrics(run)] == [True, True]


@pytest.mark.parametrize(
    "sql",
    [
        "DROP TABLE products",
        "ATTACH 'other.db' AS other",
        "VACUUM INTO 'other.db'",
        "SELECT 1; SELECT 2",
        "SELECT zeroblob(100000000)",
        "SELECT count(*) FROM orders a, orders b, orders c, orders d, orders e, orders f",
    ],
)
def test_a_query_can_only_read_and_not_for_long(sql):
    run_sql = example("shop.py:run_sql")
    assert run_sql("data/sql/shop.db", sql).startswith("Error")
    assert run_sql("data/sql/shop.db", "SELECT count(*) FROM products") == "8"
    assert not Path("other.db").exists()
