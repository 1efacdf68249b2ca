import os
from pathlib import Path

import pytest
from hypothesis import settings

from erl.errors import forget_warnings
from tests import needs

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and their models are tiny
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _warnings_are_new():
    forget_warnings()


@pytest.fixture(scope="module")
def own_kernels(request):
    """Our kernels in C as built for one instruction set, also where a run would take another. Gives their type."""
    import torch

    from erl.system import native

    flag = getattr(request, "param", "avx512_bf16")
    is_narrow = flag == "avx512_bf16"
    with pytest.MonkeyPatch.context() as patch:
        if is_narrow and not native.cpu_has(flag):
            emulation = needs.ROOT / "tests" / "system" / "emulated_bfloat16.h"
            patch.setattr(native, "_COMPILER", (*native._COMPILER, "-include", str(emulation)))
        patch.setattr(native, "cpu_has", {flag, "fma"}.__contains__)
        native.compiled.cache_clear()
        yield torch.bfloat16 if is_narrow else torch.float32
    native.compiled.cache_clear()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny random Llama with a ChatML template."""
    from tests import tiny

    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def settings_for(model, tmp_path):
    """Overrides for a short run of that model on the two-turn Echo task."""
    from tests import tiny

    return lambda *more, run="run": tiny.overrides(model, tmp_path / run, *more)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """With ERL_NO_SKIPS set, a test that lacks a package, a program or data fails. One that lacks hardware skips."""
    report = yield
    lacks_hardware = Path(item.path).parent.name == "gpu" or needs.LACKING_HARDWARE in str(report.longrepr)
    if report.skipped and os.environ.get("ERL_NO_SKIPS") and not lacks_hardware:
        report.outcome, report.longrepr = "failed", f"Skipped, which ERL_NO_SKIPS forbids: {report.longrepr}"
    return report
