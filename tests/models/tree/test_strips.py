import numpy as np
import pytest
import torch

from erl.models.tree import strips
from erl.models.tree.attention import TreeLayout
from erl.models.tree.blocks import Scoring
from erl.models.tree.chains import Chain

# A row of several strips, a long branch that leaves it, and two short ones that share a block.
CHAINS = (
    Chain(np.arange(300), 300),
    Chain(np.r_[:150, 300:490], 190),
    Chain(np.r_[:150, 300:310, 490:520], 30),
    Chain(np.r_[:20, 520:560], 40),
)


def attended(dtype, window, has_sinks):
    """The output, and the gradient of each input."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, heads, 560, 16) for heads in (6, 2, 2)] + [(6,)] * has_sinks
    inputs = [torch.randn(shape, generator=generator).bfloat16().to(dtype).requires_grad_() for shape in shapes]
    scoring = Scoring(0.3, window, None, inputs[3] if has_sinks else None)
    output = TreeLayout(CHAINS, 560, torch.device("cpu")).attend(0, *inputs[:3], scoring)
    upstream = torch.randn(output.shape, generator=generator).to(dtype)
    return [each.float() for each in (output, *torch.autograd.grad(output, inputs, upstream))]


@pytest.mark.parametrize(("window", "has_sinks"), [(None, False), (37, False), (37, True)])
def test_products_give_the_kernels_float32_numbers_but_for_rounding(window, has_sinks, monkeypatch):
    expected = attended(torch.float32, window, has_sinks)
    monkeypatch.setattr(strips, "suit", lambda *_: True)
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 0.02)):
        for found, wanted in zip(attended(dtype, window, has_sinks), expected, strict=True):
            assert (found - wanted).norm() < tolerance * wanted.norm()
