"""The sampler that a plan names. Each backend is imported only when it is used."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from erl.config.schema import Config
from erl.models.loading import arithmetic_dtype, load_model
from erl.models.locate import check_trainable, lineage, read_model_config
from erl.models.weights.export import Exporter
from erl.models.weights.starting_weights import starting_weights
from erl.planning.memory.plan import Plan
from erl.sampling.protocol import Sampler
from erl.system.loops import run_to_end
from erl.system.processes.ranks import Ranks


@contextlib.contextmanager
def open_sampler(path: str, config: Config, plan: Plan, ranks: Ranks) -> Iterator[Sampler]:
    """For training it is asleep until it gets the learner's weights. Otherwise it has those at `path`."""
    if plan.job.learns:
        check_trainable(path)
    if plan.backend == "transformers":
        sampler = _transformers(path, config, ranks, plan.cache_tokens)
    elif plan.backend == "vllm":
        sampler = _vllm(path, config, plan, ranks)
    else:
        sampler = _server(path, config, plan, ranks)
    with contextlib.closing(sampler):
        if plan.job.learns:
            sampler.sleep()
        elif _needs_weights(path, plan):
            start = starting_weights(path, config.model, whole=False)
            sampler.load_weights(Exporter(start.model, path, config.model).tensors(start.state()), version=0)
        yield sampler


def open_frozen(path: str, config: Config, plan: Plan, ranks: Ranks) -> contextlib.closing[Sampler]:
    """A reflector's, through transformers whatever the policy's sampler is: vLLM takes one engine a process."""
    return contextlib.closing(_transformers(path, config, ranks, plan.reflector_cache_tokens))


def _needs_weights(path: str, plan: Plan) -> bool:
    """A server may be serving any weights, and vLLM has read only the base of an adapter."""
    return plan.backend == "server" or (plan.backend == "vllm" and len(lineage(path)) > 1)


def _transformers(path: str, config: Config, ranks: Ranks, cache_tokens: int) -> Sampler:
    from erl.sampling.local.sampler import TransformersSampler

    dtype = arithmetic_dtype(config.model, ranks.device)
    model = load_model(path, config.model)
    return TransformersSampler(model, ranks.device, dtype, cache_tokens, config.sampler.fused)


def _vllm(path: str, config: Config, plan: Plan, ranks: Ranks) -> Sampler:
    from erl.sampling.vllm.engine import VllmSampler, start_engine

    dtype = arithmetic_dtype(config.model, ranks.device)
    engine = start_engine(path, config, ranks, dtype, plan.context, training=plan.job.learns, share=plan.sampler_share)
    return VllmSampler(engine)


def _server(path: str, config: Config, plan: Plan, ranks: Ranks) -> Sampler:
    from erl.sampling.vllm.server import ServerSampler, check_reloads

    dtype = arithmetic_dtype(config.model, ranks.device)
    weights_dir = Path(config.sampler.weights_dir or config.run.dir)
    model_type = read_model_config(path).get("model_type", "")
    origins = [] if plan.job.learns and not config.model.lora_rank else [path, config.model.name]
    run_to_end(check_reloads(config.sampler, model_type, plan.job.shape.has_experts, origins))
    return ServerSampler(config.sampler, weights_dir, ranks, dtype, plan.context, model_type)
