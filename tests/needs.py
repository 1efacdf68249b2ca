"""What some tests need beyond the base install. Under CI a skip for want of one of these is a failure."""

import importlib.util
import shutil
from pathlib import Path

import pytest

from erl.system.hardware import cpu_has

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT.parent / "shared" / "data"
LACKING_HARDWARE = "this processor lacks"

data = pytest.mark.skipif(not DATA.is_dir(), reason="the real data sets are not at ../shared/data")


def package(name):
    return pytest.mark.skipif(importlib.util.find_spec(name) is None, reason=f"{name} is not installed")


def program(name):
    return pytest.mark.skipif(shutil.which(name) is None, reason=f"{name} is not on PATH")


def processor(flag):
    """No install gives this, so CI may skip for want of it."""
    return pytest.mark.skipif(not cpu_has(flag), reason=f"{LACKING_HARDWARE} {flag}")
