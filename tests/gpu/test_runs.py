"""Short runs in bfloat16, which is a GPU's default. Without one, those that are not marked run on the CPU."""

import math

import pytest

import erl
from erl.runs.history import read_metrics
from tests import family_runs, needs, tiny
from tests.families import FAMILIES
from tests.gpu.card import gpu, not_on_the_stand_in, warnings_of

VARIANTS = {
    "chain and bank": ["algorithm={name: erl, retries: 2, memory: bank}"],
    "frozen reflector": ["algorithm={name: erl, reflector: frozen}"],
    "frozen teacher": ["algorithm={name: erl, weights: {teacher: 0.5, on_policy: 0.5}}"],
    "average teacher": ["algorithm={name: erl, teacher: average, weights: {teacher: 0.5}}"],
    "entropy and GSPO": ["algorithm={entropy_bonus: 0.01, ratio: sequence}", "train.updates_per_step=2"],
    "PPO with LoRA": ["algorithm.estimator=ppo", "model.lora_rank=4"],
    "greedy evaluation": ["eval={every: 1, temperature: 0}"],
    "nucleus evaluation": ["eval={every: 1, top_p: 0.9, top_k: 5}"],
}


def train(model, run, *more):
    settings = tiny.overrides(model, run, *family_runs.SHORT, "model.dtype=bfloat16", *more)
    return erl.train(erl.load_config(None, settings))


def assert_trained(run):
    steps = [step for step in read_metrics(run) if step["step"]]
    assert len(steps) == 2
    for step in steps:
        assert step["updates/done"] > 0
        assert 0 < step["grad_norm"] < math.inf
        assert step["sampler/mismatch"] < 0.1


@pytest.mark.parametrize("estimator", ["grpo", "rloo", "gigpo", "reinforce_pp", "ppo"])
def test_every_estimator_trains(estimator, model, tmp_path, caplog):
    assert_trained(train(model, tmp_path / "run", f"algorithm={{name: erl, estimator: {estimator}}}"))
    assert warnings_of(caplog) == []


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_trains(variant, model, tmp_path, caplog):
    assert_trained(train(model, tmp_path / "run", *VARIANTS[variant]))
    assert warnings_of(caplog) == []


@gpu
@pytest.mark.parametrize("way", ["full", "lora"])
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_every_family_trains(family, way, tmp_path, caplog):
    start = tiny.save(tmp_path / "start", family.kind, **family.sizes)
    adapter = family_runs.adapter(family) if way == "lora" else []
    assert_trained(train(start, tmp_path / "run", "sampler.deterministic=false", *adapter))
    assert [warning for warning in warnings_of(caplog) if not warning.startswith("LoRA leaves")] == []


@gpu
@not_on_the_stand_in
@needs.package("deepspeed")
@pytest.mark.parametrize("zero", ["zero_stage: 0", "zero_stage: 1", "zero_stage: 2", "zero_stage: 3", "offload: true"])
def test_deepspeed_gives_the_gradient_of_the_plain_optimiser(zero, model, tmp_path):
    runs = [train(model, tmp_path / name, f"train={{{how}}}") for name, how in (("plain", ""), ("zero", zero))]
    assert_trained(runs[1])
    plain, sharded = (read_metrics(run)[0]["grad_norm"] for run in runs)
    assert sharded == pytest.approx(plain, rel=0.02)


@gpu
def test_a_resumed_run_is_the_same_run_bit_for_bit(model, tmp_path):
    whole = train(model, tmp_path / "whole", "train.steps=4")
    train(model, tmp_path / "resumed")
    assert tiny.outcome(train(model, tmp_path / "resumed", "train.steps=4")) == tiny.outcome(whole)
