import pytest
import torch

from erl.sampling.local import matrices
from erl.system import native
from tests import made, needs
from tests.sampling.local.test_sampler import converse, prompts, sampler_for


@pytest.fixture(autouse=True)
def nothing_is_compiled_yet():
    native.compiled.cache_clear()
    yield
    native.compiled.cache_clear()


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=needs.processor("avx512bw"))])
@pytest.mark.parametrize(("gcc", "reason"), [(None, "'gcc'"), ("echo unknown flag >&2; exit 1", "unknown flag")])
def test_without_a_compiler_that_works_torchs_kernels_serve_after_one_warning(
    gcc, reason, dtype, model, tmp_path, monkeypatch, caplog
):
    if gcc:
        (tmp_path / "gcc").write_text(f"#!/bin/sh\n{gcc}")
        (tmp_path / "gcc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(native, "cpu_has", {"avx512_bf16", "avx512f"}.__contains__)
    monkeypatch.setattr(matrices, "_LARGE", 0)
    monkeypatch.setattr(matrices, "cpu_has_bfloat16", lambda: True)
    assert made.learner(model, f"model.dtype={dtype}").update(made.varied_samples(), 11, 1e-3).grad_norm > 0
    sampler = sampler_for(model, dtype=getattr(torch, dtype))
    assert {type(product._matrix) for product in sampler.products} == {matrices.OneDnnMatrix}
    assert converse(sampler, prompts(3))
    (warning,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert reason in warning


@pytest.mark.parametrize(
    ("dtype", "flags"),
    [
        (torch.float32, {"avx", "fma"}),
        (torch.float32, {"avx2"}),
        (torch.bfloat16, {"avx2", "fma", "avx512f"}),
        (torch.bfloat16, {"avx512_bf16", "amx_bf16"}),
    ],
)
def test_on_a_processor_that_they_do_not_suit_nothing_is_compiled_or_said(dtype, flags, monkeypatch, caplog):
    monkeypatch.setattr(native, "cpu_has", flags.__contains__)
    assert native.compiled(matrices.__file__, dtype) is None
    assert not caplog.text
