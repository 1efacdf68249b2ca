"""Run by test_ranks.py on each of two ranks. Rank 0 saves what the tests then look at."""

import math
import sys
from pathlib import Path

import pytest
import torch

import erl
from erl.learning import logprobs
from erl.learning.optimizer import Values
from erl.learning.zero import ZeroOptimizer
from erl.models.weights.starting_weights import StartingWeights
from erl.system.processes.ranks import join_ranks
from tests import made, tiny

SPLIT = "train.micro_batch_tokens=24"
RUNS = {  # the ZeRO stage, and the rest
    "erl": (2, []),
    "ppo": (3, ["algorithm.estimator=ppo"]),
    "lora": (3, ["model.lora_rank=4", "train.gradient_checkpointing=true"]),
    "teacher": (3, ["algorithm={teacher: average, weights: {teacher: 0.5}}"]),
    "ppo-lora": (1, ["algorithm.estimator=ppo", "model.lora_rank=4", "train.offload=true"]),
}
COMMON = [
    "env.options.dense=true",
    "sampler.deterministic=true",
    "algorithm.kl=0.1",
    "train={tasks_per_step: 3, micro_batch_tokens: 200}",
    "eval={every: 2, samples: 1}",
]


def lopsided():
    """One rank gets five chunks of log-probabilities, and the other one."""
    return [made.sample(range(16), range(1, 16)), made.sample([9, 8], [1])]


def sparse():
    """One rank needs the last layer's output at some of its tokens, and the other, with no rows, at all."""
    return [made.sample([3, 9, 4, 10], [2, 3])]


def gradients(model, ranks, stage, sharded):
    def after(samples, *overrides, first=None, role="policy", **setup):
        learner = made.learner(model, SPLIT, sharded, *overrides, ranks=ranks, zero_stage=stage, **setup)
        dropped = first and not math.isfinite(learner.update(first, 1, 1.0).grad_norm)
        norm = (learner.update if role == "policy" else learner.update_critic)(samples, 11, 1e-3).grad_norm
        found = {"gradient": made.first_gradient(learner, role), "norm": norm, "dropped": dropped}
        learner.close()
        return found

    varied = made.varied_samples()
    cases = {
        "varied": after(varied),
        "bfloat16": after(varied, "model.dtype=bfloat16", recomputed_layers=made.ALL_LAYERS),
        "one row": after(varied[:1]),
        "one row, recomputed": after(sparse(), recomputed_layers=made.ALL_LAYERS),
        "lopsided": after(lopsided()),
        "after nan": after(varied, first=[made.sample([3, 4, 5], [2], math.nan), *varied]),
        "clipped": after(varied, "train.max_grad_norm=0.01"),
        "lora": after(varied, "model.lora_rank=4"),
        "critic": after([each for each in varied if each.returns is not None], role="critic", critic=True),
    }
    if stage:
        cases["offload"] = after(varied, "train.offload=true")
    return cases


def taught(model, ranks, stage, sharded):
    teacher = "algorithm={teacher: average, weights: {teacher: 1}}"
    learner = made.learner(model, SPLIT, sharded, teacher, ranks=ranks, zero_stage=stage)
    learner.update(made.taught_samples(learner), 11, 1e-3)
    gradient = made.first_gradient(learner)
    learner.close()
    return gradient


def sharded_in_bfloat16(model, ranks, sharded):
    """The types in which ZeRO-3 gathers and reduces, its weights after a pass, and what the reference has and says."""
    from deepspeed.runtime.zero import partition_parameters

    learner = made.learner(model, "model.dtype=bfloat16", *sharded, ranks=ranks, zero_stage=3, reference=True)
    gathered = set()
    gather = partition_parameters._dist_allgather_fn
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            partition_parameters, "_dist_allgather_fn", lambda *some: gathered.add(some[0].dtype) or gather(*some)
        )
        learner.logprobs(made.varied_samples())
    found = {
        "gathered": list(gathered),
        "reduced": list(learner.optimizers["policy"].forward.optimizer.ipg_buckets),
        "weights": dict(learner.weights(checkpoint_format=True)),
        "reference": [torch.from_numpy(each) for each in learner.reference_logprobs(made.varied_samples())],
        "held": sum(each.numel() for each in learner._reference._network.parameters() if each.ndim != 1),
    }
    learner.close()
    return found


def accumulated(ranks, stage):
    """The sum of 512 equal micro-gradients, 256 on each rank."""
    layer = torch.nn.Linear(4, 1, bias=False)
    layer.forward = torch.autocast("cpu", torch.bfloat16)(layer.forward)  # as the policy runs
    train = made.config("train.max_grad_norm=0").train
    optimizer = ZeroOptimizer(layer, Values(StartingWeights(layer), None), train, ranks, stage, torch.bfloat16)
    for number in range(256):
        optimizer.backward(optimizer.forward(torch.full((1, 4), 0.75)).float().sum(), last=number == 255)
    optimizer.step(1e-3)
    return made.stepped_gradient(optimizer, ranks)["weight"]


def main(model, folder):
    ranks, folder = join_ranks(), Path(folder)
    logprobs.CHUNK_LOGITS["cpu"] = 3 * 16
    logprobs.SPAN_CHUNKS["cpu"] = 2
    sharded = tiny.sharding_everything(folder)
    found = {stage: gradients(model, ranks, stage, sharded) | {"sum": accumulated(ranks, stage)} for stage in range(4)}
    for stage in (2, 3):
        found[stage]["taught"] = taught(model, ranks, stage, sharded)
    found["sharded"] = [sharded_in_bfloat16(model, ranks, settings) for settings in ([], [sharded])]
    for name, (stage, more) in RUNS.items():
        for run, steps in ((name, 3), (f"{name}-resumed", 2), (f"{name}-resumed", 3)):
            overrides = tiny.overrides(
                model, folder / run, *COMMON, *more, f"train.zero_stage={stage}", f"train.steps={steps}"
            )
            erl.train(erl.load_config(None, [*overrides, "run.checkpoint_every=1", "run.keep_checkpoints=3"]))
    vllm = ["sampler={backend: vllm, cache_gb: 0.05}", "train={zero_stage: 3, steps: 3, learning_rate: 0.01}"]
    erl.train(
        erl.load_config(
            None,
            tiny.overrides(model, folder / "vllm", *COMMON, *vllm, "run.checkpoint_every=1", "run.keep_checkpoints=3"),
        )
    )
    if ranks.rank == 0:
        torch.save(found, folder / "found.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
