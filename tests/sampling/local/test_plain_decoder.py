import logging

import pytest
import torch
import transformers

from erl.sampling.local import plain_decoder
from erl.sampling.local.plain_decoder import Batching
from erl.sampling.local.sampler import TransformersSampler
from tests import naive, tiny
from tests.sampling.local.test_sampler import assert_drawn_from, converse, prompts

OTHERS = {
    "mamba2": {"num_heads": 4, "head_dim": 32, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_n_heads": 2, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "bloom": {},  # takes its positions from the mask
    "llama4_text": {"head_dim": 32, "intermediate_size_mlp": 96, "num_local_experts": 2, "attention_chunk_size": 4},
    "rwkv": {"attention_hidden_size": 64},  # its cache has a name of its own
}


def saved(folder, kind):
    if kind not in OTHERS:
        return tiny.save(folder, kind)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tiny.KINDS, kind, OTHERS[kind])
        return tiny.save(folder, kind)


def counted_sampler(path, cache_tokens=10_000):
    """A sampler, and the number of rows in each call of its model."""
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    sampler = TransformersSampler(model, torch.device("cpu"), torch.float32, cache_tokens)
    heights = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, output: heights.append(len(output)))
    return sampler, heights


@pytest.fixture(autouse=True)
def no_model_shares_prefixes(monkeypatch):
    monkeypatch.setattr("erl.models.fast_path._beyond_a_short_test", lambda model: "a test says so")


@pytest.mark.parametrize("kind", ["lfm2", "olmo3", "gpt2", "qwen3_5_text", "mamba2", "falcon_h1", "bloom"])
def test_requests_of_any_lengths_step_as_one_batch_with_the_models_own_numbers(kind, tmp_path):
    path = saved(tmp_path, kind)
    sampler, heights = counted_sampler(path)
    assert_drawn_from(path, converse(sampler, prompts()))
    assert sampler.decoder.batching is Batching.JOINED
    assert max(heights) == 9


@pytest.mark.parametrize(("kind", "batching"), [("llama4_text", Batching.COHORTS), ("rwkv", Batching.UNCACHED)])
def test_where_caches_cannot_be_joined_equally_long_requests_are_still_batched(kind, batching, tmp_path):
    path = saved(tmp_path, kind)
    sampler, heights = counted_sampler(path)
    pairs = converse(sampler, prompts())
    assert_drawn_from(path, pairs)
    assert sampler.decoder.batching is batching
    assert max(heights) >= 3


def test_a_model_that_padding_would_disturb_is_never_padded(model, monkeypatch):
    monkeypatch.setattr(plain_decoder.PlainDecoder, "_if_accepted", lambda self, **inputs: {})  # as if it took no mask
    sampler, _ = counted_sampler(model)
    assert sampler.decoder.batching is Batching.COHORTS
    assert_drawn_from(model, converse(sampler, prompts()))


def test_a_cache_that_gives_other_numbers_is_not_used(model, caplog):
    faulty = naive.load(model)
    faulty.lm_head.register_forward_hook(lambda _, inputs, logits: logits * 2 if logits.shape[1] == 1 else logits)
    with caplog.at_level(logging.WARNING, "erl"):
        assert plain_decoder.best_batching(faulty) is Batching.UNCACHED
    assert "reads whole rows" in caplog.text


def test_the_cache_size_bounds_the_batch(model):
    sampler, heights = counted_sampler(model, cache_tokens=50)
    assert_drawn_from(model, converse(sampler, prompts()))
    assert 1 < max(heights) <= 50 // (6 + 4)
