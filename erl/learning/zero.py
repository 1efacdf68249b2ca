"""The optimiser under DeepSpeed.

Parameters and gradients stay in float32, and bfloat16 comes from autocast. So gradients accumulate in float32 at every
stage, and there is one precision path with and without DeepSpeed. The engine is driven directly, because
`Accelerator.backward` would clip and step by itself. Every private name of DeepSpeed that we use is in this file.
"""

from __future__ import annotations

import contextlib
import logging
import os
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from erl.config.deepspeed import deepspeed_settings
from erl.config.schema import TrainConfig
from erl.learning.optimizer import Optimizer, Values
from erl.learning.sharding import own_part, own_range, prepare_leaves
from erl.models.weights.shards import Shard
from erl.system.processes.ranks import Ranks


def import_deepspeed(device: torch.device) -> Any:
    if device.type == "cpu":
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import deepspeed

    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # calls that DeepSpeed makes
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    if device.type == "cpu":
        deepspeed.ops.__compatible_ops__ = {}  # or it spends minutes compiling a shared-memory all-reduce
    return deepspeed


class ZeroOptimizer(Optimizer):
    def __init__(
        self, network: nn.Module, values: Values, config: TrainConfig, ranks: Ranks, stage: int, dtype: torch.dtype
    ) -> None:
        self._ranks = ranks
        self._dtype = dtype
        self._stage = stage
        self._until_closed = contextlib.ExitStack()
        self._until_closed.enter_context(ranks.with_local_rank())  # ZeRO-3 reads it in every forward pass
        self._deepspeed = import_deepspeed(ranks.device)
        super().__init__(network, values, config, ranks.device)

    def _place(self, values: Values, config: TrainConfig, device: torch.device) -> Any:
        self._adam = torch.optim.AdamW(self.trained.values(), weight_decay=config.weight_decay, fused=True)
        modes = [(module, module.training) for module in self.network.modules()]
        trained = sum(parameter.numel() for parameter in self.trained.values())
        settings = deepspeed_settings(config, self._stage, trained, sum(map(Tensor.numel, self.network.parameters())))
        with self._ranks.as_launched():
            self._deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False)
            if self._stage == 3:
                self._fill_shards(values, settings)
            else:
                self._fill_whole(values)
            self._engine, *_ = self._deepspeed.initialize(model=self.network, optimizer=self._adam, config=settings)
        for module, training in modes:
            module.training = training
        return self._engine

    def _fill_shards(self, values: Values, settings: dict[str, Any]) -> None:
        """The engine would put the whole network on the device before it shards it. Each rank reads its own run."""
        for leaf in prepare_leaves(self.network):
            self._deepspeed.utils.set_z3_leaf_module(leaf, True)
        for weight in _only_multiplied(self.network) if self._dtype != torch.float32 else ():
            weight.comm_dtype = self._dtype  # for gathering. Without its own autocast, DeepSpeed reduces in float32
        self._deepspeed.zero.Init(module=self.network, config_dict_or_path=settings, dtype=torch.float32)
        self.network.to(self._ranks.device)  # its buffers
        parameter: Any
        for name, parameter in self.network.named_parameters():
            if values.replace(parameter):
                start, stop = own_range(parameter.ds_numel, self._ranks)
                parameter.ds_tensor[: stop - start] = values.read(name, parameter, start, stop)

    def backward(self, loss: Tensor, last: bool) -> None:
        self._engine.set_gradient_accumulation_boundary(last)
        self._engine.backward(loss * self._ranks.size)  # DeepSpeed averages over ranks

    def _apply(self) -> float:
        if self._stage == 0:  # whole gradients on every rank, and DeepSpeed would not check them
            return super()._apply()
        self._engine.step()  # skips the step if the norm is not finite
        return float("inf") if self._engine.optimizer.overflow else float(self._engine.get_global_grad_norm())

    def shorten(self, learning_rate: float) -> None:
        """Each rank changes its own part, and then hands it on as DeepSpeed's step does."""
        zero = self._engine.optimizer
        if self._stage == 3:
            self._engine.empty_partition_cache()
        super().shorten(learning_rate)
        if self._stage == 3:
            for group in range(len(self._stepped())):
                zero._reassign_or_swap_out_partitioned_parameters(group)
            zero._post_step(set())
        elif self._stage:
            zero.update_lp_params()

    def whole(self, parameter: Tensor) -> Tensor:
        if self._stage < 3 or not isinstance(parameter, nn.Parameter):  # buffers are whole on every rank
            return parameter.detach()
        if hasattr(parameter, "comm_dtype") and parameter.numel():  # a pass has left it gathered, and so rounded
            self._engine.empty_partition_cache()
        with self.gathered([parameter]):
            return parameter.detach()  # which keeps the gathered memory once the parameter has let go of it

    def gathered(self, parameters: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
        # A pass that only scores has begun to fetch the weights for a backward pass, which never comes.
        if self._stage == 3 and any(each.ds_status.name == "INFLIGHT" for each in parameters):
            self._engine.empty_partition_cache()
        return self._deepspeed.zero.GatheredParameters(list(parameters), enabled=self._stage == 3)

    def _stepped(self) -> list[Tensor]:
        if self._stage == 3:  # it takes these out of AdamW's groups between steps, and has no public name for them
            return self._engine.optimizer.fp32_partitioned_groups_flat
        return [parameter for group in self._adam.param_groups for parameter in group["params"]]

    def _allocate_moments(self) -> None:
        super()._allocate_moments()
        if self._stage in (1, 2):  # DeepSpeed would tie parameters to their slices of the moments only after a step
            self._engine.optimizer._lazy_init_hp_params_optimizer_state()

    def shards(self) -> list[Shard]:
        if self._stage == 0:
            return [part for shard in super().shards() for part in own_part(shard, self._ranks)]
        return super().shards()

    def _part(self, parameter: Any, moment: str | None) -> tuple[int, Tensor]:
        if self._stage == 0:
            return super()._part(parameter, moment)
        if self._stage == 3:  # the public `safe_get_local_...` would copy offloaded state to the device
            padded, _ = self._engine.optimizer._get_fp32_opt_state_partition(parameter, True, moment)
            start = self._ranks.rank * len(padded)
            return start, padded[: max(0, parameter.ds_numel - start)]
        fragment = parameter._hp_mapping  # the public `safe_get_full_...` would gather it
        if fragment is None:
            return 0, torch.empty(0)
        return fragment.lp_fragment_address.start, fragment.get_hp_fragment(moment)

    def close(self) -> None:
        with self._until_closed:
            self._engine.destroy()


def _only_multiplied(network: nn.Module) -> list[Any]:
    """The weights that autocast rounds before every use. An adapter's are also merged, and a tied one is looked up."""
    uses = Counter(id(parameter) for _, parameter in network.named_parameters(remove_duplicate=False))
    layers = [layer for name, layer in network.named_modules() if type(layer) is nn.Linear and ".lora_" not in name]
    return [layer.weight for layer in layers if uses[id(layer.weight)] == 1 and layer.out_features > 1]
