"""The CPU's attention kernel, against dense attention in float64 and in whole models."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from erl.models.tree import tiles
from erl.models.tree.chains import Chain, positions_of
from erl.models.tree.tiles import Tiles
from tests import made, naive, needs, tiny
from tests.sampling.local.test_sampler import converse, prompts, sampler_for

pytestmark = [needs.processor("avx512bw"), needs.program("gcc"), pytest.mark.usefixtures("own_kernels")]

BFLOAT16 = "model.dtype=bfloat16"
SCALE = 0.2
ROW = [Chain(np.arange(200), 200)]
BRANCHES = [*ROW, Chain(np.r_[:150, 200:290], 90)]


@pytest.fixture
def calls(monkeypatch):
    """Of the kernel's forward pass."""
    seen = []
    forward = tiles._forward
    monkeypatch.setattr(tiles, "_forward", lambda *arguments: seen.append(1) or forward(*arguments))
    return seen


def dense(chains, query, key, value, window):
    seen = torch.zeros(len(query), len(key), dtype=torch.bool)
    ends = [(path, end) for path, count in chains for end in range(len(path) - count + 1, len(path) + 1)]
    for row, (path, end) in zip(seen, ends, strict=True):
        row[path[:end][-(window or end) :].copy()] = True
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = torch.einsum("qhw,khw->hqk", query, key).masked_fill(~seen, -torch.inf)
    return torch.einsum("hqk,khw->qhw", (scores * SCALE).softmax(-1), value)


def inputs_for(chains, key_heads=2, group=3, width=32):
    """The query, key, value and upstream gradient, with the strides of a model's."""
    generator = torch.Generator().manual_seed(0)
    queries = (key_heads * group, sum(chain.queries for chain in chains), width)
    keys = (key_heads, max(chain.path.max() for chain in chains) + 2, width)
    shapes = (queries, keys, keys, queries)
    return [torch.randn(shape, generator=generator).bfloat16().transpose(0, 1) for shape in shapes]


def results(attend, tensors):
    """The output and the three gradients."""
    *inputs, upstream = tensors
    inputs = [each.detach().requires_grad_() for each in inputs]
    output = attend(*inputs)
    return [output.detach(), *torch.autograd.grad(output, inputs, upstream)]


def ours(chains, tensors, window=None):
    return results(lambda *inputs: Tiles(chains).attend(*inputs, SCALE, window), tensors)


def assert_as_dense(chains, tensors, window=None):
    """Token by token, so that one wrong row or key does not hide among the right ones."""
    expected = results(lambda *inputs: dense(chains, *inputs, window), [each.double() for each in tensors])
    floors = (0, 0.008, 0.008, 0)  # two gradients hold a difference from the rounded output, as in any flash kernel
    for found, wanted, floor in zip(ours(chains, tensors, window), expected, floors, strict=True):
        errors, sizes = (each.square().mean((1, 2)).sqrt() for each in (found - wanted, wanted))
        assert (errors <= 0.01 * sizes + floor).all()


@st.composite
def trees(draw):
    """Chains that leave each other anywhere, after any number of cached tokens, in slots of any order."""
    lengths = st.sampled_from([1, 1, 2, 7, 31, 32, 33, 64, 65, 130])
    chains = []
    size = 0
    for _ in range(draw(st.integers(1, 12))):
        parent = draw(st.sampled_from(chains)).path if chains else np.arange(0)
        new = draw(lengths)
        path = np.r_[parent[: draw(st.integers(0, len(parent)))], size : size + new]
        chains.append(Chain(path, min(new, draw(lengths))))
        size += new
    slots = np.random.default_rng(0).permutation(size)
    return [Chain(slots[path], count) for path, count in draw(st.permutations(chains))]


@given(
    chains=trees(),
    key_heads=st.integers(1, 3),
    group=st.sampled_from([1, 2, 3, 7, 40]),
    width=st.sampled_from([32, 96]),
    window=st.sampled_from([None, None, 1, 4, 70]),
)
def test_any_tree_gives_dense_attention_and_its_gradients(chains, key_heads, group, width, window):
    assert_as_dense(chains, inputs_for(chains, key_heads, group, width), window)


