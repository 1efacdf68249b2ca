import pytest
import torch

from erl.sampling.local import packed


@pytest.mark.parametrize("rows", [1, 16, 65])
@pytest.mark.parametrize("outputs", [288, 256, 272, 260])
def test_strips_of_any_width_or_none_give_the_linear_layers_numbers(outputs, rows, monkeypatch):
    monkeypatch.setattr(packed, "_STRIP_WIDTHS", (48, 32, 16))
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(outputs, 256, generator=generator)
    bias = torch.randn(outputs, generator=generator)
    inputs = torch.randn(rows, 256, generator=generator)
    found = packed.product_with(weight, bias)(inputs)
    torch.testing.assert_close(found, torch.nn.functional.linear(inputs, weight, bias), atol=1e-4, rtol=0)
