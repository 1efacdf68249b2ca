"""Two ranks, as two torchrun nodes on loopback, under real DeepSpeed."""

import os
import shutil
import subprocess

import pytest
import torch
from pytest import approx

import erl
from erl.runs.history import read_episodes, read_metrics
from tests import made, naive, needs, tiny
from tests.learning.on_two_ranks import COMMON, RUNS, lopsided, sparse
from tests.learning.test_teachers import taught_gradient
from tests.processes import free_port

pytestmark = [needs.package("deepspeed"), needs.package("vllm")]
stages = pytest.mark.parametrize("stage", range(4))


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("ranks"), free_port()
    meeting = [
        "--nnodes=2",
        "--nproc-per-node=1",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        "--local-addr=127.0.0.1",
    ]
    with (folder / "log").open("w") as log:
        nodes = [
            subprocess.Popen(
                tiny.command(
                    "torchrun", *meeting, f"--node-rank={node}", "-m", "tests.learning.on_two_ranks", model, folder
                ),
                cwd=needs.ROOT,
                env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
                stdout=log,
                stderr=log,
            )
            for node in range(2)
        ]
    try:
        assert [node.wait(timeout=1200) for node in nodes] == [0, 0], (folder / "log").read_text()[-12000:]
    finally:
        for node in nodes:
            node.terminate()
    return folder


@pytest.fixture(scope="module")
def found(folder):
    return torch.load(folder / "found.pt")


def naive_gradient(model, samples):
    plain = naive.load(model)
    return naive.gradient(plain, sum(naive.sample_loss(plain, each) for each in samples) / 11)


@stages
def test_uneven_work_gives_the_gradient_of_one_naive_batch(found, model, stage):
    varied = made.varied_samples()
    cases = {"varied": varied, "one row": varied[:1], "one row, recomputed": sparse(), "lopsided": lopsided()}
    if stage:
        cases["offload"] = varied
    for name, samples in cases.items():
        assert naive.gap(found[stage][name]["gradient"], naive_gradient(model, samples)) < 1e-5, name


@pytest.mark.parametrize("stage", [2, 3])
def test_the_teachers_term_has_the_naive_gradient(found, model, stage):
    assert naive.gap(found[stage]["taught"], taught_gradient(model, model)) < 1e-4


@stages
def test_in_bfloat16_it_is_one_ranks_gradient_within_rounding(found, model, stage):
    alone = made.learner(model, "model.dtype=bfloat16")
    alone.update(made.varied_samples(), 11, 1e-3)
    assert naive.gap(found[stage]["bfloat16"]["gradient"], made.first_gradient(alone)) < 0.02


def test_shards_travel_in_bfloat16_and_neither_gradients_nor_exported_weights_are_rounded(found, model):
    for each in found["sharded"]:
        assert torch.bfloat16 in each["gathered"]
        assert each["reduced"] == [torch.float32]
        assert all(torch.equal(each["weights"][name], tensor) for name, tensor in tiny.tensors(model).items())


def test_a_sharded_reference_scores_as_a_whole_one_and_keeps_no_matrix(found, model):
    expected = made.learner(model, "model.dtype=bfloat16", reference=True).reference_logprobs(made.varied_samples())
    sharded = found["sharded"][0]
    assert torch.cat(sharded["reference"]).tolist() == approx([value for row in expected for value in row], abs=0.03)
    assert sharded["held"] == 0


@stages
def test_512_micro_gradients_add_up_in_bfloat16(found, stage):
    assert found[stage]["sum"].flatten().tolist() == approx([512 * 0.75] * 4, rel=1e-4)


@stages
def test_a_gradient_that_is_not_finite_leaves_weights_and_optimiser_untouched(found, model, stage):
    assert found[stage]["after nan"]["dropped"]
    assert naive.gap(found[stage]["after nan"]["gradient"], naive_gradient(model, made.varied_samples())) < 1e-5


