"""Against a real `vllm serve` on loopback."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
from pathlib import Path

import httpx
import pytest
import torch

import erl
from erl.chat.chat import Chat
from erl.config.schema import SamplerConfig
from erl.runs.history import read_metrics
from erl.sampling.vllm import patches
from erl.sampling.vllm.client import Needs, check_server
from erl.sampling.vllm.server import ServerSampler
from erl.system.loops import run_to_end
from erl.training.step import trainer
from tests import made, needs, structured, tiny
from tests.processes import free_port, wait_until
from tests.sampling.local.test_sampler import assert_drawn_from, converse, prompts
from tests.training.held import assert_every_task_once, held_run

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
def serving(model, port, log, *flags):
    command = tiny.command(
        "vllm", "serve", model, "--port", port, *FLAGS.split(), *SMALL.split(), "--distributed-executor-backend", "uni"
    )
    command += flags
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


def sampler_at(url, folder):
    return ServerSampler(SamplerConfig(url=url), folder, made.ALONE, torch.float32, Needs(99))


def post(url, route, **body):
    headers = {"Authorization": f"Bearer {ENVIRONMENT['VLLM_API_KEY']}"}
    return httpx.request(
        "POST" if body else "GET", url + route, json=body, headers=headers, timeout=200
    ).raise_for_status()


def as_if_restarted(url, model):
    """A restart is the starting weights and no adapter, under the version `default`. This saves the cost of one."""
    for adapter in post(url, "/v1/models").json()["data"][1:]:
        post(url, "/v1/unload_lora_adapter", lora_name=adapter["id"])
    post(url, "/collective_rpc", method="reload_weights", kwargs={"weights_path": model})
    post(url, "/update_weight_version", new_version="default")


def assert_it_samples_as(learner, sampler, folder):
    exported = Path(tempfile.mkdtemp(dir=folder))
    learner.export_model(exported, Chat(tiny.tokenizer()))
    assert_drawn_from(exported, converse(sampler, [[5] * 70 + prompt for prompt in prompts(3)], turns=1))  # cached too


def size_of(model):
    return sum(tensor.nbytes for tensor in tiny.tensors(model).values())


def lines_of(caplog):
    lines = [record.message for record in caplog.records if record.name == "erl.sampling.vllm.transfers"]
    caplog.clear()
    return lines


@pytest.fixture(scope="module")
def frugal(tmp_path_factory):
    """A model, and the address of a server of it that takes patches and adapters, though none on `down_proj`."""
    folder, port = tmp_path_factory.mktemp("frugal"), free_port()
    model = tiny.save(folder / "model", hidden_size=128, intermediate_size=256)
    flags = f"--worker-extension-cls {patches.EXTENSION} --enable-lora --max-lora-rank 8"
    flags += " --lora-target-modules qkv_proj o_proj gate_up_proj"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_API_KEY", ENVIRONMENT["VLLM_API_KEY"])
        patch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
        with serving(model, port, folder / "server.log", *flags.split()):
            yield model, f"http://127.0.0.1:{port}"


@needs.package("vllm")
def test_under_lora_a_step_sends_the_adapter_alone_also_after_a_restart(frugal, tmp_path, caplog):
    model, url = frugal
    other = tiny.save(tmp_path / "other", seed=1, hidden_size=128, intermediate_size=256)
    learner = made.learner(other, "model={lora_rank: 2, lora_targets: [q_proj, v_proj, o_proj, up_proj]}")
    with contextlib.closing(sampler_at(url, tmp_path)) as sampler:
        assert sampler.follow(learner, 0) > size_of(other)
        for version in (1, 2, 3):
            learner.update(made.varied_samples(), 1, 0.01)
            if version == 2:
                as_if_restarted(url, model)
            assert 0 < sampler.follow(learner, version) < size_of(other) / 20
            assert_it_samples_as(learner, sampler, tmp_path)
        assert len(post(url, "/v1/models").json()["data"]) == 2
        as_if_restarted(url, model)
        assert_it_samples_as(learner, sampler, tmp_path)
        assert sampler.follow(learner, 4) == 0
    assert lines_of(caplog) == []


@needs.package("vllm")
def test_an_adapter_that_the_server_would_ignore_in_part_is_merged(frugal, tmp_path, caplog):
    model, url = frugal
    learner = made.learner(model, "model.lora_rank=2")
    learner.update(made.varied_samples(), 1, 0.01)
    with contextlib.closing(sampler_at(url, tmp_path)) as sampler:
        sampler.follow(learner, 1)
        assert_it_samples_as(learner, sampler, tmp_path)
    (line,) = lines_of(caplog)
    assert "ignore the adapter of model.layers.*.mlp.down_proj.weight." in line


@needs.package("vllm")
def test_patches_leave_the_servers_weights_as_whole_ones_do(frugal, tmp_path, caplog):
    model, url = frugal
    learner = made.learner(model)

    def step(version):
        learner.update(made.varied_samples(), 1, 1e-4)
        return sampler.follow(learner, version)

    def checksums():
        return post(url, "/weight_checker", action="checksum").json()["checksums"]

    with contextlib.closing(sampler_at(url, tmp_path)) as sampler:
        sampler.follow(learner, 0)
        as_if_restarted(url, model)
        assert step(1) > size_of(model)
        post(url, "/collective_rpc", method="erl_read_weights", kwargs={"folder": model})  # so its copy is out of date
        assert step(2) > size_of(model)
        assert ["failed a checksum" in line for line in lines_of(caplog)] == [True]
        before = checksums()
        assert 0 < step(3) < 0.8 * size_of(model)  # in float32 nearly every weight changes
        assert 0 < step(4) < 0.8 * size_of(model)
        assert_it_samples_as(learner, sampler, tmp_path)
        patched = checksums()
        sampler.load_weights(learner.weights(checkpoint_format=True), 4)
        assert checksums() == patched != before


@needs.package("vllm")
def test_training_through_a_server_that_then_goes_away(model, settings_for, tmp_path, monkeypatch, caplog):
    port, run = free_port(), tmp_path / "run"
    monkeypatch.setenv("VLLM_API_KEY", ENVIRONMENT["VLLM_API_KEY"])

    def config(*more):
        server = f"sampler={{backend: auto, url: 'http://127.0.0.1:{port}', retries: 1}}"
        return erl.load_config(
            None,
            settings_for(
                server,
                "env.options.dense=true",
                "train={learning_rate: 0.01, guard: false}",
                "run.checkpoint_every=1",
                *more,
            ),
        )

    writer = structured.save(tmp_path / "structured")  # a server is sent ids, and needs its tokenizer only for grammars
    with serving(model, port, tmp_path / "server.log", "--tokenizer", writer) as kill:
        with pytest.raises(erl.InputError, match="--max-model-len"):
            erl.train(config("rollout.max_context_tokens=300"))
        erl.train(config("train.steps=3", "eval={every: 3, samples: 2}"))
        assert [step["sampler/mismatch"] < 1e-4 for step in read_metrics(run)[1:]] == [True] * 3
        assert min(step["sampler/sent_bytes"] for step in read_metrics(run)[1:]) > size_of(model)
        untrained = erl.evaluate(config("eval.samples=2"))  # the server had the trained weights until now
        assert untrained["eval/reward"] == read_metrics(run)[0]["eval/reward"]
        assert_what_it_would_sample_wrongly_is_refused(config, model, tmp_path)
        assert_a_restart_while_idle_is_seen(model, f"http://127.0.0.1:{port}", tmp_path)
        assert_a_plain_server_gets_whole_weights(model, f"http://127.0.0.1:{port}", tmp_path, caplog)
        assert_it_enforces_a_schema(writer, f"http://127.0.0.1:{port}", tmp_path)
        assert_sampling_goes_on_during_the_update(config, tmp_path / "carrying", monkeypatch)
        assert_it_learns_at_a_lag(config, tmp_path / "lagging")

        killer = threading.Thread(target=lambda: (wait_until((run / "checkpoints" / "step-000004").exists), kill()))
        killer.start()
        with pytest.raises(erl.RunError, match=r"vLLM server .* keeps failing"):
            erl.train(config("train.steps=1000"))
        killer.join()
    reached = read_metrics(run)[-1]["step"]
    erl.train(config(f"train.steps={reached + 1}", "sampler={backend: transformers, url: null}"))
    assert [step["step"] for step in read_metrics(run)] == list(range(reached + 2))
    assert not list(run.glob("weights-*"))


def assert_what_it_would_sample_wrongly_is_refused(config, model, folder):
    for kind, rank, reason in [
        ("gpt_oss", 0, "attention sinks, which this run trains"),
        ("gpt_oss", 2, "on a CPU, a vLLM server corrupts"),
        ("phi", 2, "output bias, and this one began with"),
    ]:
        other = tiny.save(folder / kind, kind)
        with pytest.raises(erl.InputError, match=reason):
            erl.train(config(f"model={{name: {other}, lora_rank: {rank}}}", f"run.dir={folder}/refused"))
    run_to_end(check_server(config().sampler, Needs(99, "phi", origins=[model])))


def assert_a_restart_while_idle_is_seen(model, url, folder):
    other = tiny.save(folder / "other", seed=1)
    sampler = sampler_at(url, folder)
    with contextlib.closing(sampler):
        sampler.load_weights(tiny.tensors(other).items(), 1)
        as_if_restarted(url, model)
        assert_drawn_from(other, converse(sampler, prompts(3), turns=1))


def assert_a_plain_server_gets_whole_weights(model, url, folder, caplog):
    caplog.clear()
    for rank, advice in [
        (0, f"--worker-extension-cls {patches.EXTENSION}."),
        (12, "--enable-lora --max-lora-rank 16."),
    ]:
        learner = made.learner(model, f"model.lora_rank={rank}")
        with contextlib.closing(sampler_at(url, folder)) as sampler:
            sampler.follow(learner, 0)
            learner.update(made.varied_samples(), 1, 0.01)
            assert sampler.follow(learner, 1) > size_of(model)
            assert sampler.follow(learner, 2) == 0
            assert_it_samples_as(learner, sampler, folder)
        assert [line.endswith(advice) for line in lines_of(caplog)] == [True]


def assert_it_enforces_a_schema(model, url, folder):
    with contextlib.closing(sampler_at(url, folder)) as sampler:
        sampler.load_weights(tiny.tensors(model).items(), 1)
        structured.assert_enforced_and_scored_alike(sampler, made.learner(model))


def assert_sampling_goes_on_during_the_update(config, run, monkeypatch):
    update = trainer.update

    def update_once_a_held_group_has_sampled_again(*arguments):
        run.with_name("updating").touch()
        wait_until(run.with_name("answered").exists, seconds=200)
        return update(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "update", update_once_a_held_group_has_sampled_again)
        erl.train(config(*held_run(run, 3, 2, {"1.0": {"until": "updating"}}), f"run.dir={run}"))
    assert_every_task_once(run, 3, 2)


def assert_it_learns_at_a_lag(config, run):
    quick = ["algorithm.name=rl", "train={tasks_per_step: 9, learning_rate: 2e-3}", "eval={every: 10, samples: 4}"]
    erl.train(config(*tiny.LEARN, *quick, "rollout.max_staleness=3", "run.checkpoint_every=0", f"run.dir={run}"))
    first, *steps = read_metrics(run)
    assert first["eval/success"] < 0.2 < 0.8 < steps[-1]["eval/success"]
    assert max(step["lag/max"] for step in steps) >= 1
    assert max(step["sampler/mismatch"] for step in steps) < 1e-4
