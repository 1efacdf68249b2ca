"""Inductor writes the fused functions as Triton, and ptxas builds that for an H100. With no card, none of it runs."""

import copy
import functools
import sys
import types
from collections import defaultdict

import pytest
import torch

from erl.models.kernels.fusion import Fusable
from tests import needs, tiny
from tests.gpu.card import on_the_stand_in, warnings_of
from tests.gpu.test_gpu import WIDE, gradient_of, learner_for

H100 = {
    "max_shared_mem": 227 << 10,
    "multiprocessor_count": 132,
    "warpSize": 32,
    "max_num_regs": 65536,
    "mem_clock_rate": 2619000,
    "mem_bus_width": 5120,
    "sm_clock_rate": 1980000,
}
SETTINGS = {"compile_threads": 1, "use_static_cuda_launcher": False, "fx_graph_cache": False}


def fusables():
    modules = [module for name, module in sys.modules.items() if name.startswith("erl.")]
    return {each for module in modules for each in vars(module).values() if type(each) is Fusable}


@pytest.fixture
def driver(monkeypatch, tmp_path):
    """Triton takes the stand-in for an H100, and has no kernel in its caches."""
    import triton
    from torch._inductor.runtime import triton_helpers
    from triton.backends.compiler import GPUTarget

    h100 = types.SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _=0: 0,
        utils=types.SimpleNamespace(get_device_properties=lambda _: H100),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", h100)
    monkeypatch.setattr(triton_helpers, "set_driver_to_gpu", lambda: None)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))


@pytest.fixture
def binaries(driver, monkeypatch):
    """By the name of each function that is compiled from now on. Its graph then runs as plain operations."""
    import sitecustomize
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    built = defaultdict(list)
    latest = []

    def build_without_loading(kernel, *_, **__):
        if not kernel.compile_results:
            kernel.configs = kernel.configs[:1]  # a card would time the others too
            kernel._precompile_worker()
        latest.append(kernel.compile_results[0].kernel.asm["cubin"])

    def compile_for_h100(function, options, **how):
        def backend(graph, inputs):
            plain = copy.deepcopy(graph)
            latest.clear()
            uncached = torch._functorch.config.patch(enable_autograd_cache=False)
            with torch._inductor.config.patch(SETTINGS | options), uncached:
                compile_fx(graph, inputs)
            built[function.__name__] += latest
            return plain.forward

        return sitecustomize.compiled(function, backend=backend, **how)

    monkeypatch.setattr(CachingAutotuner, "precompile", build_without_loading)
    monkeypatch.setattr(torch, "compile", compile_for_h100)
    for fusable in fusables():
        monkeypatch.setattr(fusable, "_compiled", functools.cache(fusable._compile))
        monkeypatch.setattr(fusable, "fault", None)
    yield built
    torch.compiler.reset()


@on_the_stand_in
@needs.package("triton")
def test_every_fused_function_of_an_update_builds_for_an_h100(binaries, tmp_path, caplog):
    path = tiny.save(tmp_path / "model", "llama", max_position_embeddings=2048, **WIDE)
    gradient_of(learner_for(path, "model.dtype=bfloat16"))
    assert warnings_of(caplog) == []
    assert set(binaries) == {fusable._plain.__name__ for fusable in fusables()}
    assert all(kernels and all(each.startswith(b"\x7fELF") for each in kernels) for kernels in binaries.values())
