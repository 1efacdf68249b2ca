import pytest
import torch
from safetensors.torch import save_model

from erl.config.schema import ModelConfig
from erl.models.loading import load_model
from erl.models.weights.shards import LowRank
from erl.sampling.local import matrices, products
from erl.sampling.local.draw import draw
from erl.sampling.local.sampler import TransformersSampler
from erl.sampling.protocol import Request
from tests import made, tiny
from tests.sampling.local.test_sampler import assert_drawn_from, converse, prompts, sampler_for


@pytest.fixture(autouse=True)
def small_matrices_are_packed_too(monkeypatch):
    monkeypatch.setattr(matrices, "_LARGE", 0)


def widest(sampler):
    return max(len(product.layers) for product in sampler.products)


@pytest.mark.parametrize("kind", [*tiny.KINDS, *tiny.RECENT])
def test_every_family_takes_them_and_draws_from_the_weights_that_it_was_last_given(kind, tmp_path, caplog):
    first, second = (tiny.save(tmp_path / str(seed), kind, seed) for seed in range(2))
    sampler = sampler_for(first)
    assert "matrix products" not in caplog.text
    assert widest(sampler) >= 3 or kind in ("gpt2", "phi3")  # whose queries, keys and values come joined
    sampler.sleep()
    weights = load_model(second, ModelConfig())
    for buffer, new in zip(sampler._model.buffers(), weights.buffers(), strict=True):
        buffer.copy_(new)
    sampler.load_weights(weights.named_parameters(), 1)
    assert_drawn_from(second, converse(sampler, prompts(3), turns=1))


def test_biases_are_joined_too(tmp_path):
    network = tiny.network("llama", attention_bias=True, mlp_bias=True)
    for name, parameter in network.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    path = tiny.save(tmp_path, "llama", attention_bias=True, mlp_bias=True)
    sampler = sampler_for(path)
    sampler.load_weights(network.named_parameters(), 1)
    save_model(network, tmp_path / "model.safetensors", {"format": "pt"})
    assert_drawn_from(path, converse(sampler, prompts()))


def test_without_them_the_layers_draw_the_same_tokens(model):
    plain = TransformersSampler(load_model(model, ModelConfig()), torch.device("cpu"), torch.float32, 999, fused=False)
    assert widest(plain) == 1
    tokens = [[each.ids for _, each in converse(sampler, prompts())] for sampler in (plain, sampler_for(model))]
    assert tokens[0] == tokens[1]


def test_a_model_that_also_reads_a_weight_itself_keeps_its_own_products_with_a_warning(model, caplog):
    network = load_model(model, ModelConfig())
    layer = network.model.layers[0]
    layer.register_forward_hook(lambda _, __, output: output + 0 * layer.self_attn.q_proj.weight.sum())
    sampler = TransformersSampler(network, torch.device("cpu"), torch.float32, 999)
    assert widest(sampler) == 1
    assert "other numbers" in caplog.text
    assert_drawn_from(model, converse(sampler, prompts()))


def test_an_adapter_that_bfloat16_would_lose_in_its_matrix_still_moves_the_sampler():
    layer = torch.nn.Linear(64, 32, bias=False, dtype=torch.bfloat16).requires_grad_(False)
    layer.weight.copy_(torch.tensor([1.0, -1.0]).repeat(32, 32))
    change = LowRank(torch.ones(1, 64), torch.full((32, 1), 2**-10))
    assert torch.equal((layer.weight + change.up @ change.down).bfloat16(), layer.weight)
    products.Product([layer], may_pack=True).adapt([change])
    assert torch.equal(layer(torch.ones(1, 64)), torch.full((1, 32), 2**-4))


def test_under_lora_the_base_is_sent_once(model, monkeypatch):
    learner = made.learner(model, "model.lora_rank=4")
    sampler = sampler_for(model)
    sampler.follow(learner, 0)
    sampler.sleep()
    monkeypatch.setattr(learner, "weights", None)
    sampler.follow(learner, 1)
    assert {completion.version for _, completion in converse(sampler, prompts())} == {1}


def test_a_large_vocabulary_is_drawn_from_in_proportion():
    logits = torch.full((1000,), -30.0)
    logits[[5, 127, 128, 999]] = torch.tensor([0.1, 0.2, 0.3, 0.4]).log()
    requests = [Request((0,), 1, 1.0, seed) for seed in range(4000)]
    tokens, _ = draw(logits.expand(4000, -1), requests, [0] * 4000)
    shares = [tokens.count(token) / 4000 for token in (5, 127, 128, 999)]
    assert shares == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.025)
