"""Patches, without a server."""

import pytest
import torch

from erl.sampling.vllm.patches import apply_patch, make_patch


def bits(tensor):
    return tensor.reshape(-1).view(torch.uint8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64, torch.uint8])
@pytest.mark.parametrize("shape", [(), (1,), (13,), (5, 7), (3, 4, 9)])
def test_a_patch_gives_the_new_tensor_bit_for_bit(dtype, shape):
    generator = torch.Generator().manual_seed(0)
    old = (50 * torch.rand(shape, generator=generator)).to(dtype)
    new = old.clone()
    new.view(-1)[::3] += 1
    assert make_patch(old, old.clone()) is None
    assert apply_patch(old, make_patch(old, new))
    assert torch.equal(bits(old), bits(new))


def test_signs_of_zero_and_values_that_are_no_numbers_are_kept():
    old = torch.tensor([0.0, torch.nan, torch.nan, 1.0])
    new = torch.tensor([-0.0, torch.nan, 2.0, torch.inf])
    assert apply_patch(old, make_patch(old, new))
    assert torch.equal(bits(old), bits(new))


def test_a_patch_on_another_tensor_fails_its_checksum():
    patch = make_patch(torch.tensor([1.0, 2.0]), torch.tensor([1.0, 3.0]))
    assert not apply_patch(torch.tensor([5.0, 2.0]), patch)


def test_a_small_step_in_bfloat16_takes_a_few_hundredths_of_the_bytes():
    generator = torch.Generator().manual_seed(0)
    weights = 0.03 * torch.randn(256, 256, generator=generator)
    stepped = weights + 1e-6 * torch.randn(256, 256, generator=generator).sign()
    assert make_patch(weights.bfloat16(), stepped.bfloat16()).nbytes < weights.bfloat16().nbytes / 25
