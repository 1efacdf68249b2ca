"""Calls to a vLLM server, and the check of it before a run."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from erl.config.schema import SamplerConfig
from erl.errors import InputError, RunError
from erl.system.http import Client, Server, ServerFailed

T = TypeVar("T")

MARK = "erl-"  # begins the weight versions that we set, and the names of our adapters

_KEY_VARIABLE = "VLLM_API_KEY"

# A server reloads weights without the repairs in `internals`.
_NOT_RELOADED = {"gpt_oss": "gpt-oss's attention sinks", "phi": "Phi's output bias"}
_WAY_OUT = "An engine in this process samples it right: set sampler.url=null"


@dataclass(frozen=True)
class Needs:
    """What a run asks of a server."""

    context: int
    model_type: str = ""
    has_experts: bool = False
    origins: Sequence[str] = ()  # name the model with which all but the linear layers stay equal; none in full training


@dataclass(frozen=True)
class Abilities:
    """What a server was started with."""

    on_cpu: bool = False
    adapter_rank: int = 0  # the highest that it takes while it runs
    extension: str = ""  # of its workers


class VllmClient(Client):
    async def call(self, method: str, route: str = "", body: Any = None, *, parsed: bool = True) -> Any:
        try:
            return await super().call(method, route, body, parsed=parsed)
        except ServerFailed as error:
            if error.status == 404 and body and "model" in body:  # an adapter, which a restart has taken away
                raise ServerFailed(str(error)) from error
            if error.status == 404 and not route.startswith("/v1"):
                raise InputError(
                    f"sampler.url: the server takes no weight updates, as it has no {route}. "
                    "Start vLLM 0.32 with VLLM_SERVER_DEV_MODE=1."
                ) from error
            if error.status in (401, 403):
                raise InputError(f"sampler.url: the server refused the key ({error}). Set {_KEY_VARIABLE}.") from error
            if error.lasting:
                raise InputError(f"sampler.url: the server answered with {error}") from error
            raise

    async def retrying(self, action: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        try:
            return await super().retrying(action, *arguments)
        except ServerFailed as error:
            raise RunError(
                f"The vLLM server at {self.server.url} keeps failing ({error}). "
                "Once it is back, the same command resumes from the last checkpoint."
            ) from error


def connect(config: SamplerConfig) -> contextlib.aclosing[VllmClient]:
    url = str(config.url).rstrip("/").removesuffix("/v1")
    return contextlib.aclosing(VllmClient(Server("vLLM server", url, config.timeout, config.retries, _KEY_VARIABLE)))


async def ask_version(client: Client) -> str:
    return (await client.call("GET", "/weight_info"))["weight_version"]


async def check_server(config: SamplerConfig, needs: Needs) -> Abilities:
    """Refuses a server that takes no weights, or that would sample this model wrongly."""
    lost = _NOT_RELOADED.get(needs.model_type)
    if lost and not needs.origins:
        raise InputError(
            f"sampler.url: a vLLM server does not reload {lost}, which this run trains. {_WAY_OUT}. "
            "Or train an adapter, with model.lora_rank."
        )
    async with connect(config) as client:
        served = (await client.retrying(client.call, "GET", "/v1/models"))["data"][0]
        await client.retrying(ask_version, client)
        abilities = await client.retrying(_ask_abilities, client)
    limit = served.get("max_model_len") or needs.context
    if limit < needs.context:
        raise InputError(
            f"sampler.url: the server takes {limit} tokens, but rollout.max_context_tokens is {needs.context}. "
            "Lower that, or start the server with a larger --max-model-len."
        )
    if needs.has_experts and abilities.on_cpu:
        raise InputError(f"sampler.url: on a CPU, a vLLM server corrupts this model's experts. {_WAY_OUT}.")
    if lost and os.path.realpath(served["root"]) not in map(os.path.realpath, needs.origins):
        raise InputError(
            f"sampler.url: a vLLM server does not reload {lost}, and this one began with {served['root']}. "
            f"{_WAY_OUT}. Or start the server with {needs.origins[0]}."
        )
    return abilities


async def _ask_abilities(client: Client) -> Abilities:
    """A server that does not tell gets whole weights. One with no pip fails here, as it also lists its packages."""
    try:
        facts = await Client.call(client, "GET", "/server_info?config_format=json")
    except ServerFailed as error:
        if error.status in (404, 500):
            return Abilities()
        raise
    config = facts.get("vllm_config")
    if not isinstance(config, dict):
        return Abilities()
    takes_adapters = config["lora_config"] and facts["vllm_env"]["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]
    return Abilities(
        on_cpu=config["device_config"]["device"] == "cpu",
        adapter_rank=config["lora_config"]["max_lora_rank"] if takes_adapters else 0,
        extension=config["parallel_config"]["worker_extension_cls"],
    )
