"""Tiny models whose recurrent layers remember. Random ones forget at once, which would hide a wrong state."""

from pathlib import Path

import torch

from erl.models.shards import write_tensors
from tests import tiny

KINDS = ["qwen3_5_text", "qwen3_5_moe_text", "nemotron_h"]


def save(folder, kind, **sizes):
    """As `tiny.save`, for any kind."""
    path = tiny.save(folder, kind, **sizes)
    tensors = {name: tensor.clone() for name, tensor in tiny.tensors(path).items()}
    for name, tensor in tensors.items():
        if name.endswith("A_log"):
            tensor.copy_(torch.linspace(-5, -1, len(tensor)))
    write_tensors(Path(path), "model", tensors.items())
    return path
