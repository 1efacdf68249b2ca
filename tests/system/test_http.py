import contextlib
import email.utils
import http.server
import json
import random
import threading
import time

import pytest

from erl.config.schema import SamplerConfig
from erl.errors import InputError
from erl.sampling.vllm.server import connect
from erl.system.addresses import is_local
from erl.system.http import Client, Server, ServerFailed, ask
from erl.system.loops import run_to_end

DONE = 200, {"done": True}, {}


class Listener(http.server.ThreadingHTTPServer):
    request_queue_size = 128


@pytest.fixture
def serve(monkeypatch):
    """The URL of a server, and when each request came. `answer()` gives the status, JSON or chunks, and headers."""
    monkeypatch.setattr("erl.system.http.FIRST_PAUSE", 0.01)
    monkeypatch.setattr("erl.system.http._clients", {})
    servers = contextlib.ExitStack()

    def start(answer):
        arrivals = []

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                self.rfile.read(int(self.headers["content-length"] or 0))
                arrivals.append(time.monotonic())
                status, content, headers = answer()
                with contextlib.suppress(ConnectionError):
                    self.send_response(status)
                    for name, value in headers.items():
                        self.send_header(name, value)
                    self.end_headers()
                    for chunk in [json.dumps(content).encode()] if isinstance(content, dict) else content:
                        self.wfile.write(chunk)

            def log_message(self, *arguments):
                pass

        server = servers.enter_context(Listener(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}", arrivals

    with servers:
        yield start


def in_turn(*answers):
    answers = list(answers)
    return lambda: answers.pop(0) if len(answers) > 1 else answers[0]


def post(url, timeout=30, retries=0, **more):
    return Server("mock", url, timeout, retries, **more).submit(Client.call, "POST")


def test_the_deadline_holds_while_a_server_trickles(serve):
    def spaces():
        for _ in range(400):
            yield b" "
            time.sleep(0.05)
        yield b"{}"

    url, _ = serve(lambda: (200, spaces(), {}))
    with pytest.raises(ServerFailed, match=r"no whole answer within 0\.3 s"):
        post(url, timeout=0.3).result()


def test_a_rate_limit_costs_no_call_its_tries_and_is_waited_out_together(serve):
    admitted, lock = [], threading.Lock()

    def four_at_a_time():
        with lock:
            if sum(time.monotonic() - moment < 0.1 for moment in admitted) >= 4:
                return 429, {}, {"Retry-After": "0.1"}
            admitted.append(time.monotonic())
        return DONE

    url, _ = serve(four_at_a_time)
    assert [call.result() for call in [post(url) for _ in range(24)]] == [{"done": True}] * 24


@pytest.mark.parametrize("as_date", [False, True])
def test_a_429_holds_back_other_calls_for_as_long_as_it_asks(serve, caplog, as_date):
    def limited():
        wait = email.utils.formatdate(time.time() + 2, usegmt=True) if as_date else "1"  # a date has whole seconds
        return DONE if len(arrivals) > 1 else (429, {"error": "Slow down."}, {"Retry-After": wait})

    url, arrivals = serve(limited)
    first = post(url)
    while "limits its rate (status 429: Slow down.)" not in caplog.text and not first.done():
        time.sleep(0.01)
    assert post(url).result() == first.result()
    assert len(arrivals) == 3
    assert arrivals[1] - arrivals[0] >= 1


def test_a_server_that_only_says_429_is_given_up_by_every_call(serve):
    url, _ = serve(lambda: (429, {"error": {"message": "No credit."}}, {}))
    for call in [post(url, timeout=1, retries=1) for _ in range(8)]:
        with pytest.raises(ServerFailed, match="status 429: No credit"):
            call.result(60)


def test_a_wait_that_outlasts_all_tries_is_not_begun(serve):
    url, arrivals = serve(lambda: (429, {}, {"Retry-After": "86400"}))
    with pytest.raises(ServerFailed, match="asks for a wait of 86,400 s"):
        post(url, retries=3).result(60)
    assert len(arrivals) == 1


def test_pauses_grow_and_leave_the_users_random_numbers_alone(serve):
    url, arrivals = serve(in_turn((503, {}, {}), (200, [b"<html>"], {}), (408, {}, {"Retry-After": "soon"}), DONE))
    state = random.getstate()
    assert post(url, retries=3).result() == {"done": True}
    assert arrivals[3] - arrivals[2] >= 0.04
    assert random.getstate() == state


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ((500, {"error": {"message": "Out of\nmemory.", "code": 7}}, {}), "status 500: Out of memory."),
        ((404, {"detail": "Not Found"}, {}), "status 404: Not Found"),
        ((502, [b"Bad gateway"], {}), "status 502: Bad gateway"),
        ((308, [], {"Location": "/v2"}), "status 308: /v2"),
        ((400, {"error": "No budget for Bearer sesame"}, {}), "status 400: No budget for Bearer (hidden)"),
    ],
)
def test_a_failure_gives_the_servers_reason_without_the_key(serve, monkeypatch, answer, reason):
    monkeypatch.setenv("MINE", "sesame")
    url, _ = serve(lambda: answer)
    with pytest.raises(ConnectionError) as caught:
        post(url, key_variable="MINE").result()
    assert str(caught.value) == f"The mock at {url} failed ({reason})"


def test_no_more_calls_run_at_once_than_allowed(serve):
    running, seen = [], []

    def slowly():
        running.append(None)
        seen.append(len(running))
        time.sleep(0.02)
        running.pop()
        return DONE

    url, _ = serve(slowly)
    assert all(call.result() for call in [post(url, concurrency=2) for _ in range(8)])
    assert max(seen) <= 2


def test_loopback_is_reached_without_the_proxy(serve, monkeypatch):
    proxy, at_proxy = serve(lambda: DONE)
    url, at_server = serve(lambda: (401, {"error": "Unauthorized"}, {}))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", proxy)

    async def call():
        async with connect(SamplerConfig(url=url)) as client:
            await client.call("POST", "/v1/completions")

    with pytest.raises(InputError, match=r"Unauthorized\)\. Set VLLM_API_KEY"):
        run_to_end(call())
    assert (len(at_proxy), len(at_server)) == (0, 1)


def test_loopback_is_known_in_all_its_spellings():
    hosts = ["LOCALHOST", "localhost.", "judge.localhost", "127.0.1.1", "0.0.0.0", "[::1]", "[::ffff:127.0.0.1]"]
    assert [host for host in hosts if not is_local(f"http://{host}:8000/v1")] == []
    assert not any(is_local(f"http://{host}") for host in ["192.0.2.1", "localhost.example", "127.0.0.1.example"])


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (None, ""),
        (
            [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Go "}, {"type": "text", "text": "on."}],
            "Go on.",
        ),
    ],
)
def test_a_chats_content_may_be_null_or_in_parts(serve, content, text):
    url, _ = serve(lambda: (200, {"choices": [{"message": {"content": content}}]}, {}))
    assert Server("mock", url, 30, 0).submit(ask, {}).result().text == text


def test_an_error_under_status_200_is_no_completion(serve):
    url, _ = serve(lambda: (200, {"error": {"message": "The provider is down."}}, {}))
    with pytest.raises(ServerFailed, match="not 'The provider is down"):
        Server("mock", url, 30, 0).submit(ask, {}).result()
