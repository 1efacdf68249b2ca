"""What a CPU cannot show. Nothing here needs a network."""

import importlib.util

import pytest
import torch

from erl.config.schema import ModelConfig
from erl.learning.batch import Batch
from erl.learning.learner import Learner, Setup
from erl.models.loading import load_model
from erl.runs.history import read_metrics
from erl.system.cuda import deterministic_kernels, peak_memory
from erl.system.processes.ranks import Ranks
from tests import made, naive, needs, tiny
from tests.gpu.card import HAS_GPU, IS_STAND_IN, gpu, not_on_the_stand_in, on_the_stand_in, warnings_of

DEVICE = Ranks(0, 1, torch.device("cuda" if HAS_GPU else "cpu"))
BACKENDS = ["transformers", pytest.param("vllm", marks=[needs.package("vllm"), gpu, not_on_the_stand_in])]
# With DeepSpeed, one rank on each visible GPU.
ZERO = "train.zero_stage=3" if importlib.util.find_spec("deepspeed") and not IS_STAND_IN else "train.zero_stage=none"
WIDE = {
    "hidden_size": 256,
    "head_dim": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.04,
}


def long_rows():
    generator = torch.Generator().manual_seed(0)
    lengths = (600, 700, 600, 90, 80, 3) if HAS_GPU else (150, 140, 9, 3)
    stem, *branches = (torch.randint(16, (length,), generator=generator).tolist() for length in lengths)
    return [made.sample(stem + branch, range(len(stem), len(stem) + len(branch))) for branch in branches]


def learner_for(path, *overrides, **setup):
    return Learner(path, made.config("train.max_grad_norm=0", *overrides), DEVICE, Setup(**setup))


def gradient_of(learner):
    learner.update(long_rows(), 1, 1e-3)
    return {name: each.cpu() for name, each in made.first_gradient(learner).items()}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["qwen3", "olmo3", "gemma2", "qwen3_moe", "qwen3_5_text"])
def test_long_rows_give_the_naive_gradient_and_no_fast_path_falls_back(kind, dtype, tmp_path, caplog):
    path = tiny.save(tmp_path, kind, max_position_embeddings=2048)
    found = gradient_of(learner_for(path, f"model.dtype={dtype}", recomputed_layers=1))
    plain = naive.load(path)
    expected = naive.gradient(plain, sum(naive.sample_loss(plain, each) for each in long_rows()))
    with torch.autocast("cpu", torch.bfloat16):  # what rounding alone costs the model's own layers
        rounded = sum(naive.sample_loss(plain, each) for each in long_rows())
    tolerance = 1e-4 if dtype == "float32" else 2 * naive.gap(naive.gradient(plain, rounded), expected)
    assert naive.gap(found, expected) < tolerance < 0.4
    assert warnings_of(caplog) == []


@gpu
@pytest.mark.parametrize("switch", ["train.compile", "train.varlen", "train.cast_once"])
def test_each_switch_leaves_the_gradient_as_it_is(switch, tmp_path):
    path = tiny.save(tmp_path, "qwen3", max_position_embeddings=2048, **WIDE)
    on, off = (gradient_of(learner_for(path, "model.dtype=bfloat16", f"{switch}={flag}")) for flag in ("true", "false"))
    assert naive.gap(on, off) < 0.03


@gpu
def test_deterministic_kernels_repeat_a_gradient_bit_for_bit(tmp_path):
    path = tiny.save(tmp_path, "qwen3", max_position_embeddings=2048, **WIDE)
    with deterministic_kernels():
        one, other = (gradient_of(learner_for(path, "model.dtype=bfloat16")) for _ in range(2))
    assert naive.gap(one, other) == 0


@gpu
def test_a_tensor_that_is_left_on_the_host_fails_an_update(model, monkeypatch):
    column = Batch.column
    monkeypatch.setattr(Batch, "column", lambda *arguments: column(*arguments).cpu())
    with pytest.raises(RuntimeError, match="same device"):
        learner_for(model).update(made.varied_samples(), 11, 1e-3)


@gpu
def test_the_reference_is_on_the_card_only_while_it_scores(model):
    learner = learner_for(model, reference=True)
    expected = learner.logprobs(made.varied_samples())
    before = torch.cuda.memory_allocated()
    found = learner.reference_logprobs(made.varied_samples())
    assert max(abs(one - other).max() for one, other in zip(found, expected, strict=True)) < 1e-4
    weights = sum(each.nbytes for each in learner.model.parameters())
    assert torch.cuda.memory_allocated() - before < weights / 100  # the allocator's least block is 512 bytes


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_tiny_model_learns_in_bfloat16_through_sleeps_and_wakes(backend, settings_for, tmp_path):
    settings = ["model.dtype=bfloat16", f"sampler={{backend: {backend}, cache_gb: 0.5}}", ZERO]
    tiny.run("erl-train", *settings_for(*tiny.LEARN, *settings))
    first, *steps = read_metrics(tmp_path / "run")
    assert first["eval/success"] < 0.12 < 0.8 < steps[-1]["eval/success"]
    assert max(step["sampler/mismatch"] for step in steps) < 0.1


@gpu
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_check_passes_with_groups_carried_over_an_update(backend, tmp_path):
    path = tiny.save(tmp_path / "model", "qwen3", **WIDE)
    settings = [
        "model.dtype=bfloat16",
        f"sampler={{backend: {backend}, cache_gb: 0.5}}",
        "rollout.max_staleness=1",
        ZERO,
    ]
    command = tiny.overrides(path, tmp_path / "run", "env.options.dense=true", *settings)
    assert "The check passed" in tiny.run("erl-train", *command, "--check").stdout


@gpu
@not_on_the_stand_in
@needs.package("vllm")
def test_sleep_gives_the_memory_back_and_wake_restores_the_weights(model):
    from erl.sampling.vllm.engine import VllmSampler, start_engine
    from erl.system.processes.ranks import join_ranks
    from tests.sampling.local.test_sampler import converse, prompts

    sampler = VllmSampler(
        start_engine(model, made.config("sampler.cache_gb=2"), join_ranks(), torch.bfloat16, 256, training=True)
    )
    weights = dict(load_model(model, ModelConfig()).named_parameters())
    sampler.load_weights(((name, each.detach().cuda()) for name, each in weights.items()), 0)
    before, free = converse(sampler, prompts()[:1]), torch.cuda.mem_get_info()[0]
    sampler.sleep()
    assert torch.cuda.mem_get_info()[0] - free > 1.5 * 2**30
    peak = peak_memory.bytes()
    torch.empty(2**30, dtype=torch.uint8, device="cuda")
    assert peak_memory.bytes() == peak
    sampler.load_weights(((name, each.detach().cuda()) for name, each in weights.items()), 0)
    assert converse(sampler, prompts()[:1]) == before
    sampler.close()


@on_the_stand_in
@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "qwen3_5_text"])  # the varlen kernel, masks, recurrent layers
def test_the_host_waits_for_the_card_only_at_the_end_of_an_update(kind, tmp_path, caplog):
    from sitecustomize import library

    path = tiny.save(tmp_path, kind)
    samples = made.varied_samples(count=12)
    waits = {}
    for budget in (4096, 32):
        learner = learner_for(path, "model.dtype=bfloat16", "train.compile=false", f"train.micro_batch_tokens={budget}")
        before = library.host_waits()
        learner.update(samples, 1, 1e-3)
        waits[len(learner._passes.assign(samples).passes)] = library.host_waits() - before
    assert warnings_of(caplog) == []
    assert len(waits) == 2
    assert set(waits.values()) == {3}  # twice for the gradient's norm, and once for all the metrics
