import asyncio
import collections
import random

import pytest
import torch
from pytest import approx

from erl.chat.chat import Chat
from erl.config.schema import ModelConfig
from erl.errors import InputError
from erl.models.loading import load_model
from erl.sampling.local.draw import draw
from erl.sampling.local.prefix_cache import StateCache
from erl.sampling.local.sampler import TransformersSampler
from erl.sampling.protocol import Request
from erl.system.loops import run_to_end
from tests import made, naive, tiny


def sampler_for(path, cache_tokens=10_000, dtype=torch.float32, **options):
    return TransformersSampler(load_model(path, ModelConfig()), torch.device("cpu"), dtype, cache_tokens, **options)


def converse(sampler, prompts, turns=3):
    """Each prompt is continued for some turns, with two tokens between them. Returns (prompt, completion) pairs."""

    async def episode(seed, ids):
        pairs = []
        for turn in range(turns):
            completion = await sampler.sample(Request(ids, 4, 0.7, seed * 10 + turn, frozenset({tiny.END})))
            pairs.append((ids, completion))
            ids += (*completion.ids, 4, 5)
        return pairs

    async def everything():
        async with sampler.session():
            return await asyncio.gather(*(episode(seed, tuple(ids)) for seed, ids in enumerate(prompts)))

    return [pair for pairs in run_to_end(everything()) for pair in pairs]


def assert_drawn_from(path, pairs):
    plain = naive.load(path)
    for prompt, completion in pairs:
        ids = prompt + completion.ids
        assert completion.logprobs == approx(
            naive.logprobs(plain, ids, range(len(prompt), len(ids)), 0.7).tolist(), abs=3e-5
        )
        assert (completion.stop == "eos") == (completion.ids[-1] == tiny.END)
        assert completion.stop == "eos" or len(completion.ids) == 4


