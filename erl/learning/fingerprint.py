"""A short name for a model's weights."""

import zlib

import torch
from torch import nn


@torch.no_grad()
def weights_fingerprint(model: nn.Module) -> str:
    """Tells one set of weights from another, from a sample of each tensor."""
    checksum = 0
    for parameter in model.parameters():
        checksum = zlib.crc32(parameter.flatten()[:: parameter.numel() // 256 + 1].numpy().tobytes(), checksum)
    return f"{checksum:08x}"