@stages
def test_clipping_comes_before_the_step(found, model, stage):
    expected = naive_gradient(model, made.varied_samples())
    norm = float(sum(each.square().sum() for each in expected.values()).sqrt())
    assert found[stage]["clipped"]["norm"] == approx(norm, rel=1e-4)
    assert (
        naive.gap(found[stage]["clipped"]["gradient"], {name: each * 0.01 / norm for name, each in expected.items()})
        < 1e-3
    )


@stages
def test_lora_and_the_critic_have_one_ranks_gradient(found, model, stage):
    adapted, criticised = made.learner(model, "model.lora_rank=4"), made.learner(model, critic=True)
    adapted.update(made.varied_samples(), 11, 1e-3)
    criticised.update_critic([each for each in made.varied_samples() if each.returns is not None], 11, 1e-3)
    assert naive.gap(found[stage]["lora"]["gradient"], made.first_gradient(adapted)) < 1e-5
    assert naive.gap(found[stage]["critic"]["gradient"], made.first_gradient(criticised, "critic")) < 1e-5


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_is_the_same_run(folder, name):
    assert tiny.outcome(folder / f"{name}-resumed") == tiny.outcome(folder / name)


@pytest.mark.parametrize("name", [*RUNS, "vllm"])
def test_what_was_sampled_is_what_is_trained_and_the_model_is_whole(folder, model, name):
    assert [step["sampler/mismatch"] < 1e-4 and step["updates/done"] for step in read_metrics(folder / name)[1:]] == [
        1
    ] * 3
    assert {k: v.shape for k, v in tiny.tensors(folder / name / "model").items()} == {
        k: v.shape for k, v in tiny.tensors(model).items()
    }


def moments(run, step):
    stored = tiny.tensors(run / "checkpoints" / f"step-{step:06d}", "policy")
    return {name: tensor for name, tensor in stored.items() if name.endswith(".exp_avg")}


@pytest.mark.parametrize("name", RUNS)
def test_one_rank_samples_the_same_episodes_and_can_resume_the_run_of_two(folder, model, name):
    def train(run, steps):
        overrides = tiny.overrides(
            model,
            folder / run,
            *COMMON,
            *RUNS[name][1],
            "train={offload: false, zero_stage: auto}",
            f"train.steps={steps}",
        )
        return erl.train(erl.load_config(None, overrides))

    def tokens(run, step):
        return [[turn["token_ids"] for turn in episode["first"]["turns"]] for episode in read_episodes(run, step)]

    alone = train(f"{name}-alone", 1)
    assert tokens(alone, 1) == tokens(folder / name, 1)
    assert len({str(each) for each in tokens(alone, 1)}) > 8  # members do not share a seed
    assert naive.gap(moments(alone, 1), moments(folder / name, 1)) < 1e-5
    shutil.rmtree(shutil.copytree(folder / name, folder / f"{name}-moved") / "checkpoints" / "step-000003")
    assert naive.gap(moments(train(f"{name}-moved", 3), 3), moments(folder / name, 3)) < 1e-4


def test_zero_3_on_one_rank_gives_the_gradient_of_no_deepspeed(settings_for, tmp_path):
    short = ["env.options.dense=true", "train.steps=1"]
    tiny.run("erl-train", *settings_for(*short, "train.zero_stage=3", tiny.sharding_everything(tmp_path), run="zero"))
    plain = erl.train(erl.load_config(None, settings_for(*short)))
    assert naive.gap(moments(tmp_path / "zero", 1), moments(plain, 1)) < 1e-5


def test_two_colocated_engines_give_the_gradient_of_one(folder, model):
    vllm = ["sampler={backend: vllm, cache_gb: 0.05}", "train={steps: 1, learning_rate: 0.01}"]
    tiny.run("erl-train", *tiny.overrides(model, folder / "vllm-alone", *COMMON, *vllm))
    assert naive.gap(moments(folder / "vllm-alone", 1), moments(folder / "vllm", 1)) < 1e-5
