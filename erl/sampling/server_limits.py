"""The models that a vLLM server would sample wrongly. It reloads weights without the repairs in `vllm_internals`."""

from __future__ import annotations

import os
from collections.abc import Sequence

from erl.config.schema import SamplerConfig
from erl.errors import InputError
from erl.sampling.vllm.server import connect

_NOT_RELOADED = {"gpt_oss": "gpt-oss's attention sinks", "phi": "Phi's output bias"}
_WAY_OUT = "An engine in this process samples it right: set sampler.url=null"


async def check_reloads(config: SamplerConfig, model_type: str, has_experts: bool, origins: Sequence[str]) -> None:
    """`origins` name the model with which all but the linear layers stay equal. There are none in full training."""
    lost = _NOT_RELOADED.get(model_type)
    if lost and not origins:
        raise InputError(
            f"sampler.url: a vLLM server does not reload {lost}, which this run trains. {_WAY_OUT}. "
            "Or train an adapter, with model.lora_rank."
        )
    async with connect(config) as client:
        if has_experts:
            facts = await client.retrying(client.call, "GET", "/server_info")
            if "device_config=cpu" in facts["vllm_config"]:
                raise InputError(f"sampler.url: on a CPU, a vLLM server corrupts this model's experts. {_WAY_OUT}.")
        if lost:
            served = (await client.retrying(client.call, "GET", "/v1/models"))["data"][0]["root"]
            if os.path.realpath(served) not in map(os.path.realpath, origins):
                raise InputError(
                    f"sampler.url: a vLLM server does not reload {lost}, and this one began with {served}. "
                    f"{_WAY_OUT}. Or start the server with {origins[0]}."
                )
