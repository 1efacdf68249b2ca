"""vLLM in this process, one engine a rank, sharing the GPU with the learner."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import torch

from erl.config.schema import Config
from erl.errors import RunError
from erl.models.shards import Tensors
from erl.sampling.protocol import Request
from erl.sampling.pump import PumpedSampler
from erl.system.ranks import Ranks
from erl.types import Completion, Stop


def start_engine(
    path: str, config: Config, ranks: Ranks, dtype: torch.dtype, context: int, *, training: bool, share: float = 0.3
) -> Any:
    """An in-process `LLMEngine`. Training starts it from dummy weights, so that a broken sync fails at step 1."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # weights are handed over in memory
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "ERROR", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}
    options: dict[str, Any]
    if ranks.device.type == "cuda":
        options = {"enable_sleep_mode": training, "gpu_memory_utilization": min(share, 0.95)}
        if config.sampler.cache_gb:
            options["kv_cache_memory_bytes"] = int(config.sampler.cache_gb * 2**30)
    else:
        defaults |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_HOST_IP": "127.0.0.1", "TORCHDYNAMO_DISABLE": "1"}
        defaults |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        # The default block of 128 tokens would give short prompts no cache hits.
        options = {"enforce_eager": True, "block_size": 32, "gpu_memory_utilization": 0.05}
        # On a CPU it fails on a seeded request whose prompt is cut into chunks.
        options |= {"enable_chunked_prefill": False, "max_num_batched_tokens": max(context, 2048)}
        options["kv_cache_memory_bytes"] = int((config.sampler.cache_gb or 2) * 2**30)
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # calls that vLLM makes
    from vllm import EngineArgs, LLMEngine

    arguments = EngineArgs(
        model=path,
        dtype=str(dtype).removeprefix("torch."),
        load_format="dummy" if training else "auto",
        max_model_len=context,
        logprobs_mode="processed_logprobs",  # at the request's temperature
        generation_config="vllm",  # and not the makers' top-p or penalties
        skip_tokenizer_init=True,
        enable_prefix_caching=True,
        distributed_executor_backend="external_launcher",
        disable_log_stats=True,
        trust_remote_code=config.model.trust_remote_code,
        seed=0,
        **options,
    )
    threads = torch.get_num_threads()
    with ranks.as_launched(), _llvmlite_hidden():
        engine = LLMEngine.from_engine_args(arguments)
    torch.set_num_threads(threads)
    return engine


@contextlib.contextmanager
def _llvmlite_hidden() -> Iterator[None]:
    """On a CPU vLLM scans every loaded module as it starts, and fails on this one, which bm25s loads through numba."""
    name = "llvmlite.binding.ffi"
    module = sys.modules.pop(name, None)
    try:
        yield
    finally:
        if module is not None:
            sys.modules[name] = module


class VllmSampler(PumpedSampler):
    reads_checkpoint_format = True

    def __init__(self, engine: Any) -> None:
        super().__init__()
        self._engine = engine
        self._asleep = False
        self._version = 0

    def sleep(self) -> None:
        if not self._asleep:
            self._engine.sleep(level=2)  # drops the weights as well: new ones follow
            self._asleep = True

    def load_weights(self, weights: Tensors, version: int) -> None:
        if self._asleep:
            self._wake("weights")
        self._engine.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        if self._asleep:
            self._wake("kv_cache")
        self._asleep = False
        self._reset_cache()
        self._version = version

    def close(self) -> None:
        """vLLM's shutdown would also end the default process group, which is ours and still in use."""
        if self._asleep:  # on CUDA it would release the sleeping memory a second time
            self._wake("weights")
            self._wake("kv_cache")
        destroy = torch.distributed.destroy_process_group
        with mock.patch("torch.distributed.destroy_process_group", lambda group=None: group and destroy(group)):
            self._engine.engine_core.shutdown()

    def _wake(self, part: str) -> None:
        torch.cuda.empty_cache()  # or what the learner has freed is not there for the engine
        self._engine.wake_up(tags=[part])

    def _reset_cache(self) -> None:
        if not self._engine.reset_prefix_cache():
            raise RunError("vLLM did not reset its prefix cache, so it would sample from keys of older weights.")

    def _add(self, number: int, request: Request) -> None:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        parameters = SamplingParams(
            max_tokens=request.max_tokens,
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=request.top_k,
            seed=request.seed,
            ignore_eos=True,
            stop_token_ids=sorted(request.stop_ids),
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