@pytest.mark.parametrize("width", [64, 128, tiles._WIDEST])
def test_so_do_wide_heads_and_tensors_whose_numbers_are_not_side_by_side(width):
    tensors = inputs_for(BRANCHES, width=width)
    assert_as_dense(BRANCHES, [(each / 2).mT.contiguous().mT for each in tensors])


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_that_would_overflow_or_vanish_do_neither(sign):
    query, key, value, upstream = inputs_for(ROW)
    query[..., 0] = 64
    key[..., 0] = sign * 64
    output, *gradients = ours(ROW, [query, key, value, upstream])
    expected = dense(ROW, query.double(), key.double(), value.double(), None)
    assert (output - expected).norm() < 0.01 * expected.norm()
    assert all(each.isfinite().all() for each in gradients)


@pytest.mark.parametrize("broken", range(3))
@pytest.mark.parametrize("number", [torch.nan, torch.inf])
def test_a_number_that_is_not_finite_shows_in_the_gradient_so_that_the_step_is_dropped(broken, number):
    tensors = inputs_for(ROW)
    tensors[broken][100, 0, 0] = number
    output, _, key_gradient, _ = ours(ROW, tensors)
    assert not output.isfinite().all()
    assert not key_gradient.isfinite().all()


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_it_repeats_bit_for_bit_on_any_number_of_threads(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    tensors = inputs_for(BRANCHES)
    assert_as_dense(BRANCHES, tensors)
    first = ours(BRANCHES, tensors)
    assert all(all(map(torch.equal, first, ours(BRANCHES, tensors))) for _ in range(5))


def test_tensors_that_it_would_read_beyond_are_refused():
    query, key, value, _ = inputs_for(ROW)
    for tensors in ((query[:-1], key, value), (query, key[:199], value[:199]), (query, key, value[:, :1])):
        with pytest.raises(ValueError, match="do not fit"):
            Tiles(ROW).attend(*tensors, SCALE, None)
    with pytest.raises(TypeError, match="bfloat16"):
        Tiles(ROW).attend(query.float(), key, value, SCALE, None)


def gradient(learner):
    learner.update([made.sample(each.ids, each.positions) for each in made.varied_samples()], 11, 1e-3)
    return made.first_gradient(learner)


@pytest.mark.parametrize("recomputed", [0, 2])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "olmo3", "gemma3"])
def test_the_learner_takes_it_unless_it_is_switched_off_and_rounds_no_worse(kind, recomputed, tmp_path, calls):
    path = tiny.save(tmp_path, kind)
    exact = gradient(made.learner(path, "model.dtype=float32"))
    without = gradient(made.learner(path, BFLOAT16, "train.varlen=false"))
    assert not calls
    learner = made.learner(path, BFLOAT16, recomputed_layers=recomputed)
    calls.clear()
    assert naive.gap(gradient(learner), exact) < 1.5 * naive.gap(without, exact)
    assert len(calls) == 2 + recomputed


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("kind", ["llama", "olmo3", "qwen3_5_text"])
def test_so_does_the_sampler_also_when_its_cache_evicts(kind, fused, tmp_path, calls):
    path = tiny.save(tmp_path, kind)
    plain = naive.load(path)
    sampler = sampler_for(path, 90, torch.bfloat16, fused=fused)
    calls.clear()
    gaps = []
    for prompt, completion in converse(sampler, prompts()):
        ids = prompt + completion.ids
        gaps.append(naive.logprobs(plain, ids, range(len(prompt), len(ids)), 0.7) - torch.tensor(completion.logprobs))
    assert torch.cat(gaps).abs().mean() < 0.03
    assert bool(calls) == fused


def test_a_kernel_that_gives_other_numbers_is_not_used(model, monkeypatch, caplog):
    expected = gradient(made.learner(model, BFLOAT16, "train.varlen=false"))
    monkeypatch.setattr(tiles, "positions_of", lambda chains: positions_of(chains) // 2)
    assert naive.gap(gradient(made.learner(model, BFLOAT16)), expected) == 0
    assert "other numbers" in caplog.text
