"""Run by test_guard.py. Forks two ranks, which shorten an update under each ZeRO stage, and then train."""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np
import torch

import erl
import erl.training.run
from erl.learning.zero import import_deepspeed
from erl.system.processes.launch import RENDEZVOUS
from erl.system.processes.ranks import join_ranks
from tests import made, tiny


def assert_shortened_as_if_lower(model, ranks, stage, *settings):
    found = []
    for rate in (0.03, 1e-3):
        learner = made.learner(model, "train.micro_batch_tokens=24", *settings, ranks=ranks, zero_stage=stage)
        learner.update(made.varied_samples(), 11, rate)
        if rate > 1e-3:
            learner.logprobs(made.varied_samples())  # which may leave weights gathered
            learner.shorten_update(1e-3)
        scores = np.concatenate(learner.logprobs(made.varied_samples()))
        found.append((scores, {name: each.clone() for name, each in learner.weights(checkpoint_format=False)}))
        learner.close()
    torch.testing.assert_close(*found, atol=2e-4, rtol=0)


def work(rank, model, folder, runs):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0, RENDEZVOUS: Path(folder) / "meeting"}
    os.environ.update({name: str(value) for name, value in (place | meeting).items()})
    ranks = join_ranks()
    for stage in range(4):
        assert_shortened_as_if_lower(model, ranks, stage)
    for stage in (2, 3):
        assert_shortened_as_if_lower(model, ranks, stage, "model.lora_rank=4", "train.offload=true")
    assert_shortened_as_if_lower(model, ranks, 3, tiny.sharding_everything(folder))
    for settings in json.loads(runs):
        erl.train(erl.load_config(None, settings))


if __name__ == "__main__":
    import_deepspeed(torch.device("cpu"))
    forking = multiprocessing.get_context("fork")
    processes = [forking.Process(target=work, args=(rank, *sys.argv[1:]), daemon=True) for rank in (0, 1)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(280)
    assert [process.exitcode for process in processes] == [0, 0]
