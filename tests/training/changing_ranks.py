"""Run by test_saver.py: one run, with each step on other ranks. It forks, to pay for the imports once."""

import errno
import multiprocessing
import os
import sys
from pathlib import Path

import pytest

import erl
from erl.models.weights import shards
from erl.runs.checkpoints import Checkpoints
from erl.system.processes.launch import RENDEZVOUS
from tests import tiny

LEGS = [(3, 3), (2, 1), (3, 2), (2, 3)]  # ranks, and the ZeRO stage
SETTINGS = [
    "env.options.dense=true",
    "sampler.deterministic=true",
    "algorithm={estimator: ppo, teacher: average, weights: {teacher: 0.5}}",
    "train.tasks_per_step=3",
    "rollout.group_size=2",
    "run={checkpoint_every: 1, keep_checkpoints: 9}",
]


def refuse(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def train(model, folder, step, rank, size, stage):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0, RENDEZVOUS: folder / f"meeting-{step}"}
    os.environ.update({name: str(value) for name, value in (place | meeting).items()})
    run = folder / "changing"
    settings = [*SETTINGS, f"train={{steps: {step}, zero_stage: {stage}}}", tiny.sharding_everything(folder)]
    config = erl.load_config(None, tiny.overrides(model, run, *settings))
    if step == 2:  # first with a disk that refuses one rank
        with pytest.MonkeyPatch.context() as patch:
            if rank == 1:
                patch.setattr(shards, "save_file", refuse)
            with pytest.raises(erl.RunError, match=r"step 2.*No space left"):
                erl.train(config)
        assert list(Checkpoints(run).folders()) == [1]
    erl.train(config)


def main(model, folder):
    import torch
    import transformers.models.llama.modeling_llama  # noqa: F401

    import erl.training.run  # noqa: F401
    from erl.learning.zero import import_deepspeed

    import_deepspeed(torch.device("cpu"))
    shards.SHARD_BYTES = 40_000
    context = multiprocessing.get_context("fork")
    for step, (size, stage) in enumerate(LEGS, 1):
        ranks = [context.Process(target=train, args=(model, folder, step, rank, size, stage)) for rank in range(size)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        assert [process.exitcode for process in ranks] == [0] * size


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
