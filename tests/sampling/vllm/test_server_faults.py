"""What a real server cannot be made to do at a chosen moment, from a stand-in on loopback."""

import asyncio
import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from erl.config.schema import SamplerConfig
from erl.errors import RunError
from erl.sampling.vllm.client import Needs
from erl.sampling.vllm.server import ServerSampler
from erl.system.processes.ranks import Ranks
from tests.processes import wait_until
from tests.sampling.local.test_sampler import converse

OURS, ITS_OWN = 5, 6  # the token that it samples, by the weights that it has


class StandIn(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.routes, self.mishaps = [], []
        self.restart()

    def restart(self):
        self.token, self.version = ITS_OWN, "default"

    def answer(self, route, body):
        self.routes.append(route)
        if route == "/collective_rpc":
            self.token = OURS
        if route == "/update_weight_version":
            self.version = body["new_version"]
        token = self.token
        if route == "/v1/completions" and self.mishaps:
            status, token = self.mishaps.pop()()
            if status != 200:
                return status, {}
        choice = {"finish_reason": "length", "token_ids": [token], "logprobs": {"token_logprobs": [-1.0]}}
        return 200, {"data": [{}], "success": True, "choices": [choice], "weight_version": self.version}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.server.answer(self.path.partition("?")[0], json.loads(body or "{}"))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: sleep(seconds / 50))
    monkeypatch.setattr("erl.system.http.FIRST_PAUSE", 0.1)
    monkeypatch.setattr("erl.sampling.vllm.server._WATCH_EVERY", 0.05)
    with StandIn() as stand_in:
        threading.Thread(target=stand_in.serve_forever, args=(0.02,)).start()
        yield stand_in
        stand_in.shutdown()


@pytest.fixture
def second_rank(server, tmp_path):
    """Its sampler, with weights. The first rank has no request and no session, as when it waits for the others."""
    barrier, values = threading.Barrier(2, timeout=200), [None, None]

    class ThreadRanks(Ranks):
        def gather(self, value):
            values[self.rank] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

    def start(rank):
        config = SamplerConfig(url=f"http://127.0.0.1:{server.server_port}")
        sampler = ServerSampler(config, tmp_path, ThreadRanks(rank, 2, torch.device("cpu")), torch.float32, Needs(99))
        sampler.load_weights([("w", torch.ones(1))], 1)
        return sampler

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(start, range(2))
    server.routes.clear()
    with contextlib.closing(first), contextlib.closing(second):
        yield second


def sampled(sampler, requests=3):
    return [completion.ids for _, completion in converse(sampler, [[3]] * requests, turns=1)]


def test_a_busy_server_is_asked_again_and_nothing_is_reloaded_or_reset(server, second_rank):
    server.mishaps = [lambda: (429, None), lambda: (503, None)]
    assert sampled(second_rank) == [(OURS,)] * 3
    assert set(server.routes) == {"/v1/completions", "/weight_info"}
    assert server.routes.count("/v1/completions") == 5


def test_after_a_restart_while_idle_one_rank_reloads_once(server, second_rank):
    server.restart()
    assert sampled(second_rank) == [(OURS,)] * 3
    assert server.routes.count("/collective_rpc") == 1


def test_a_reply_that_began_before_the_weights_were_back_is_not_used(server, second_rank):
    def restart_and_answer_late():
        server.restart()
        wait_until(lambda: server.version != "default", seconds=200)
        return 200, ITS_OWN

    server.mishaps = [restart_and_answer_late]
    assert sampled(second_rank, requests=1) == [(OURS,)]


def test_a_server_that_another_run_has_taken_is_left_to_it(server, second_rank):
    server.version = "erl-0a1b2c3d-1-1"
    with pytest.raises(RunError, match="Another run"):
        sampled(second_rank)
    assert "/collective_rpc" not in server.routes
