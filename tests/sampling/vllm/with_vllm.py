"""Run by test_vllm.py, in a process of its own: real vLLM against the learner, through sleeps and syncs."""

import sys
import tempfile
from pathlib import Path

import pytest
import torch

from erl.chat.chat import Chat
from erl.errors import RunError
from erl.sampling.vllm.engine import VllmSampler, start_engine
from erl.system.processes.ranks import join_ranks
from tests import made, structured, tiny
from tests.sampling.local.test_sampler import assert_drawn_from, converse, prompts

with tempfile.TemporaryDirectory() as scratch:
    path = structured.save(Path(scratch) / "base", sys.argv[1])
    config = made.config("sampler.cache_gb=0.05")
    sampler = VllmSampler(start_engine(path, config, join_ranks(), torch.float32, 256, training=True))
    long_prompts = [[5] * 70 + prompt for prompt in prompts()]  # whole blocks, so that the prefix cache holds them
    seen = [converse(sampler, long_prompts)]
    for version, lora in enumerate((0, 4), 1):
        sampler.sleep()
        learner = made.learner(path, f"model.lora_rank={lora}")
        learner.update(made.varied_samples(), 1, 0.02)
        sampler.load_weights(learner.weights(checkpoint_format=True), version)
        (folder := Path(scratch) / str(version)).mkdir()
        learner.export_model(folder, Chat(tiny.tokenizer()))
        seen.append(converse(sampler, long_prompts))
        assert_drawn_from(folder, seen[-1])
        assert converse(sampler, long_prompts) == seen[-1]
        structured.assert_enforced_and_scored_alike(sampler, learner)
        assert [each.ids for _, each in seen[-1]] != [each.ids for _, each in seen[-2]]
    lacking = ((name, each) for name, each in learner.weights(checkpoint_format=True) if "1.mlp.down" not in name)
    with pytest.raises(RunError, match=r"nothing for model\.layers\.1\.mlp\.down_proj\.weight,"):
        sampler.load_weights(lacking, 3)
    sampler.close()
    print("synced", len(seen) - 1)
