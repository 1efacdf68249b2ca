import pytest
import torch

from erl.config.schema import ModelConfig
from erl.models.loading import load_model
from erl.sampling.local import fused
from erl.sampling.local.draw import draw
from erl.sampling.local.sampler import TransformersSampler
from erl.sampling.protocol import Request
from tests import tiny
from tests.sampling.local.test_sampler import assert_drawn_from, converse, prompts, sampler_for

LARGE = {"hidden_size": 256, "intermediate_size": 272, "initializer_range": 0.05}  # so that weights are packed


@pytest.mark.parametrize(
    ("kind", "sizes"), [("llama", LARGE), ("llama", {"attention_bias": True}), ("qwen3", {}), ("mistral", {})]
)
def test_it_draws_from_the_weights_that_it_was_last_given(kind, sizes, tmp_path):
    first, second = (tiny.save(tmp_path / str(seed), kind, seed, **sizes) for seed in range(2))
    sampler = sampler_for(first)
    assert sampler.fused is not None
    assert_drawn_from(first, converse(sampler, prompts()))
    sampler.sleep()
    sampler.load_weights(load_model(second, ModelConfig()).named_parameters(), 1)
    assert_drawn_from(second, converse(sampler, prompts()))


def test_without_it_the_layers_draw_the_same_tokens(model):
    plain = TransformersSampler(load_model(model, ModelConfig()), torch.device("cpu"), torch.float32, 999, fused=False)
    assert plain.fused is None
    tokens = [[each.ids for _, each in converse(sampler, prompts())] for sampler in (plain, sampler_for(model))]
    assert tokens[0] == tokens[1]


def test_a_pass_that_gives_other_numbers_falls_back_with_a_warning(model, monkeypatch, caplog):
    monkeypatch.setattr(fused._Rotation, "__call__", lambda self, heads: heads)
    sampler = sampler_for(model)
    assert sampler.fused is None
    assert "other numbers" in caplog.text
    assert_drawn_from(model, converse(sampler, prompts()))


def test_a_large_vocabulary_is_drawn_from_in_proportion():
    logits = torch.full((1000,), -30.0)
    logits[[5, 127, 128, 999]] = torch.tensor([0.1, 0.2, 0.3, 0.4]).log()
    requests = [Request((0,), 1, 1.0, seed) for seed in range(4000)]
    tokens, _ = draw(logits.expand(4000, -1), requests, [0] * 4000)
    shares = [tokens.count(token) / 4000 for token in (5, 127, 128, 999)]
    assert shares == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.025)
