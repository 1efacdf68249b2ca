"""Hand-made episodes and samples, and ways to look at a learner's gradient."""

import random
from dataclasses import replace

import numpy as np
import torch

import erl
from erl.agents.agent import CallLog
from erl.credit.terms import assign_credit, score
from erl.learning.learner import Learner, Setup
from erl.system.processes.ranks import Ranks
from erl.types import Attempt, Completion, End, Episode, Reflection, Reply, Round, Sample, Stop, Task

ALONE = Ranks(0, 1, torch.device("cpu"))
ALL_LAYERS = 99


def config(*overrides):
    return erl.load_config(None, ["env.name=frozenlake", "model.dtype=float32", *overrides])


def attempt(*rewards, replies=None, prompt=(1, 3), lessonless=None, end=End.DONE, seen=None, gold=()):
    """A call for each reward, with two observation tokens between calls."""
    calls, later = CallLog(), ()
    for index, reward in enumerate(rewards):
        ids = tuple(replies[index]) if replies else (6,)
        completion = Completion(ids, (-1.0,) * len(ids), Stop.EOS, 0)
        calls.add(prompt + later, completion, Reply("reply"), (lessonless or prompt) + later)
        calls.answer(index, seen[index] if seen else f"seen {index}", reward)
        later += (*ids, 4, 4)
    return Attempt("system", "start", calls.calls, end, sum(rewards) >= 1, "", gold)


def reflection(lesson="lesson", leaked=False):
    return Reflection((1, 15), Completion((7, 2), (-1.0, -1.0), Stop.EOS, 0), Reply(lesson or ""), lesson, leaked)


def episode(first, second=None, task="A", source="env", thought=None):
    """Numbers stand for one-turn attempts. A retry comes with a reflection."""
    first = first if isinstance(first, Attempt) else attempt(first)
    second = second if isinstance(second, Attempt | None) else attempt(second, prompt=(1, 7, 3), lessonless=(1, 3))
    thought = thought or (second and reflection())
    rounds = (Round(thought.lesson, thought, second, thought.leaked),) if thought else ()
    return Episode(Task(task, source, {}), 0, 0, first, rounds)


def sample(ids, positions, advantage=1.0, temperature=1.0, **fields):
    advantages = np.zeros(len(positions)) + advantage
    return Sample(
        tuple(ids),
        np.array(positions),
        temperature,
        fields.pop("term", "first"),
        fields.pop("episode", 0),
        advantages,
        **fields,
    )


def varied_samples(seed=0, count=7):
    """Rows of uneven length that share prefixes, off-policy, with every kind of term."""
    rng, stem, samples = random.Random(seed), [3, 9, 4, 10, 5], []
    for index in range(count):
        ids = stem[: rng.randint(1, 5)] + rng.choices(range(16), k=rng.randint(2, 30 if index == 0 else 9))
        positions = sorted(rng.sample(range(1, len(ids)), rng.randint(1, len(ids) - 1)))
        old, drawn, reference, advantages, values = (
            np.array([rng.gauss(mean, 0.6) for _ in positions]) for mean in (-2.8, -2.8, -2.8, 0, 0)
        )
        scores = {
            "old_logprobs": old,
            "sampler_logprobs": drawn,
            "reference_logprobs": reference,
            "clipped": True,
            "kl": 0.1,
        }
        fields = {"term": "distill"} if index % 3 == 2 else scores | {"values": values, "returns": values + advantages}
        samples.append(sample(ids, positions, advantages, rng.choice([0.7, 1.0]), **fields))
    return samples


def taught_rows():
    """Rows of first attempts, each with the teacher's view of it, which has two more tokens."""
    rows = [replace(each, term="first", advantages=None) for each in varied_samples(1) if each.term == "distill"]
    return [(row, replace(row, term="teacher", ids=(7, 8, *row.ids), positions=row.positions + 2)) for row in rows]


def taught_samples(trained):
    """Those rows as `trained` scores them, with a weight of 0.3, and rows of the other terms."""
    settings = config("algorithm.weights={first: 0, teacher: 0.3}")
    rows = [row for pair in taught_rows() for row in pair]
    return assign_credit([], score(rows, trained, settings), settings) + varied_samples()


def learner(path, *overrides, ranks=ALONE, checkpoint=None, **setup):
    return Learner(path, config("train.max_grad_norm=0", *overrides), ranks, Setup(**setup), checkpoint)


def first_gradient(trained, role="policy"):
    return stepped_gradient(trained.optimizers[role], trained._ranks)


def stepped_gradient(optimizer, ranks):
    """After one step, Adam's first moment is a tenth of the gradient. Every rank must ask."""
    assert optimizer.steps == 1
    shards = sorted((each for part in ranks.gather(optimizer.shards()) for each in part), key=lambda each: each.start)
    gradient = {}
    for name in optimizer.trained:
        parts = [each for each in shards if each.name == f"{name}.exp_avg"]
        gradient[name.removeprefix("model.")] = 10 * torch.cat([each.values for each in parts]).view(parts[0].shape)
    return gradient
