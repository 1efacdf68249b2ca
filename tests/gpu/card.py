"""What the GPU tests share."""

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
_LOGGERS = ("erl.models", "erl.learning", "erl.sampling")


def warnings_of(caplog):
    """A fast path that falls back says so here."""
    return [record.message for record in caplog.records if record.name.startswith(_LOGGERS)]
