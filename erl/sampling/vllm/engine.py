"""vLLM in this process, one engine a rank, sharing the GPU with the learner."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from erl.config.schema import Config
from erl.errors import InputError, RunError
from erl.models.loading import tokenizer_source
from erl.models.locate import base_model
from erl.models.weights.shards import Tensors
from erl.sampling.protocol import Request, Trained
from erl.sampling.pump import PumpedSampler
from erl.sampling.vllm import internals
from erl.system.cuda import expandable_segments, peak_memory
from erl.system.processes.ranks import Ranks
from erl.types import Completion, Stop

_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "ERROR", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}
_CPU_ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
}


def start_engine(
    path: str, config: Config, ranks: Ranks, dtype: torch.dtype, context: int, *, training: bool, share: float = 0.3
) -> Any:
    """An in-process `LLMEngine`. Training starts it from dummy weights, so that a broken sync fails at step 1."""
    gpu = ranks.device.type == "cuda"
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # weights are handed over in memory
    for name, value in (_ENVIRONMENT if gpu else _ENVIRONMENT | _CPU_ENVIRONMENT).items():
        os.environ.setdefault(name, value)
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # calls that vLLM makes
    from vllm import EngineArgs, LLMEngine
    from vllm.config import StructuredOutputsConfig

    arguments = EngineArgs(
        model=base_model(path),
        dtype=str(dtype).removeprefix("torch."),
        config_format="hf",  # as the learner reads it; Mistral's folders also have a format of their own
        load_format="dummy" if training else "hf",
        language_model_only=True,
        max_model_len=context,
        logprobs_mode="processed_logprobs",  # at the request's temperature
        generation_config="vllm",  # and not the makers' top-p or penalties
        tokenizer=tokenizer_source(path),  # for grammars alone
        tokenizer_mode="hf",
        structured_outputs_config=StructuredOutputsConfig(backend="guidance"),  # whose masks the learner makes again
        enable_prefix_caching=True,
        distributed_executor_backend="external_launcher",
        disable_log_stats=True,
        trust_remote_code=config.model.trust_remote_code,
        seed=0,
        **(_gpu_options(config, training, share) if gpu else _cpu_options(config, context)),
    )
    threads = torch.get_num_threads()
    # The memory pools that sleep unmaps cannot hold expandable segments, and the engine makes all of them now.
    with ranks.as_launched(), internals.llvmlite_hidden(), expandable_segments(False):
        _fit_to_model(arguments, dtype, gpu)
        try:
            return LLMEngine.from_engine_args(arguments)
        except NotImplementedError as error:
            raise _unsupported(path, error) from error
        finally:
            internals.share_transformers_classes()
            torch.set_num_threads(threads)


def _fit_to_model(arguments: Any, dtype: torch.dtype, gpu: bool) -> None:
    """Refuse a model that vLLM would fail on later, and turn off what it cannot do for this one."""
    try:
        model = arguments.create_model_config()
    except ValueError as error:
        raise _unsupported(arguments.model, error) from error
    if dtype == torch.float32 and hasattr(model.hf_text_config, "linear_num_value_heads"):
        raise InputError(
            f"model.dtype: vLLM's kernels for the linear attention of {arguments.model} take no float32. "
            "Set model.dtype=bfloat16, or sampler.backend=transformers."
        )
    recurrent = model.is_hybrid or model.is_attention_free
    if recurrent and gpu:
        arguments.max_num_seqs = None  # its default of 128: it refuses a cache that has no state for each of them
    if recurrent and not gpu:
        arguments.enable_prefix_caching = False  # a recurrent state is cached only with chunked prefill


def _unsupported(path: str, error: Exception) -> InputError:
    reason = " ".join(str(error).partition(" [type=")[0].split())[:300].rstrip(".")  # pydantic adds all its input
    return InputError(f"sampler.backend: vLLM cannot run {path} here: {reason}. Set sampler.backend=transformers.")


def _gpu_options(config: Config, training: bool, share: float) -> dict[str, Any]:
    options: dict[str, Any] = {
        "enable_sleep_mode": training,
        "gpu_memory_utilization": min(share, 0.95),
        "max_num_seqs": 512,  # a bare engine has 128 and 2,048, whatever the card
        "max_num_batched_tokens": 8192,
    }
    if config.sampler.cache_gb:
        options["kv_cache_memory_bytes"] = int(config.sampler.cache_gb * 2**30)
    return options


def _cpu_options(config: Config, context: int) -> dict[str, Any]:
    return {
        "enforce_eager": True,
        "block_size": 32,  # the default of 128 tokens would give short prompts no cache hits
        "gpu_memory_utilization": 0.05,
        "enable_chunked_prefill": False,  # it fails on a seeded request whose prompt is cut into chunks
        "max_num_batched_tokens": max(context, 2048),
        "kv_cache_memory_bytes": int((config.sampler.cache_gb or 2) * 2**30),
    }


def _note_sleeping_memory() -> None:
    if torch.cuda.is_initialized():
        peak_memory.set_unmapped(internals.sleeping_addresses())


class VllmSampler(PumpedSampler):
    def __init__(self, engine: Any) -> None:
        super().__init__()
        self._engine = engine
        self._asleep = False
        self._version = 0

    def sleep(self) -> None:
        if not self._asleep:
            self._engine.sleep(level=2)  # drops the weights as well: new ones follow
            self._asleep = True
            _note_sleeping_memory()

    def follow(self, learner: Trained, version: int) -> None:
        self.load_weights(learner.weights(checkpoint_format=True), version)

    def load_weights(self, weights: Tensors, version: int) -> None:
        if self._asleep:
            self._wake("weights")
        internals.reload_weights(self._engine, weights)
        if self._asleep:
            self._wake("kv_cache")
        self._asleep = False
        self._reset_cache()
        self._version = version

    def close(self) -> None:
        if self._asleep:  # on CUDA it would release the sleeping memory a second time
            self._wake("weights")
            self._wake("kv_cache")
        internals.shut_down(self._engine)

    def _wake(self, part: str) -> None:
        torch.cuda.empty_cache()  # or what the learner has freed is not there for the engine
        self._engine.wake_up(tags=[part])
        _note_sleeping_memory()

    def _reset_cache(self) -> None:
        if not self._engine.reset_prefix_cache():
            raise RunError("vLLM did not reset its prefix cache, so it would sample from keys of older weights.")

    def _add(self, number: int, request: Request) -> None:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

        parameters = SamplingParams(
            max_tokens=request.max_tokens,
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=request.top_k,
            seed=request.seed,
            ignore_eos=True,
            stop_token_ids=sorted(request.stop_ids),
            structured_outputs=request.constraint and StructuredOutputsParams(grammar=request.constraint.grammar),
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        prompt = {"type": "token", "prompt_token_ids": list(request.prompt_ids)}
        self._engine.add_request(str(number), prompt, parameters)

    def _step(self) -> Iterable[tuple[int, Completion]]:
        for result in self._engine.step():
            if result.finished:
                (output,) = result.outputs
                if output.finish_reason not in ("stop", "length"):
                    raise RunError(f"vLLM ended a request with the reason {output.finish_reason!r}.")
                ids = tuple(output.token_ids)
                logprobs = tuple(entry[token].logprob for token, entry in zip(ids, output.logprobs, strict=True))
                stop = Stop.EOS if output.finish_reason == "stop" else Stop.LENGTH
                yield int(result.request_id), Completion(ids, logprobs, stop, self._version)

    def _clear(self, unfinished: list[int]) -> None:
        if unfinished:
            self._engine.abort_request(list(map(str, unfinished)))
        self._engine.reset_prefix_cache()
