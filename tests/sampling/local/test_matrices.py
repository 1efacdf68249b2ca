"""Each way to hold a matrix, against float64."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from erl.sampling.local import matrices
from erl.sampling.local.matrices import Matrix, OneDnnMatrix, PanelMatrix
from tests import made, needs, tiny
from tests.sampling.local.test_sampler import converse, prompts, sampler_for

BFLOAT16 = [pytest.param("avx512_bf16", marks=needs.processor("avx512bw"))]
FLOAT32 = [pytest.param(flag, marks=needs.processor(flag)) for flag in ("avx512f", "avx2")]

pytestmark = needs.program("gcc")


def built_for(flags):
    return pytest.mark.parametrize("own_kernels", flags, indirect=True)


def numbers(dtype, *shape):
    """Not side by side, as a model's need not be."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(*shape, 2, generator=generator).to(dtype)[..., 0]


@built_for(BFLOAT16 + FLOAT32)
@pytest.mark.parametrize("kind", [Matrix, OneDnnMatrix, PanelMatrix])
@given(
    count=st.integers(0, 40),
    inputs=st.integers(1, 70),
    outputs=st.integers(1, 100),
    rank=st.sampled_from([0, 1, 16, 35]),
    has_bias=st.booleans(),
    narrow=st.sets(st.sampled_from(["weight", "down", "up"])),
)
@example(count=600, inputs=64, outputs=33, rank=3, has_bias=True, narrow={"up"})  # more rows than are taken at once
@example(count=70, inputs=9001, outputs=64, rank=0, has_bias=False, narrow={"weight"})  # and longer ones
def test_rows_by_a_matrix_with_its_bias_and_adapter(own_kernels, kind, count, inputs, outputs, rank, has_bias, narrow):
    dtype = own_kernels
    rows = numbers(dtype, 1, count, inputs)
    drawn = {
        "weight": numbers(dtype, outputs, inputs) / inputs**0.5,
        "down": numbers(dtype, rank, inputs) / inputs**0.5,
        "up": numbers(dtype, outputs, rank) / 4,
    }
    weight, down, up = (each.bfloat16().to(dtype) if name in narrow else each for name, each in drawn.items())
    bias = numbers(dtype, outputs).contiguous() if has_bias else None
    matrix = kind(weight.contiguous())
    found = matrix.times(rows, bias, (kind(down), kind(up)) if rank else None)
    expected = rows.double() @ (weight.double() + up.double() @ down.double()).T + (bias if has_bias else 0)
    if dtype == torch.float32:
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=2e-5)
    else:
        rounds_once = kind is PanelMatrix and not rank
        torch.testing.assert_close(found.double(), expected, rtol=2**-8, atol=1e-4 if rounds_once else 0.04)
    torch.testing.assert_close(matrix.dense(), weight, rtol=0, atol=0)


@built_for(BFLOAT16)
@pytest.mark.parametrize("kind", [Matrix, OneDnnMatrix, PanelMatrix])
def test_a_young_adapters_change_is_rounded_as_the_learner_rounds_it(own_kernels, kind):
    """It is near half a step of the output, so the order of rounding decides whether it counts."""
    rows, weight = numbers(own_kernels, 20, 64), numbers(own_kernels, 96, 64) / 8
    down, up = numbers(own_kernels, 16, 64) / 8, numbers(own_kernels, 96, 16) / 2**11
    found = kind(weight).times(rows, None, (kind(down), kind(up)))
    assert (found == rows @ weight.T + rows @ down.T @ up.T).float().mean() > 0.98


@built_for(FLOAT32)
def test_a_matrix_is_held_in_half_the_bytes_only_if_every_number_fits_and_gives_the_same_bits(own_kernels):
    rows = numbers(own_kernels, 11, 1001)
    weight = numbers(torch.bfloat16, 200, 1001).float()
    changed = weight.clone()
    changed[-1, -1] *= 1 + 2**-23
    narrow, wide = PanelMatrix(weight), PanelMatrix(changed)
    assert narrow._values.nbytes < 0.51 * wide._values.nbytes
    assert torch.equal(wide.dense(), changed)
    assert torch.equal(narrow.times(rows)[:, :-1], wide.times(rows)[:, :-1])


@built_for(FLOAT32)
def test_long_rows_are_summed_nearly_as_exactly_as_short_ones(own_kernels):
    rows, weight = numbers(own_kernels, 8, 16384), numbers(own_kernels, 64, 16384)
    expected = rows.double() @ weight.double().T
    assert (PanelMatrix(weight).times(rows) - expected).norm() < 5e-7 * expected.norm()


@built_for(BFLOAT16 + FLOAT32)
def test_a_rows_result_does_not_depend_on_the_others(own_kernels):
    matrix = PanelMatrix(numbers(own_kernels, 96, 200))
    rows = numbers(own_kernels, 45, 200)
    rows[7] = torch.nan
    together = matrix.times(rows)
    assert together[7].isnan().all()
    assert all(torch.equal(matrix.times(rows[row]), together[row]) for row in range(45) if row != 7)


@built_for(BFLOAT16 + FLOAT32)
def test_rows_that_it_would_read_beyond_are_refused(own_kernels):
    matrix = PanelMatrix(numbers(own_kernels, 32, 64))
    with pytest.raises(ValueError, match="do not fit"):
        matrix.times(numbers(own_kernels, 2, 62))
    with pytest.raises(TypeError, match=str(own_kernels)):
        matrix.times(torch.zeros(2, 64, dtype=torch.int8))


@built_for(BFLOAT16 + FLOAT32)
@pytest.mark.parametrize("rank", [0, 3])
def test_a_sampler_with_panels_follows_its_learner(own_kernels, rank, tmp_path, monkeypatch):
    monkeypatch.setattr(matrices, "_LARGE", 0)
    path = tiny.save(tmp_path, "llama", attention_bias=True)
    dtype = f"model.dtype={str(own_kernels).removeprefix('torch.')}"
    learner = made.learner(path, dtype, f"model.lora_rank={rank}")
    untrained = made.learner(path, dtype)
    learner.update(made.varied_samples(), 11, 0.03)
    sampler = sampler_for(path, dtype=own_kernels)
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
    assert near < (0.02 if own_kernels == torch.bfloat16 else 1e-5)
    assert far > 0.2
