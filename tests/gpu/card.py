"""What the GPU tests share."""

import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
IS_STAND_IN = "STAND_IN_CARD" in os.environ
not_on_the_stand_in = pytest.mark.skipif(IS_STAND_IN, reason="the stand-in card runs no vLLM, DeepSpeed or TRL")
on_the_stand_in = pytest.mark.skipif(not IS_STAND_IN, reason="needs the stand-in card")

_LOGGERS = ("erl.models", "erl.learning", "erl.sampling")


def warnings_of(caplog):
    """A fast path that falls back says so here."""
    return [record.message for record in caplog.records if record.name.startswith(_LOGGERS)]