def prompts(count=9):
    rng = random.Random(0)
    tasks = [[3, 9, 4, 10, 5, 11, *rng.choices(range(16), k=rng.randint(0, 9))] for _ in range(count // 3)]
    return tasks * 3


@pytest.mark.parametrize("kind", [*tiny.KINDS, *tiny.RECENT, "gemma3", "gemma4"])
def test_logprobs_are_the_models_own_on_every_architecture(kind, tmp_path, caplog):
    path = tiny.save(tmp_path, kind)
    assert_drawn_from(path, converse(sampler_for(path), prompts()))
    assert "other numbers" not in caplog.text
    assert "trying it raised" not in caplog.text


@pytest.mark.parametrize("cache_tokens", [32, 45, 90])
def test_a_small_cache_evicts_and_gives_the_same_tokens(model, cache_tokens):
    small, large = sampler_for(model, cache_tokens), sampler_for(model)
    pairs = converse(small, prompts(24))
    assert_drawn_from(model, pairs)
    assert [completion.ids for _, completion in pairs] == [
        completion.ids for _, completion in converse(large, prompts(24))
    ]
    assert small.decoder.computed > large.decoder.computed
    assert small.decoder.cache._room <= cache_tokens


@pytest.mark.parametrize("kind", ["qwen3_5_text", "nemotron_h"])
@pytest.mark.parametrize(("cache_tokens", "states"), [(45, 1), (60, 4), (10_000, 3), (10_000, 12)])
def test_a_hybrid_with_little_room_for_states_computes_them_again(kind, cache_tokens, states, tmp_path, monkeypatch):
    monkeypatch.setattr("erl.sampling.local.tree_decoder._state_cache", lambda *_: StateCache(states))
    path = tiny.save(tmp_path, kind)
    assert_drawn_from(path, converse(sampler_for(path, cache_tokens), prompts()))


def test_the_states_of_a_recurrent_layer_take_no_more_room_than_an_attention_layers_cache(tmp_path):
    decoder = sampler_for(tiny.save(tmp_path, "qwen3_5_text"), cache_tokens=1000).decoder
    assert decoder.states.capacity == 1000 * 2 * 32 // (2 * 32 * 32 + 3 * 128)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text", "nemotron_h"])
def test_requests_that_come_later_continue_from_a_shared_prefix(kind, tmp_path):
    path = tiny.save(tmp_path, kind)
    sampler = sampler_for(path, drafts=False)
    system = (3, 9, 4, 10, 5, 11, 6, 12)
    tasks = [(*system, task, 7, 8) for task in (13, 13, 14, 15)]

    async def one_by_one():
        async with sampler.session():
            for seed, task in enumerate(tasks):
                before = sampler.decoder.computed
                completion = await sampler.sample(Request(task, 4, 0.7, seed, frozenset({tiny.END})))
                assert_drawn_from(path, [(task, completion)])
                read.append(sampler.decoder.computed - before - len(completion.ids) + 1)

    read = []
    run_to_end(one_by_one())
    assert read == [11, 1, 3 if kind == "llama" else 11, 3]  # a state is saved where prompts were first seen to part


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_5_moe_text", "nemotron_h", "gpt_oss", "lfm2"])
def test_in_bfloat16_logprobs_stay_near_the_models_own(kind, tmp_path):
    path = tiny.save(tmp_path, kind)
    plain = naive.load(path)
    gaps = []
    for prompt, completion in converse(sampler_for(path, dtype=torch.bfloat16), prompts(3)):
        ids = prompt + completion.ids
        gaps += (
            naive.logprobs(plain, ids, range(len(prompt), len(ids)), 0.7) - torch.tensor(completion.logprobs)
        ).tolist()
    assert 1e-4 < torch.tensor(gaps).abs().mean() < 0.05


def test_a_request_that_the_cache_cannot_hold_names_the_key(model):
    with pytest.raises(InputError, match=r"sampler\.cache_gb"):
        converse(sampler_for(model, 8), prompts())


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text", "nemotron_h"])
def test_each_distinct_token_is_computed_once_across_turns_members_and_tasks(kind, tmp_path):
    sampler = sampler_for(tiny.save(tmp_path, kind), drafts=False)
    rows = [prompt + completion.ids[:-1] for prompt, completion in converse(sampler, prompts())]
    distinct = len({row[: end + 1] for row in rows for end in range(len(row))})
    assert (
        distinct <= sampler.decoder.computed <= distinct + 9
    )  # a cached token is run again when its logits are wanted


@pytest.mark.parametrize("lora", ["lora_rank: 0", "lora_rank: 4", "lora_rank: 4, lora_targets: [v_proj, down_proj]"])
def test_after_a_sync_the_sampler_is_a_fresh_one_with_the_new_weights(model, lora, tmp_path, monkeypatch):
    monkeypatch.setattr("erl.sampling.local.matrices._LARGE", 0)  # so that these small weights are packed too
    learner, sampler = made.learner(model, f"model={{{lora}}}"), sampler_for(model)
    sampler.follow(learner, version=0)
    before = converse(sampler, prompts())
    sampler.sleep()
    learner.update(made.varied_samples(), 1, 0.05)
    sampler.follow(learner, version=1)
    after = converse(sampler, prompts())
    learner.export_model(tmp_path, Chat(tiny.tokenizer()))
    assert_drawn_from(tmp_path, after)
    assert {completion.version for _, completion in after} == {1}
    assert [completion.ids for _, completion in after] != [completion.ids for _, completion in before]


def test_a_sync_that_leaves_a_tensor_out_fails(model):
    with pytest.raises(RuntimeError, match="left out"):
        sampler_for(model).load_weights(list(made.learner(model).weights(checkpoint_format=False))[1:], version=1)


def test_logprobs_follow_the_temperature():
    requests = [Request((), 1, 0.5, seed) for seed in range(20)]
    tokens, logprobs = draw(torch.tensor([[2.0, 1, 0]] * 20), requests, [0] * 20)
    assert logprobs[tokens.index(0)] == approx(-0.14293, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"temperature": 1}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.685, 0.247, 0.062, 0.007]),
        ({"temperature": 1, "top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"temperature": 1, "top_p": 0.85}, [0.526, 0.316, 0.158, 0]),
        ({"temperature": 0}, [1, 0, 0, 0]),
    ],
)
@pytest.mark.parametrize("varying", ["seed", "position"])
def test_tokens_are_drawn_with_the_right_frequencies(options, shares, varying):
    count = 6000
    seeds, positions = (range(count), [0] * count) if varying == "seed" else ([7] * count, range(count))
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log().expand(count, 4)
    tally = collections.Counter(draw(logits, [Request((), 1, seed=seed, **options) for seed in seeds], positions)[0])
    assert [tally[token] / count for token in range(4)] == approx(shares, abs=0.02)
    assert all(share or not tally[token] for token, share in enumerate(shares))


def test_it_works_inside_a_running_event_loop_as_in_a_notebook(model):
    async def cell():
        return converse(sampler_for(model), prompts(3), turns=1)

    assert len(asyncio.run(cell())) == 3
