"""Short runs of the families. As a program, it makes many in one process: `WAY FOLDER NAME...`."""

import dataclasses
import json
import sys
import traceback
import zlib
from pathlib import Path

import torch

import erl
from erl.system.processes.ranks import join_ranks
from tests import made, tiny
from tests.echo import Echo
from tests.families import FAMILIES

SHORT = [
    "algorithm.name=rl",
    "algorithm.kl=0.1",
    "env.name=tests.family_runs:Coin",
    "sampler.deterministic=true",
    "rollout={group_size: 4, temperature: 1}",
    "train={tasks_per_step: 3, micro_batch_tokens: 40, learning_rate: 0.01, guard: false, weight_decay: 0}",
    "run={checkpoint_every: 1, keep_checkpoints: 2}",
]


class Coin(Echo):
    """Its reward varies with the reply, so that every step of a random model has a signal."""

    def step(self, text):
        return dataclasses.replace(super().step(text), reward=zlib.crc32(text.encode()) % 4 / 4)


def adapter(family):
    return ["model.lora_rank=4", *family.lora]


def train(folder, family, run, *more):
    """Two steps from the model in FOLDER/NAME/start."""
    home = folder / family.name
    return erl.train(erl.load_config(None, tiny.overrides(home / "start", home / run, *SHORT, *more)))


def on_two_ranks(folder, family):
    zero = ["train.zero_stage=3", tiny.sharding_everything(folder)]
    train(folder, family, "zero3-full", *zero, "train.gradient_checkpointing=true")
    train(folder, family, "zero3-lora", *zero, *adapter(family))


def through_vllm(folder, family):
    """Also notes what an engine samples that has read the export from disk, as `vllm serve` does."""
    from erl.sampling.vllm.engine import VllmSampler, start_engine
    from tests.sampling.local.test_sampler import converse, prompts

    run = train(folder, family, "vllm", "sampler={backend: vllm, cache_gb: 0.05}", f"model.dtype={family.vllm_dtype}")
    config = made.config("sampler.cache_gb=0.05")
    dtype = getattr(torch, family.vllm_dtype)
    sampler = VllmSampler(start_engine(str(run / "model"), config, join_ranks(), dtype, 128, training=False))
    served = [(prompt, completion.ids, completion.logprobs) for prompt, completion in converse(sampler, prompts(3))]
    sampler.close()
    (run / "served.json").write_text(json.dumps(served))


def inspect_architectures_in_this_process():
    """vLLM would start another Python for each, which takes longer than all the rest."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()


def keep_to_avx2_kernels():
    """vLLM picks Qwen3.5's convolution by the CPU, and scripts/install-vllm-cpu.sh builds none for AVX-512."""
    torch.cpu._is_avx512_bf16_supported = lambda: False


def main(way, folder, *names):
    families = [family for family in FAMILIES if family.name in names]
    if way == "zero3":
        for family in families:
            on_two_ranks(Path(folder), family)
        return
    inspect_architectures_in_this_process()
    keep_to_avx2_kernels()
    for family in families:
        try:
            through_vllm(Path(folder), family)
        except Exception:  # the family's own test shows it
            (Path(folder) / family.name / "failure").write_text(traceback.format_exc())


if __name__ == "__main__":
    main(*sys.argv[1:])
