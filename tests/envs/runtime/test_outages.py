"""What counts as an outage, as real clients raise it and as real programs print it."""

import asyncio
import contextlib
import json
import socket
import sqlite3
import subprocess
import sys
import traceback
import urllib.request

import aiohttp
import httpx
import openai
import pytest
import requests

import erl
from erl.envs.runtime.checks import EnvFault
from erl.envs.runtime.endings import crash_of, crash_of_grader, crash_of_process
from tests import needs
from tests.agents.endpoint.playing import HTTP
from tests.envs.playing import serving

SECONDS = 0.1


async def with_aiohttp(url, seconds):
    async with aiohttp.ClientSession(raise_for_status=True, timeout=aiohttp.ClientTimeout(seconds)) as session:
        await session.get(url)


def with_openai(url, seconds):
    openai.OpenAI(base_url=url, api_key="none", http_client=HTTP, max_retries=0, timeout=seconds).models.list()


CLIENTS = {
    "urllib": lambda url, seconds: urllib.request.build_opener().open(url, timeout=seconds),
    "httpx": lambda url, seconds: httpx.get(url, timeout=seconds, verify=False).raise_for_status(),
    "requests": lambda url, seconds: requests.get(url, timeout=seconds).raise_for_status(),
    "aiohttp": lambda url, seconds: asyncio.run(with_aiohttp(url, seconds)),
    "openai": with_openai,
}


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@contextlib.contextmanager
def service(state):
    """Its address. It refuses connections, stays silent, or answers with a status."""
    if isinstance(state, int):
        with serving(lambda path, body: (state, b"{}")) as url:
            yield url
        return
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        if state == "silent":
            ours.listen()
        yield f"http://127.0.0.1:{ours.getsockname()[1]}"


def raised(function, *arguments):
    try:
        function(*arguments)
    except BaseException as error:
        return error
    pytest.fail("nothing was raised")


def is_fault(rule, *arguments):
    try:
        rule(*arguments)
    except EnvFault:
        return True
    return False


def verdicts(error):
    """On the exception itself, and on a process that it ended."""
    printed = "".join(traceback.format_exception(error))
    return {is_fault(crash_of, error), is_fault(crash_of_process, 1, f"starting\n{printed}")}


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize(
    ("state", "is_outage"), [("refusing", True), ("silent", True), (429, True), (503, True), (400, False), (404, False)]
)
def test_a_clients_own_errors_are_told_apart(client, state, is_outage):
    with service(state) as url:
        assert verdicts(raised(CLIENTS[client], url, SECONDS if state == "silent" else 60)) == {is_outage}


def in_group(error):
    raise ExceptionGroup("outer", [KeyError("a"), ExceptionGroup("inner", [error]), KeyError("b")])


def as_cause(error):
    raise RuntimeError("the tool failed") from error


def as_context(error):
    try:
        raise error
    except Exception:
        sys.exit("giving up")


def from_child(error):
    subprocess.run([sys.executable, "-S", "-c", f"raise {error!r}"], capture_output=True, check=True)


def as_childs_text(error):
    raise RuntimeError("The child said: " + "".join(traceback.format_exception(raised(as_context, error))))


@pytest.mark.parametrize("wrap", [in_group, as_cause, as_context, from_child, as_childs_text])
def test_an_outage_is_found_however_it_is_wrapped(wrap):
    assert is_fault(crash_of, raised(wrap, ConnectionResetError()))
    assert not is_fault(crash_of, raised(wrap, ValueError("bad move")))


@needs.package("grpc")
def test_a_grpc_service_that_is_down_is_an_outage():
    import grpc

    with service("refusing") as url, grpc.insecure_channel(url.removeprefix("http://")) as channel:
        assert verdicts(raised(channel.unary_unary("/tools/Look"), b"")) == {True}


@pytest.mark.parametrize("wrap", [in_group, as_cause])
def test_a_wrapped_request_to_stop_still_stops_the_run(wrap):
    with pytest.raises(erl.RunError, match="no licence"):
        crash_of(raised(wrap, erl.RunError("no licence")))


@pytest.mark.parametrize(
    "error",
    [
        raised(float, "Connection refused, status 503"),
        raised(json.loads, "TimeoutError"),
        raised(sqlite3.connect(":memory:").execute, "SELECT timeout FROM connections"),
        KeyError("ConnectionError"),
        subprocess.TimeoutExpired("the model's program", 5),
    ],
    ids=lambda error: type(error).__name__,
)
def test_the_models_words_and_slow_code_are_no_outage(error):
    assert verdicts(error) == {False}


def test_an_outage_that_a_process_lived_through_does_not_excuse_its_crash():
    logged, fatal = (
        "".join(traceback.format_exception(raised(as_cause, each))) for each in (TimeoutError(), OSError())
    )
    assert crash_of_process(1, f"{logged}retrying\n{fatal}").kind == "RuntimeError"
    assert crash_of_process(2, "Connection refused, retrying\nthe reply has no SQL").kind == "status 2"


@pytest.mark.parametrize(
    ("words", "is_outage"),
    [
        pytest.param(["curl", "-fsS", "URL"], True, marks=needs.program("curl")),
        pytest.param(["node", "--input-type=module", "-e", "await fetch('URL')"], True, marks=needs.program("node")),
        pytest.param(["node", "-e", "JSON.parse('ECONNREFUSED')"], False, marks=needs.program("node")),
        (["sh", "-c", "sh -c 'kill -TERM $$'; exit"], True),
        (["sh", "-c", "exit 255"], False),
    ],
)
def test_other_programs_are_read_too(words, is_outage):
    with service("refusing") as url:
        ended = subprocess.run([word.replace("URL", url) for word in words], capture_output=True, text=True)
    assert is_fault(crash_of_process, ended.returncode, ended.stderr) == is_outage


@pytest.mark.parametrize(
    ("read", "reply", "is_unreadable"),
    [
        (int, "It's " + "long " * 100, True),
        (int, "", True),
        (lambda reply: float(reply.split()[-1]), "It is\nTen.", True),
        (json.loads, "{'a': 1}", True),
        (lambda reply: {"up": 1}[reply.strip().lower()], " Jump\n", True),
        (["up"].index, "jump", True),
        (lambda reply: {}["answer"], "the answer is 4", False),
        (lambda reply: float("n/a"), "4", False),
        (lambda reply: json.loads(""), "4", False),
    ],
)
def test_a_grader_blames_the_model_only_for_a_reply_that_it_rejects(read, reply, is_unreadable):
    assert is_fault(crash_of_grader, raised(read, reply), reply) != is_unreadable
