"""Against a real `vllm serve` on loopback."""

import contextlib
import os
import signal
import subprocess
import threading

import httpx
import pytest

import erl
from erl.runs.reading import read_metrics
from tests import needs, tiny
from tests.processes import free_port, wait_until

ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_API_KEY": "a-key-for-this-test",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
}
FLAGS = "--host 127.0.0.1 --logprobs-mode processed_logprobs --generation-config vllm --dtype float32 --enforce-eager"
FLAGS += " --no-enable-chunked-prefill"  # on a CPU that fails with seeded requests
SMALL = "--block-size 32 --kv-cache-memory-bytes 50000000 --gpu-memory-utilization 0.05 --max-model-len 256"


@contextlib.contextmanager
def serving(model, port, log):
    command = tiny.command(
        "vllm", "serve", model, "--port", port, *FLAGS.split(), *SMALL.split(), "--distributed-executor-backend", "uni"
    )
    with log.open("w") as output:
        server = subprocess.Popen(command, env=os.environ | ENVIRONMENT, stdout=output, stderr=output, process_group=0)

    def answers():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health").is_success

    try:
        wait_until(answers, server)
        yield lambda: os.killpg(server.pid, signal.SIGKILL)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@needs.package("vllm")
def test_training_through_a_server_that_then_goes_away(model, settings_for, tmp_path, monkeypatch):
    port, run = free_port(), tmp_path / "run"
    monkeypatch.setenv("VLLM_API_KEY", ENVIRONMENT["VLLM_API_KEY"])

    def config(*more):
        server = f"sampler={{backend: auto, url: 'http://127.0.0.1:{port}', retries: 1}}"
        return erl.load_config(
            None,
            settings_for(server, "env.options.dense=true", "train.learning_rate=0.01", "run.checkpoint_every=1", *more),
        )

    with serving(model, port, tmp_path / "server.log") as kill:
        with pytest.raises(erl.InputError, match="--max-model-len"):
            erl.train(config("rollout.max_context_tokens=300"))
        erl.train(config("train.steps=3", "eval={every: 3, samples: 2}"))
        assert [step["sampler/mismatch"] < 1e-4 for step in read_metrics(run)[1:]] == [True] * 3
        untrained = erl.evaluate(config("eval.samples=2"))  # the server had the trained weights until now
        assert untrained["eval/reward"] == read_metrics(run)[0]["eval/reward"]

        killer = threading.Thread(target=lambda: (wait_until((run / "checkpoints" / "step-000004").exists), kill()))
        killer.start()
        with pytest.raises(erl.RunError, match=r"vLLM server .* failed 2 times"):
            erl.train(config("train.steps=1000"))
        killer.join()
    reached = read_metrics(run)[-1]["step"]
    erl.train(config(f"train.steps={reached + 1}", "sampler={backend: transformers, url: null}"))
    assert [step["step"] for step in read_metrics(run)] == list(range(reached + 2))
    assert not list(run.glob("weights-*"))


def test_a_server_that_may_have_restarted_gets_the_weights_again_before_it_samples(tmp_path, monkeypatch):
    import torch

    from erl.config.schema import SamplerConfig
    from erl.sampling.server import ServerSampler
    from tests import made
    from tests.sampling.test_transformers import converse

    routes = []

    async def request(self, method, route, json):
        routes.append(route.partition("?")[0])
        if len(routes) == 4:
            raise httpx.ConnectError("gone")
        choice = {"finish_reason": "length", "token_ids": [5], "logprobs": {"token_logprobs": [-1.0]}}
        return httpx.Response(200, json={"data": [{}], "success": True, "choices": [choice]})

    monkeypatch.setattr(httpx.AsyncClient, "request", request)
    sampler = ServerSampler(SamplerConfig(url="http://127.0.0.1:1"), tmp_path, made.ALONE, torch.float32, 99)
    sampler.load_weights([("w", torch.ones(1))], 1)
    converse(sampler, [[3]], turns=1)
    assert routes[1:] == ["/collective_rpc", "/reset_prefix_cache", "/v1/completions"] * 2
