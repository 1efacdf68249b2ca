import shutil

import numpy as np
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file

import erl
from erl.chat.chat import Chat
from erl.cli import export
from erl.config.schema import ModelConfig
from erl.errors import InputError
from erl.learning import lora
from erl.models.loading import load_model
from erl.models.weights.shards import write_tensors
from erl.models.weights.starting_weights import StartingWeights
from tests import made, naive, tiny


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_merged_model_and_the_adapter_both_give_the_policy(kind, tmp_path):
    import peft

    path, samples = tiny.save(tmp_path / "base", kind), made.varied_samples()
    learner = made.learner(path, "model.lora_rank=4", reference=True, recomputed_layers=made.ALL_LAYERS)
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


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_the_base_is_held_in_bfloat16_only_where_that_loses_nothing(stored, tmp_path):
    path = tiny.save(tmp_path)
    original = {name: tensor.to(stored) for name, tensor in tiny.tensors(path).items()}
    write_tensors(tmp_path, "model", original.items())
    learner = made.learner(path, "model={lora_rank: 4, dtype: bfloat16}")
    assert {layer.base_layer.weight.dtype for layer in lora.adapted_weights(learner.model).values()} == {stored}
    for name, tensor in learner.weights(checkpoint_format=True, merged=False):
        assert torch.equal(tensor.float(), original[name].float())
    assert {tensor.dtype for _, tensor in learner.weights(checkpoint_format=True)} == {torch.float32}
    assert learner.update(made.varied_samples(), 1, 1e-2).grad_norm > 0


SLIGHTLY = "model.layers.0.mlp.up_proj"


def train_slightly(path, run, rank):
    settings = [f"model={{lora_rank: {rank}, dtype: bfloat16}}", "algorithm.entropy_bonus=0.1"]
    erl.train(erl.load_config(None, tiny.overrides(path, run, *settings, "train={steps: 1, learning_rate: 1.0e-4}")))


@pytest.fixture
def slight(tmp_path):
    """A run on a model in bfloat16, and the share of its adapter's change that a weight keeps in that type."""
    path = tiny.save(tmp_path / "base", intermediate_size=1024)
    base = {name: tensor.bfloat16() for name, tensor in tiny.tensors(path).items()}
    write_tensors(tmp_path / "base", "model", base.items())
    run = tmp_path / "run"
    train_slightly(path, run, 4)
    adapter = load_file(run / "adapter" / "adapter_model.safetensors")
    down, up = (adapter[f"base_model.model.{SLIGHTLY}.lora_{factor}.weight"] for factor in "AB")
    change = 2 * up @ down
    start = base[f"{SLIGHTLY}.weight"].float()

    def share_kept(merged):
        return float(((merged.bfloat16() - start) * change).sum() / change.square().sum())

    assert share_kept(start + change) < 0.3
    return run, share_kept


def exported_twice(run):
    """The weight in `model/`, which an export of the checkpoint must repeat."""
    exported = tiny.tensors(run / "model")[f"{SLIGHTLY}.weight"].clone()
    shutil.rmtree(run / "model")
    export.main([str(run), str(run.parent / "again")])
    assert torch.equal(tiny.tensors(run.parent / "again")[f"{SLIGHTLY}.weight"], exported)
    return exported


def test_an_adapter_too_small_for_bfloat16_survives_in_the_export_and_in_that_of_its_checkpoint(slight):
    run, share_kept = slight
    assert share_kept(exported_twice(run)) == approx(1, abs=0.1)


@pytest.mark.parametrize("rank", [0, 4])
def test_it_also_survives_in_a_run_that_starts_from_it(slight, rank):
    run, share_kept = slight
    learner = made.learner(str(run / "adapter"), f"model={{lora_rank: {rank}, dtype: bfloat16}}", reference=True)
    weights = dict(learner.weights(checkpoint_format=False, merged=False))
    assert share_kept(weights[f"{SLIGHTLY}.weight"]) == approx(1, abs=0.1)
    samples = made.varied_samples()
    assert np.array_equal(*map(np.concatenate, (learner.logprobs(samples), learner.reference_logprobs(samples))))
    train_slightly(str(run / "adapter"), run.parent / "second", rank)
    exported_twice(run.parent / "second")


def test_that_rounding_leaves_the_fingerprint_by_which_a_run_resumes(slight):
    path = str(slight[0] / "adapter")
    unrounded = StartingWeights(load_model(path, ModelConfig()))
    assert made.learner(path, "model.dtype=bfloat16").origin == unrounded.fingerprint()


def adapted(path, *overrides):
    return set(lora.adapted_weights(made.learner(path, "model.lora_rank=2", *overrides).model))


def test_targets_name_layers_or_the_blocks_that_hold_them(model):
    assert adapted(model, "model.lora_targets=[q_proj, layers.1.mlp]") == {
        *(f"model.layers.{number}.self_attn.q_proj.weight" for number in (0, 1)),
        *(f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up", "down")),
    }


def test_fused_experts_are_found_by_the_names_of_their_parts(tmp_path):
    found = adapted(tiny.save(tmp_path, "qwen3_moe"), "model.lora_targets=[up_proj]")
    assert found == {f"model.layers.{number}.mlp.experts.gate_up_proj" for number in (0, 1)}


@pytest.mark.parametrize(
    ("kind", "target"),
    [("llama", "qproj"), ("llama", "lm_head"), ("nemotron_h", "out_proj"), ("qwen3_5", "conv1d"), ("gemma3", "fc1")],
)
def test_a_target_that_cannot_take_an_adapter_is_refused(kind, target, tmp_path):
    with pytest.raises(InputError, match=rf"model\.lora_targets: .* {target}\."):
        adapted(tiny.save(tmp_path, kind), f"model.lora_targets=[v_proj, {target}]")


@pytest.mark.parametrize(
    ("kind", "left_out"), [("qwen3_moe", []), ("gpt_oss", ["experts"]), ("nemotron_h", ["experts", "out_proj"])]
)
def test_the_default_targets_say_what_they_leave_out(kind, left_out, tmp_path, caplog):
    names = adapted(tiny.save(tmp_path, kind))
    assert [word for word in ("experts", "out_proj") if word in caplog.text] == left_out
    assert not any(f".{word}." in name for name in names for word in left_out)


def test_with_an_adapter_on_experts_the_reference_is_the_start(tmp_path):
    samples = made.varied_samples()
    learner = made.learner(tiny.save(tmp_path, "qwen3_moe"), "model.lora_rank=2", "model.lora_targets=[experts]")
    start = np.concatenate(learner.logprobs(samples))
    learner.update(samples, 1, 0.05)
    assert np.abs(np.concatenate(learner.logprobs(samples)) - start).mean() > 0.01
    assert np.concatenate(learner.reference_logprobs(samples)) == approx(start, abs=1e-6)
