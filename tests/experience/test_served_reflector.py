"""A reflector on an OpenAI-compatible server."""

import contextlib
import http.server
import json
import threading

import pytest

import erl
from erl.cli import evaluate
from erl.errors import RunError
from erl.runs.history import read_episodes, read_metrics
from erl.runs.settings import config_to_evaluate
from tests import made


@pytest.fixture
def serve(monkeypatch):
    """The setting for a server that gives these statuses in turn and the last for ever, and its requests."""
    monkeypatch.setattr("erl.system.http.FIRST_PAUSE", 0)
    monkeypatch.setenv("ERL_REFLECTOR_API_KEY", "a-key-for-this-test")
    servers = contextlib.ExitStack()

    def start(*statuses, refuses=()):
        requests = []

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["content-length"])))
                requests.append(body | {"path": self.path, "key": self.headers["authorization"]})
                choice = {"message": {"content": "<think>star</think> sun moon"}, "finish_reason": "stop"}
                status = statuses[min(len(requests), len(statuses)) - 1]
                answer = {"choices": [choice], "usage": {"completion_tokens": 7}}
                if refused := [name for name in refuses if name in body]:
                    status, answer = 400, {"error": {"message": f"Unsupported parameter: '{refused[0]}'."}}
                with contextlib.suppress(ConnectionError):
                    self.send_response(status)
                    self.end_headers()
                    self.wfile.write(json.dumps(answer if status == 200 or refused else {}).encode())

            def log_message(self, *arguments):
                pass

        server = servers.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.callback(server.shutdown)
        return f"algorithm.reflector=http://127.0.0.1:{server.server_port}/v1", requests

    with servers:
        yield start


@pytest.fixture
def train(settings_for):
    def run(*overrides):
        short = ["train={steps: 1, tasks_per_step: 2}", "algorithm.reflector_server.concurrency=2"]
        return erl.train(erl.load_config(None, settings_for(*short, *overrides)))

    return run


def test_the_server_writes_the_lessons_and_a_run_folder_never_calls_it_unasked(serve, train, capsys):
    url, requests = serve(200, 429, 200)
    run = train(url, "algorithm.reflector_server={model: wise, request: {temperature: null, seed: 1}}")
    retried = [episode for episode in read_episodes(run, 1) if episode["second"]]
    assert {(each["second"]["system"], each["reflection"]["trained"]) for each in retried} == {("sun moon", False)}
    (metrics,) = read_metrics(run)
    assert (metrics["tokens/reflector"], metrics["loss/reflection"]) == (7 * len(retried), 0)
    assert len(requests) == len(retried) + 2
    (message,) = requests[-1].pop("messages")
    assert message["content"].endswith("reflect")
    assert requests[-1] == {
        "model": "wise",
        "max_tokens": 3,
        "seed": 1,
        "path": "/v1/chat/completions",
        "key": "Bearer a-key-for-this-test",
    }
    assert not any(b"a-key-for-this-test" in file.read_bytes() for file in run.rglob("*") if file.is_file())

    requests.clear()
    assert not evaluate.main([str(run), "eval.samples=1"])
    assert evaluate.main([str(run), "--probe"])
    assert f"add this to the command: {url}" in " ".join(capsys.readouterr().err.split())
    assert not requests
    assert not evaluate.main([str(run), "--probe", "eval.samples=1", url])
    assert requests

    stored = run / "config.yaml"
    stored.write_text(stored.read_text().replace("ERL_REFLECTOR_API_KEY", "ANOTHER_VARIABLE"))
    with pytest.raises(erl.InputError, match="key_variable=ANOTHER_VARIABLE"):
        config_to_evaluate(run, [url], with_reflector=True)


def test_a_transcript_that_the_server_refuses_is_a_malformed_reflection(serve, train):
    (metrics,) = read_metrics(train(serve(200, 400, 200)[0]))
    assert metrics["reflection/malformed"] == 1


@pytest.mark.parametrize(
    ("statuses", "problem"),
    [([404], "Start its server"), ([401], "Set ERL_REFLECTOR_API_KEY"), ([200, 503], "that its server is up")],
)
def test_a_server_that_does_not_work_ends_the_run(serve, train, statuses, problem):
    with pytest.raises(RunError, match=problem):
        train(serve(*statuses)[0])


def test_a_reasoning_model_gets_the_fields_that_it_takes(serve, train):
    url, requests = serve(200, refuses=["max_tokens", "temperature"])
    (metrics,) = read_metrics(train(url))
    assert metrics["reflection/malformed"] == 0
    taken = [request.keys() - {"messages", "path", "key"} for request in requests[2:]]
    assert len(taken) > 1
    assert all(fields == {"max_completion_tokens"} for fields in taken)
    assert requests[-1]["max_completion_tokens"] == 3


def test_a_field_of_the_users_that_is_refused_is_not_dropped(serve, train):
    url, _ = serve(200, refuses=["temperature"])
    with pytest.raises(RunError, match=r"Unsupported parameter: 'temperature'.*reflector_server\.request"):
        train(url, "algorithm.reflector_server.request={temperature: 0}")


def test_a_key_that_is_not_there_is_refused_at_once(serve, train):
    url, requests = serve(200)
    with pytest.raises(erl.InputError, match="variable that is set"):
        train(url, "algorithm.reflector_server.key_variable=NOT_SET_ANYWHERE")
    assert not requests


@pytest.mark.parametrize(
    ("value", "problem"), [("frozn", "policy, frozen or"), ("http://me:pw@host/v1", "no password")]
)
def test_a_bad_address_is_refused(value, problem):
    with pytest.raises(erl.InputError, match=problem):
        made.config(f"algorithm.reflector={value}")
