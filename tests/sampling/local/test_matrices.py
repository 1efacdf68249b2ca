"""Each way to hold a matrix, against float64."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from erl.sampling.local import matrices
from erl.sampling.local.matrices import Matrix, OneDnnMatrix, PanelMatrix
from tests import made, needs, tiny
from tests.sampling.local.test_sampler import converse, prompts, sampler_for

pytestmark = [needs.processor("avx512bw"), needs.program("gcc"), pytest.mark.usefixtures("own_kernels")]


def numbers(*shape):
    """Not side by side, as a model's need not be."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(*shape, 2, generator=generator).bfloat16()[..., 0]


@pytest.mark.parametrize("kind", [Matrix, OneDnnMatrix, PanelMatrix])
@given(
    count=st.integers(0, 40),
    inputs=st.integers(1, 70),
    outputs=st.integers(1, 100),
    rank=st.sampled_from([0, 1, 16, 35]),
    has_bias=st.booleans(),
)
@example(count=600, inputs=64, outputs=33, rank=3, has_bias=True)  # more rows than are taken at once
@example(count=70, inputs=9000, outputs=64, rank=0, has_bias=False)  # and longer ones
def test_rows_by_a_matrix_with_its_bias_and_adapter(kind, count, inputs, outputs, rank, has_bias):
    rows, weight = numbers(1, count, inputs), numbers(outputs, inputs) / inputs**0.5
    down, up = numbers(rank, inputs) / inputs**0.5, numbers(outputs, rank) / 4
    bias = numbers(outputs).contiguous() if has_bias else None
    matrix = kind(weight.contiguous())
    found = matrix.times(rows, bias, (kind(down), kind(up)) if rank else None)
    expected = rows.double() @ (weight.double() + up.double() @ down.double()).T + (bias if has_bias else 0)
    rounds_once = kind is PanelMatrix and not rank
    torch.testing.assert_close(found.double(), expected, rtol=2**-8, atol=1e-4 if rounds_once else 0.04)
    assert torch.equal(matrix.dense(), weight)


@pytest.mark.parametrize("kind", [Matrix, OneDnnMatrix, PanelMatrix])
def test_a_young_adapters_change_is_rounded_as_the_learner_rounds_it(kind):
    """It is near half a step of the output, so the order of rounding decides whether it counts."""
    rows, weight = numbers(20, 64), numbers(96, 64) / 8
    down, up = numbers(16, 64) / 8, numbers(96, 16) / 2**11
    found = kind(weight).times(rows, None, (kind(down), kind(up)))
    assert (found == rows @ weight.T + rows @ down.T @ up.T).float().mean() > 0.98


def test_a_rows_result_does_not_depend_on_the_others():
    matrix = PanelMatrix(numbers(96, 200))
    rows = numbers(45, 200)
    rows[7] = torch.nan
    together = matrix.times(rows)
    assert together[7].isnan().all()
    assert all(torch.equal(matrix.times(rows[row]), together[row]) for row in range(45) if row != 7)


def test_rows_that_it_would_read_beyond_are_refused():
    matrix = PanelMatrix(numbers(32, 64))
    with pytest.raises(ValueError, match="do not fit"):
        matrix.times(numbers(2, 62))
    with pytest.raises(TypeError, match="bfloat16"):
        matrix.times(torch.zeros(2, 64, dtype=torch.int8))


@pytest.mark.parametrize("rank", [0, 3])
def test_a_sampler_with_panels_follows_its_learner(rank, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(matrices, "_LARGE", 0)
    path = tiny.save(tmp_path, "llama", attention_bias=True)
    learner = made.learner(path, f"model={{lora_rank: {rank}, dtype: bfloat16}}")
    untrained = made.learner(path, "model.dtype=bfloat16")
    learner.update(made.varied_samples(), 11, 0.03)
    sampler = sampler_for(path, dtype=torch.bfloat16)
    sampler.follow(learner, 1)
    assert {type(product._matrix) for product in sampler.products} == {PanelMatrix}
    pairs = converse(sampler, prompts())
    samples = [
        made.sample(ids + reply.ids, range(len(ids), len(ids + reply.ids)), temperature=0.7) for ids, reply in pairs
    ]
    sampled = torch.tensor([logprob for _, reply in pairs for logprob in reply.logprobs])
    near, far = (
        (torch.cat([*map(torch.from_numpy, each.logprobs(samples))]) - sampled).abs().mean()
        for each in (learner, untrained)
    )
    assert near < 0.02 < 0.2 < far
