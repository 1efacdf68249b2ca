"""Every reach into vLLM beyond its public interface, with the reason. They fit the version that setup.cfg pins."""

from __future__ import annotations

import contextlib
import inspect
import logging
import sys
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from erl.errors import RunError
from erl.models.loading import some_of
from erl.models.weights.shards import Tensors

# gpt-oss's attention sinks and Phi's output bias. vLLM writes them past the loaders that a reload listens to.
_LOST_IN_A_RELOAD = (".sinks", "lm_head.bias")

_shared_classes: set[type] = set()


@contextlib.contextmanager
def llvmlite_hidden() -> Iterator[None]:
    """On a CPU vLLM scans every loaded module as it starts, and fails on this one, which bm25s loads through numba."""
    name = "llvmlite.binding.ffi"
    module = sys.modules.pop(name, None)
    try:
        yield
    finally:
        if module is not None:
            sys.modules[name] = module


def share_transformers_classes() -> None:
    """Call once an engine has started.

    vLLM runs some families, such as Olmo-3 and Phi, on transformers' own class, whose construction and call it replaces
    for the whole process. The learner's model of that class could then not be built, and would skip its hooks.
    """
    from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper

    for kind in TorchCompileWithNoGuardsWrapper.__subclasses__():
        if issubclass(kind, transformers.PreTrainedModel) and kind not in _shared_classes:
            _shared_classes.add(kind)
            _keep_patches_to_engines(kind)


def _keep_patches_to_engines(kind: Any) -> None:
    from vllm.config import get_current_vllm_config_or_none

    engine_init = kind.__init__
    engine_call = kind.__call__
    plain_init = inspect.getclosurevars(engine_init).nonlocals["old_init"]

    def init(self: Any, *arguments: Any, **keywords: Any) -> None:
        chosen = plain_init if get_current_vllm_config_or_none() is None else engine_init
        chosen(self, *arguments, **keywords)

    def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        chosen = engine_call if "vllm_config" in vars(self) else torch.nn.Module.__call__
        return chosen(self, *arguments, **keywords)

    kind.__init__ = init
    kind.__call__ = call


def reload_weights(engine: Any, weights: Tensors) -> None:
    """Replace all of an engine's weights, or stop."""
    (left_out,) = engine.collective_rpc(_reload_in_worker, args=(weights,))
    if left_out:
        raise RunError(
            f"The weight sync gave vLLM nothing for {some_of(left_out)}, so it would sample from another model. "
            "Set sampler.backend=transformers."
        )


def for_reloading(model_type: str, weights: Tensors) -> Iterator[tuple[str, Tensor]]:
    """A reload drops gpt-oss's experts in silence if they come stacked, as its checkpoints have them."""
    for name, tensor in weights:
        block, _, last = name.rpartition(".")
        if model_type == "gpt_oss" and block.endswith(".experts"):
            yield from ((f"{block}.{number}.{last}", expert) for number, expert in enumerate(tensor))
        else:
            yield name, tensor


def _reload_in_worker(worker: Any, weights: Tensors) -> set[str]:
    """Returns the names of the parameters that kept their old values."""
    model = worker.get_model()
    late = []

    def others() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in for_reloading(worker.model_config.hf_config.model_type, weights):
            if name.endswith(_LOST_IN_A_RELOAD):
                late.append((name, tensor))
            else:
                yield name, tensor

    if worker.device.type == "cpu":
        _forget_expert_kernels(model)
    with _names_not_loaded() as left_out:
        worker.reload_weights(weights_iterator=others())
    if late:
        left_out -= model.load_weights(late)
        _copy_sinks_again(model, worker.model_config.dtype)
    return left_out


def _copy_sinks_again(model: Any, dtype: torch.dtype) -> None:
    """FlashInfer reads a float32 copy of the sinks, which the reload made before they were written."""
    from vllm.model_executor.layers.attention import Attention

    for layer in model.modules():
        if isinstance(layer, Attention):
            layer.impl.process_weights_after_loading(dtype)


def _forget_expert_kernels(model: Any) -> None:
    """On a CPU, vLLM lays experts out for its kernel only while it builds that kernel, so have it built again."""
    for layer in model.modules():
        method: Any = getattr(layer, "quant_method", None)
        if getattr(method, "moe_kernel", None) is not None:
            method.moe_kernel = None


@contextlib.contextmanager
def _names_not_loaded() -> Iterator[set[str]]:
    """vLLM tells of the parameters that a reload left out only in its log, at a level that we hide."""
    logger = logging.getLogger("vllm.model_executor.model_loader.reload.inplace")
    names: set[str] = set()

    def note(record: Any) -> bool:
        if "not loaded" not in record.msg:
            return True
        names.update(record.args[0])
        return False

    level = logger.level
    logger.setLevel(min(logger.getEffectiveLevel(), logging.WARNING))
    logger.addFilter(note)
    try:
        yield names
    finally:
        logger.removeFilter(note)
        logger.setLevel(level)


def sleeping_addresses() -> set[int]:
    """Of the segments on the GPU that sleep has unmapped. Only vLLM's allocator knows: torch counts them as in use."""
    from vllm.device_allocator.cumem import CuMemAllocator

    allocations = CuMemAllocator.instance.pointer_to_data if CuMemAllocator.instance else {}
    return {address for address, allocation in allocations.items() if allocation.is_asleep}


def shut_down(engine: Any) -> None:
    """An engine has no public way to end. Its core's would also destroy the default process group, which is ours.

    It would destroy NCCL groups too, which waits for all their ranks: after a failure on this one, for ever. They go
    with the default group.
    """
    destroy = torch.distributed.destroy_process_group

    def destroy_unless_shared(group: Any = None) -> None:
        if group is not None and (group.size() == 1 or "nccl" not in torch.distributed.get_backend(group)):
            destroy(group)

    torch.distributed.destroy_process_group = destroy_unless_shared
    try:
        engine.engine_core.shutdown()
    finally:
        torch.distributed.destroy_process_group = destroy
