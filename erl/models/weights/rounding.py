"""Rounding a merged adapter to bfloat16 without losing it.

Most models are published in bfloat16, and an adapter often moves a weight by less than half a step of that type.
Rounding to the nearest value then gives the published weight back, and with it the untrained model.
"""

import torch
from torch import Tensor

_DROPPED = 0xFFFF  # the bits of a float32 that bfloat16 lacks
_STRIDE = 40503  # 2^16 over the golden ratio, whose multiples spread evenly over any run of neighbours


def rounded_without_bias(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A float32 matrix whose values `dtype` holds exactly. Each goes to a neighbour, the nearer one more often.

    The choice follows from a value's place, so it repeats.
    """
    if dtype == torch.float32 or weight.ndim < 2:
        return weight
    places = torch.arange(_DROPPED + 1, device=weight.device)
    dither = (places * _STRIDE & _DROPPED).int().repeat(weight.numel() // len(places) + 1)[: weight.numel()]
    bits = dither.view(weight.shape).add_(weight.detach().contiguous().view(torch.int32))
    return bits.bitwise_and_(~_DROPPED).view(torch.float32)
