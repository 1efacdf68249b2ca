import dataclasses
import logging
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from torch.utils._python_dispatch import TorchDispatchMode

from erl.learning import logprobs
from erl.models.tree import blocks, chains, segments
from tests import made, naive, tiny

HYBRIDS = ["qwen3_5_text", "qwen3_5_moe_text", "nemotron_h"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    saved = {}
    return lambda kind: saved.get(kind) or saved.setdefault(kind, tiny.save(tmp_path_factory.mktemp(kind), kind))


def check_against_naive(path, samples, *overrides, sequence_ratio=False, token_loss="clipped", **setup):
    learner, plain = made.learner(path, *overrides, **setup), naive.load(path)
    slack = 5 if "qwen3_5" in plain.config.model_type else 1  # its gated norm magnifies rounding
    for found, each in zip(learner.logprobs(samples), samples, strict=True):
        expected = naive.logprobs(plain, each.ids, each.positions, each.temperature)
        assert found == approx(expected.tolist(), abs=2e-5 * slack)
    update = learner.update(samples, tokens=11, rate=1e-3)
    loss = sum(naive.sample_loss(plain, each, sequence_ratio, token_loss) for each in samples) / 11
    assert update.sums["loss"] / 11 == approx(loss.item(), rel=1e-4, abs=1e-5)
    assert naive.gap(made.first_gradient(learner), naive.gradient(plain, loss)) < 1e-5 * slack
    return update


@st.composite
def prefix_trees(draw):
    """Rows that branch off each other anywhere: duplicates, one-token replies and rows that are prefixes among them."""
    tokens, rows = st.integers(0, 15), []
    for _ in range(draw(st.integers(1, 7))):
        parent = draw(st.sampled_from(rows)) if rows else []
        row = parent[: draw(st.integers(0, len(parent)))] + draw(st.lists(tokens, max_size=8))
        rows.append(row if len(row) >= 2 else [*row, 3, 4])
    return [
        made.sample(
            row,
            sorted(draw(st.sets(st.integers(1, len(row) - 1), min_size=1))),
            1 + index,
            draw(st.sampled_from([0.7, 1.0])),
        )
        for index, row in enumerate(rows)
    ]


@pytest.mark.parametrize("kind", ["llama", "qwen3", "olmo3", "gemma2", "gpt_oss", *HYBRIDS])
@given(
    samples=prefix_trees(),
    budget=st.sampled_from([6, 20, 1000]),
    alone_from=st.sampled_from([1, 4, 128]),
    few=st.sampled_from([0, 64]),
)
def test_any_prefix_tree_gives_the_naive_logprobs_and_gradient(models, kind, samples, budget, alone_from, few):
    with pytest.MonkeyPatch.context() as patch:  # so that short rows also take the paths that long ones do
        patch.setitem(chains._ALONE_FROM, "cpu", alone_from)
        patch.setitem(chains._CALL_COST, "cpu", alone_from**2 // 2)
        patch.setitem(segments._LONGEST, "cpu", alone_from + 2)
        patch.setattr(blocks, "_FEW_QUERIES", few)
        patch.setattr(blocks, "_CAUSAL_SLACK", 0)
        check_against_naive(models(kind), samples, f"train.micro_batch_tokens={budget}")


@pytest.mark.parametrize(
    ("kind", "device"),
    [("llama", "cpu"), ("gpt_oss", "cpu"), ("qwen3_5_text", "cpu"), ("qwen3_5_text", "cuda"), ("nemotron_h", "cuda")],
)
def test_long_rows_after_a_short_shared_prefix_give_the_naive_gradient(kind, device, tmp_path, monkeypatch):
    monkeypatch.setitem(segments._LONGEST, "cpu", segments._LONGEST[device])  # cut as that device would
    stem, *branches = (
        np.random.default_rng(length).integers(16, size=length).tolist() for length in (40, 700, 600, 200)
    )
    samples = [made.sample(stem + branch, range(40, 40 + len(branch), 50)) for branch in branches]
    check_against_naive(tiny.save(tmp_path, kind, max_position_embeddings=1024), samples)


@pytest.mark.parametrize("kind", [*tiny.KINDS, *tiny.RECENT, "gemma3", "gemma4"])
def test_each_architecture_gets_its_own_numbers_or_a_fallback_that_is_announced(models, kind, caplog):
    with caplog.at_level(logging.WARNING, "erl"):
        update = check_against_naive(models(kind), made.varied_samples())
    assert "our norms" not in caplog.text
    assert ("falls back to padded rows" in caplog.text) == (kind == "lfm2")
    assert (update.computed_tokens < update.total_tokens) == (kind != "lfm2")


def test_a_model_that_alters_logits_in_an_unknown_way_is_scored_by_its_own_forward_pass(models, monkeypatch, caplog):
    monkeypatch.setattr("erl.models.fast_path.LogitRule.__call__", lambda self, logits: logits)
    check_against_naive(models("granite"), made.varied_samples())
    assert "alters its logits" in caplog.text


@pytest.mark.parametrize(
    "overrides", [["train.micro_batch_tokens=1"], ["train.micro_batch_tokens=25"], ["train.share_prefixes=false"]]
)
@pytest.mark.parametrize("recompute", [0, made.ALL_LAYERS])
def test_the_gradient_does_not_depend_on_the_split(model, overrides, recompute, monkeypatch):
    monkeypatch.setitem(logprobs.CHUNK_LOGITS, "cpu", 3 * 16)
    monkeypatch.setitem(logprobs.SPAN_CHUNKS, "cpu", 2)
    check_against_naive(model, made.varied_samples(), *overrides, recomputed_layers=recompute)


@pytest.mark.parametrize("split", ["micro_batch_tokens=1", "micro_batch_tokens=1000", "share_prefixes=false"])
@pytest.mark.parametrize("loss", ["cispo", "dppo"])
def test_nor_does_that_of_cispo_or_dppo(model, loss, split):
    rows = made.varied_samples()
    for row in rows[:2]:  # far enough from the sampler for each loss's bound to act
        row.sampler_logprobs[:] = np.resize([-0.5, -6.0], len(row.positions))
    update = check_against_naive(model, rows, f"algorithm.loss={loss}", f"train.{split}", token_loss=loss)
    assert 0 < update.sums["clipped"] < update.sums["uses_ratio"]


@pytest.mark.parametrize("kind", HYBRIDS)
def test_recurrent_layers_give_the_naive_gradient_when_they_are_recomputed(models, kind):
    check_against_naive(
        models(kind), made.varied_samples(), "train.micro_batch_tokens=40", recomputed_layers=made.ALL_LAYERS
    )


@pytest.mark.parametrize("kind", [*HYBRIDS, "gpt_oss"])
def test_in_bfloat16_these_layers_round_no_worse_than_the_models_own(kind, tmp_path):
    path = tiny.save(tmp_path, kind, num_experts_per_tok=4)  # all of them, or rounding would change the routes
    learner = made.learner(path, "model.dtype=bfloat16")
    plain = naive.load(path)
    samples = [made.sample(each.ids, each.positions) for each in made.varied_samples()]
    learner.update(samples, 1, 1e-3)
    expected = naive.gradient(plain, sum(naive.sample_loss(plain, each) for each in samples))
    with torch.autocast("cpu", torch.bfloat16):
        rounded = sum(naive.sample_loss(plain, each) for each in samples)
    own_gap = naive.gap(naive.gradient(plain, rounded), expected)
    assert 1e-4 < naive.gap(made.first_gradient(learner), expected) < 2 * own_gap


@pytest.mark.parametrize("lora", [0, 4])
def test_the_reference_of_a_hybrid_shares_prefixes_too(models, lora):
    learner = made.learner(models("qwen3_5_text"), f"model.lora_rank={lora}", reference=True)
    plain = naive.load(models("qwen3_5_text"))
    samples = made.varied_samples()
    learner.update(samples, 1, 0.1)
    for found, each in zip(learner.reference_logprobs(samples), samples, strict=True):
        assert found == approx(naive.logprobs(plain, each.ids, each.positions, each.temperature).tolist(), abs=2e-5)


def test_gradient_checkpointing_runs_layers_twice_and_turns_no_dropout_on(tmp_path):
    learner = made.learner(tiny.save(tmp_path, attention_dropout=0.5), recomputed_layers=made.ALL_LAYERS)
    calls = []
    learner.model.model.layers[0].self_attn.register_forward_pre_hook(lambda module, _: calls.append(module.training))
    learner.update(made.varied_samples(), 1, 1e-3)
    assert calls == [False, False]


def test_sequence_ratios_give_gspo(model):
    samples = [
        dataclasses.replace(each, advantages=np.full(len(each.positions), each.advantages[0]), sampler_logprobs=None)
        for each in made.varied_samples()
    ]
    check_against_naive(model, samples, "algorithm.ratio=sequence", sequence_ratio=True)


def test_a_group_computes_its_prompt_once(model):
    prompt = list(range(3, 13))
    update = made.learner(model).update([made.sample([*prompt, n, 5, 2], [10, 11, 12]) for n in (6, 7, 8, 8)], 12, 1e-3)
    assert (update.total_tokens, update.computed_tokens) == (48, 10 + 3 * 2)


def test_a_gradient_that_is_not_finite_changes_nothing(model):
    learner = made.learner(model)
    before = {name: tensor.clone() for name, tensor in learner.weights(checkpoint_format=False)}
    assert not math.isfinite(learner.update([made.sample([3, 4, 5], [2], math.nan)], 1, 1.0).grad_norm)
    assert all(torch.equal(before[name], tensor) for name, tensor in learner.weights(checkpoint_format=False))
    samples = made.varied_samples()
    learner.update(samples, 1, 1e-3)
    plain = naive.load(model)
    assert (
        naive.gap(
            made.first_gradient(learner), naive.gradient(plain, sum(naive.sample_loss(plain, each) for each in samples))
        )
        < 1e-5
    )


def test_the_gradient_is_clipped_and_its_norm_reported_unclipped(model):
    learner = made.learner(model, "train.max_grad_norm=0.01")
    assert learner.update(made.varied_samples(), 1, 1e-3).grad_norm > 1
    assert sum(each.square().sum() for each in made.first_gradient(learner).values()).sqrt() == approx(0.01, rel=1e-3)


def test_small_updates_are_not_swallowed_by_bfloat16(model):
    optimizer = made.learner(model, "model.dtype=bfloat16").optimizers["policy"]
    weight = optimizer.trained["model.model.norm.weight"]
    torch.nn.init.ones_(weight)
    for _ in range(100):
        optimizer.backward(weight.sum(), last=True)
        optimizer.step(1e-6)
    assert weight.tolist() == approx([0.9999] * len(weight), abs=1e-5)


def test_in_bfloat16_the_reference_starts_as_exactly_the_policy(model):
    learner, samples = made.learner(model, "model.dtype=bfloat16", reference=True), made.varied_samples()
    found = np.concatenate(learner.logprobs(samples))
    assert found.tolist() == np.concatenate(learner.reference_logprobs(samples)).tolist()
    assert 1e-4 < np.abs(found - np.concatenate(made.learner(model).logprobs(samples))).mean() < 0.05


def test_no_tensor_grows_with_vocabulary_times_tokens(tmp_path, monkeypatch):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    monkeypatch.setitem(logprobs.CHUNK_LOGITS, "cpu", 32 * 4096)
    monkeypatch.setitem(logprobs.SPAN_CHUNKS, "cpu", 2)
    learner = made.learner(tiny.save(tmp_path, vocab_size=4096))
    with Largest() as largest:
        learner.update([made.sample(range(400), range(1, 400))], 399, 1e-3)
    assert largest.elements == 4096 * 64  # the embedding; all logits would be six times that


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_the_critic_has_the_gradient_of_the_clipped_value_loss(models, kind):
    model = models(kind)
    learner, plain = made.learner(model, "train.micro_batch_tokens=25", critic=True), naive.load(model)
    samples = [each for each in made.varied_samples() if each.returns is not None]
    assert not np.concatenate(learner.values(samples)).any()
    head = learner.optimizers["critic"].network.value
    torch.nn.init.normal_(head.weight, std=0.1)
    loss = 0
    for each in samples:
        values = plain.model(torch.tensor([each.ids]))[0][0, each.positions - 1] @ head.weight.detach().clone()[0]
        old, returns = torch.tensor(each.values), torch.tensor(each.returns)
        loss += 0.5 * torch.max((values - returns) ** 2, (values.clamp(old - 0.5, old + 0.5) - returns) ** 2).sum() / 7
    assert learner.update_critic(samples, 7, 1e-3).sums["loss"] / 7 == approx(loss.item(), rel=1e-5)
    found = {
        f"model.{name}": each for name, each in made.first_gradient(learner, "critic").items() if "value" not in name
    }
    assert naive.gap(found, naive.gradient(plain, loss)) < 1e-5
