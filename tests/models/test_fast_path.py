import functools
import inspect
import logging

import pytest
import torch
from pytest import approx

from erl.learning.batch import make_batch
from erl.learning.networks import Policy
from erl.learning.packing import Packing, sorted_rows
from erl.learning.passes import Passes
from erl.models.fast_path import enable_fast_path
from erl.models.tree import recurrent
from tests import made, naive, tiny


def enabled_with_its_own_numbers(model):
    samples = made.varied_samples()
    expected = [naive.logprobs(model, each.ids, each.positions, each.temperature).tolist() for each in samples]
    fast = enable_fast_path(model, "learner")
    passes = Passes(made.ALONE, Packing.SHARED if fast.tree else Packing.PADDED, 1000)
    for found, own in zip(passes.score(Policy(model, fast, torch.float32), samples), expected, strict=True):
        assert found == approx(own, abs=2e-5)
    return fast


def test_a_model_whose_last_mlp_is_read_by_other_tokens_keeps_its_own_layers(monkeypatch, caplog):
    def mlp_first(self, hidden_states, **keywords):
        hidden_states = hidden_states + self.mlp(hidden_states)
        return hidden_states + self.self_attn(hidden_states, **keywords)[0]

    model = tiny.network("llama")
    monkeypatch.setattr(type(model.model.layers[0]), "forward", mlp_first)
    with caplog.at_level(logging.WARNING, "erl"):
        fast = enabled_with_its_own_numbers(model)
    assert fast.tree
    assert not fast.efficient_layers
    assert "keeps the model's own" in caplog.text


def test_a_recurrent_layer_that_has_changed_falls_back_to_its_own_forward_pass(monkeypatch):
    model = tiny.network("qwen3_5_text")
    kind = type(recurrent.recurrent_layers(model)[0])
    own = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *arguments, **keywords: 2 * own(*arguments, **keywords))
    assert not enabled_with_its_own_numbers(model).tree


@pytest.mark.parametrize("name", ["causal_conv1d_fn", "torch_chunk_gated_delta_rule"])
def test_gpu_kernels_that_are_installed_get_no_tensors_on_the_cpu(name, monkeypatch):
    model = tiny.network("qwen3_5_text")
    source = inspect.getmodule(type(model))

    @functools.wraps(getattr(source, name))
    def on_gpu_only(*arguments, **keywords):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")

    monkeypatch.setattr(source, name, on_gpu_only)
    assert enable_fast_path(model, "learner").tree
    assert getattr(source, name) is on_gpu_only


def test_attention_does_not_go_through_cudnn():
    torch.backends.cuda.enable_cudnn_sdp(True)
    enable_fast_path(tiny.network("llama"), "sampler")
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("kind", ["qwen3_5_text", "nemotron_h"])
def test_recurrent_layers_make_no_tensor_on_the_wrong_device(kind):
    model = tiny.network(kind).to("meta")
    recurrent.follow_trees(model)
    samples = made.varied_samples()
    batch = make_batch(sorted_rows(samples, Packing.SHARED), samples, Packing.SHARED, torch.device("meta"))
    hidden = torch.empty(1, len(batch.ids), 64, device="meta")
    output = recurrent.recurrent_layers(model)[0](hidden, tree_layout=batch.layout)
    assert output.is_meta
    assert output.shape == hidden.shape
