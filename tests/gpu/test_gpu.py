"""What a CPU cannot show. On a GPU node: python -m pytest tests/gpu"""

import importlib.util

import pytest
import torch

from erl.config.schema import ModelConfig
from erl.learning.learner import Learner, Setup
from erl.models.loading import load_model
from erl.runs.reading import read_metrics
from erl.system.ranks import Ranks
from tests import made, naive, needs, tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
BACKENDS = ["transformers", pytest.param("vllm", marks=needs.package("vllm"))]
# With DeepSpeed, one rank on each visible GPU.
ZERO = "train.zero_stage=3" if importlib.util.find_spec("deepspeed") else "train.zero_stage=none"


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
@pytest.mark.parametrize("kind", ["llama", "olmo3", "gemma2"])
def test_long_rows_with_a_shared_prefix_give_the_naive_gradient(kind, dtype, tolerance, tmp_path):
    path, generator = tiny.save(tmp_path, kind, max_position_embeddings=2048), torch.Generator().manual_seed(0)
    stem, *branches = (
        torch.randint(16, (length,), generator=generator).tolist() for length in (600, 700, 600, 90, 80, 3)
    )
    samples = [made.sample(stem + branch, range(600, 600 + len(branch))) for branch in branches]
    config = made.config(f"model.dtype={dtype}", "train.max_grad_norm=0")
    learner, plain = (
        Learner(path, config, Ranks(0, 1, torch.device("cuda")), Setup(gradient_checkpointing=True)),
        naive.load(path),
    )
    learner.update(samples, 1, 1e-3)
    expected = naive.gradient(plain, sum(naive.sample_loss(plain, each) for each in samples))
    assert naive.gap({name: each.cpu() for name, each in made.first_gradient(learner).items()}, expected) < tolerance


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_tiny_model_learns_in_bfloat16_through_sleeps_and_wakes(backend, settings_for, tmp_path):
    tiny.run(
        "erl-train",
        *settings_for(*tiny.LEARN, "model.dtype=bfloat16", f"sampler={{backend: {backend}, cache_gb: 0.5}}", ZERO),
    )
    first, *steps = read_metrics(tmp_path / "run")
    assert first["eval/success"] < 0.12 < 0.8 < steps[-1]["eval/success"]
    assert max(step["sampler/mismatch"] for step in steps) < 0.1


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_real_models_mismatch_in_bfloat16_is_small_across_a_resume(backend, tmp_path):
    for steps in (1, 2):
        settings = ["model.dtype=bfloat16", f"sampler.backend={backend}", "eval.every=0", f"train.steps={steps}", ZERO]
        tiny.run("erl-train", "frozenlake", *settings, cwd=tmp_path)
    assert [step["sampler/mismatch"] < 0.1 for step in read_metrics(tmp_path / "runs" / "frozenlake")] == [True, True]


@needs.package("vllm")
def test_sleep_gives_the_memory_back_and_wake_restores_the_weights(model):
    from erl.sampling.vllm import VllmSampler, start_engine
    from erl.system.ranks import join_ranks
    from tests.sampling.test_transformers import converse, prompts

    sampler = VllmSampler(
        start_engine(model, made.config("sampler.cache_gb=2"), join_ranks(), torch.bfloat16, 256, training=True)
    )
    weights = dict(load_model(model, ModelConfig()).named_parameters())
    sampler.load_weights(((name, each.detach().cuda()) for name, each in weights.items()), 0)
    before, free = converse(sampler, prompts()[:1]), torch.cuda.mem_get_info()[0]
    sampler.sleep()
    assert torch.cuda.mem_get_info()[0] - free > 1.5 * 2**30
    sampler.load_weights(((name, each.detach().cuda()) for name, each in weights.items()), 0)
    assert converse(sampler, prompts()[:1]) == before
    sampler.close()
