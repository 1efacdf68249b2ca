"""A model's tokenizer, sampler and environments, put together from a config."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from erl.config.schema import Config, ModelConfig
from erl.models.loading import arithmetic_dtype, checkpoint_stop_ids, load_architecture, load_model, load_tokenizer
from erl.planning.plan import Plan
from erl.rollout.chat import Chat
from erl.sampling.protocol import Sampler
from erl.system.ranks import Ranks
from erl.system.text import read_text


def load_chat(path: str, config: ModelConfig) -> Chat:
    stop_ids = checkpoint_stop_ids(path, load_architecture(path, config))
    tokenizer = load_tokenizer(path, config)
    if config.chat_template is not None:
        tokenizer.chat_template = read_text(Path(config.chat_template))
    return Chat(tokenizer, stop_ids, config.template_options)


@contextlib.contextmanager
def open_sampler(path: str, config: Config, plan: Plan, ranks: Ranks, *, training: bool) -> Iterator[Sampler]:
    """For training it is asleep until it gets the learner's weights. Otherwise it has those at `path`."""
    dtype = arithmetic_dtype(config.model, ranks.device)
    sampler: Sampler
    if plan.backend == "transformers":
        from erl.sampling.transformers import TransformersSampler

        sampler = TransformersSampler(load_model(path, config.model), ranks.device, dtype, plan.cache_tokens)
    elif plan.backend == "vllm":
        from erl.sampling.vllm import VllmSampler, start_engine

        engine = start_engine(path, config, ranks, dtype, plan.context, training=training, share=plan.sampler_share)
        sampler = VllmSampler(engine)
    else:
        from erl.sampling.server import ServerSampler

        sampler = ServerSampler(
            config.sampler, Path(config.sampler.weights_dir or config.run.dir), ranks, dtype, plan.context
        )
    with contextlib.closing(sampler):
        if training:
            sampler.sleep()
        elif plan.backend == "server":  # which may be serving any weights
            from erl.models.checkpoint_format import in_checkpoint_format

            model = load_model(path, config.model)
            sampler.load_weights(in_checkpoint_format(model, model.named_parameters()), version=0)
        yield sampler
