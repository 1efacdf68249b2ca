"""Each shortcut of the update gives the gradient that there is without it, or falls back with a warning."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from erl.learning.frozen import Parked
from erl.learning.learner import Learner
from erl.learning.packing import Packing, assign_passes
from erl.models.fast_path import _varlen_agrees
from erl.models.kernels.fusion import Fusable, fusing
from erl.models.shape import Sizes
from erl.models.tree import attention, sequences
from tests import made, naive, needs, tiny

CPU = torch.device("cpu")
SPLIT = "train.micro_batch_tokens=24"


def gradient(learner):
    learner.update(made.varied_samples(), 11, 1e-3)
    return made.first_gradient(learner)


@needs.program("g++")
def test_compiled_kernels_give_the_plain_gradient(tmp_path, caplog, monkeypatch):
    compiled = []
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda each, **how: compiled.append(each) or compile_(each, **how))
    path = tiny.save(tmp_path, "qwen3")
    found, expected = (gradient(made.learner(path, f"train.compile={flag}")) for flag in ("true", "false"))
    assert len(compiled) == 7
    assert "cannot be fused" not in caplog.text
    assert naive.gap(found, expected) < 1e-5


def no_compiler(rows):
    raise OSError("no compiler")


@pytest.mark.parametrize(("kernel", "reason"), [(torch.cos, "other numbers"), (no_compiler, "OSError: no compiler")])
def test_a_kernel_that_is_wrong_or_missing_falls_back_with_one_warning(kernel, reason, monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: kernel)
    sine = Fusable(torch.sin)
    with fusing(True):
        assert [sine(torch.zeros(2)).tolist() for _ in range(2)] == [[0, 0], [0, 0]]
    assert caplog.text.count(reason) == 1


@pytest.mark.parametrize("more", [[], ["model.lora_rank=4"]])
def test_casting_once_changes_no_bit_of_two_updates(model, more):
    def weights(flag):
        learner = made.learner(model, "model.dtype=bfloat16", SPLIT, f"train.cast_once={flag}", *more)
        for _ in range(2):
            learner.update(made.varied_samples(), 11, 1e-2)
        return torch.cat([each.flatten() for each in learner.model.parameters()])

    assert torch.equal(weights("true"), weights("false"))


@pytest.mark.parametrize(("setting", "runs"), [(0, [1, 1]), (1, [2, 1]), (2, [2, 2])])
def test_only_so_many_layers_are_recomputed(model, setting, runs):
    learner = made.learner(model, recomputed_layers=setting)
    seen = []
    for number, layer in enumerate(learner.model.base_model.layers):
        layer.input_layernorm.register_forward_hook(lambda *_, number=number: seen.append(number))
    found = gradient(learner)
    assert [seen.count(0), seen.count(1)] == runs
    assert naive.gap(found, gradient(made.learner(model))) < 1e-6


def test_a_parked_reference_holds_no_weights_between_scorings(model, monkeypatch):
    expected = made.learner(model, reference=True).reference_logprobs(made.varied_samples())
    monkeypatch.setattr(Learner, "_frozen_kind", lambda _: Parked)
    learner = made.learner(model, reference=True)
    for _ in range(2):
        assert all(map(np.array_equal, learner.reference_logprobs(made.varied_samples()), expected))
        assert not sum(each.numel() for each in learner._reference._network.parameters())


def test_the_passes_that_ranks_run_in_step_are_of_a_size():
    samples = [made.sample([first] * length, [length - 1]) for first, length in enumerate([91, 11, 91, 61])]
    passes = assign_passes(samples, Packing.SHARED, 90, 2).passes
    assert [sum(len(row.inputs) for row in rows) for rows in passes] == [90, 90, 60, 10]


def flash(query, key, value, query_starts, key_starts, *_, scale, window_size, enable_gqa, from_top=False):
    """What the kernel, which only a GPU has, is documented to give."""
    outputs = []
    for queries, keys in zip(*(itertools.pairwise(each.tolist()) for each in (query_starts, key_starts)), strict=True):
        q, k, v = (each.transpose(0, 1) for each in (query[slice(*queries)], key[slice(*keys)], value[slice(*keys)]))
        own = torch.arange(q.shape[1])[:, None] + (0 if from_top else k.shape[1] - q.shape[1])
        behind = own - torch.arange(k.shape[1])
        mask = (behind >= -window_size[1]) & ((behind <= window_size[0]) | (window_size[0] < 0))
        outputs.append(scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa).transpose(0, 1))
    return torch.cat(outputs)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(attention, "Tiles", lambda chains: sequences.Sequences(chains, CPU))


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("kind", ["qwen3", "olmo3"])
def test_one_varlen_call_a_layer_gives_the_gradient_of_blocks(kind, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(sequences, "varlen_attn", lambda *some, **named: calls.append(1) or flash(*some, **named))
    path = tiny.save(tmp_path, kind)
    learner = made.learner(path)
    sizes = Sizes(learner.model.config.to_dict())
    assert _varlen_agrees(sizes, CPU, torch.float32)
    learner._passes = dataclasses.replace(learner._passes, varlen_width=sizes.head)
    calls.clear()
    assert naive.gap(gradient(learner), gradient(made.learner(path))) < 1e-5
    assert len(calls) == 2


@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_varlen_kernel_that_is_missing_or_aligns_its_mask_otherwise_is_not_used(monkeypatch, caplog):
    assert not _varlen_agrees(Sizes(tiny.SIZES), CPU, torch.float32)
    assert "trying it raised" in caplog.text
    monkeypatch.setattr(sequences, "varlen_attn", lambda *some, **named: flash(*some, **named, from_top=True))
    assert not _varlen_agrees(Sizes(tiny.SIZES), CPU, torch.float32)
    assert "other numbers" in caplog.text
