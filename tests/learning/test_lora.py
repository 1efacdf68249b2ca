import numpy as np
import pytest
import torch
from pytest import approx

from erl.rollout.chat import Chat
from tests import made, naive, tiny


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_merged_model_and_the_adapter_both_give_the_policy(kind, tmp_path):
    import peft

    path, samples = tiny.save(tmp_path / "base", kind), made.varied_samples()
    learner = made.learner(path, "model.lora_rank=4", reference=True, gradient_checkpointing=True)
    start = np.concatenate(learner.logprobs(samples))
    for _ in range(3):
        learner.update(samples, 1, 1e-2)
    trained = np.concatenate(learner.logprobs(samples))
    assert np.abs(trained - start).mean() > 0.1
    assert np.concatenate(learner.reference_logprobs(samples)) == approx(start, abs=1e-6)
    for name in ("model", "adapter"):
        (tmp_path / name).mkdir()
    learner.export_model(tmp_path / "model", Chat(tiny.tokenizer()))
    learner.export_adapter(tmp_path / "adapter")
    for loaded in (
        naive.load(tmp_path / "model"),
        peft.PeftModel.from_pretrained(naive.load(path), tmp_path / "adapter"),
    ):
        found = torch.cat([naive.logprobs(loaded, each.ids, each.positions, each.temperature) for each in samples])
        assert found.tolist() == approx(trained, abs=1e-4)


def test_a_hundred_syncs_leave_the_base_bit_for_bit(model):
    learner = made.learner(model, "model.lora_rank=4")
    learner.update(made.varied_samples(), 1, 1e-2)
    for _ in range(100):
        merged = dict(learner.weights(checkpoint_format=False))
    base = {name.replace(".base_layer", ""): each for name, each in learner.model.named_parameters()}
    original = tiny.tensors(model)
    assert all(torch.equal(base[name], tensor) for name, tensor in original.items())
    assert not torch.equal(merged["model.layers.0.mlp.up_proj.weight"], original["model.layers.0.mlp.up_proj.weight"])
