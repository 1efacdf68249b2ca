import dataclasses

import numpy as np
import pytest
import torch
from pytest import approx

from erl.credit.shared_tokens import projected, repair, shared_token_drift, smallest
from erl.credit.terms import assign_credit, make_rows
from erl.learning.batch import make_batch
from erl.learning.losses import policy_loss
from erl.learning.packing import Packing, assign_passes
from tests import made


def test_the_repairs_by_hand():
    weights, advantages = np.array([1.2, 0.9, 1.0]), np.array([1.0, -1.0, 0.0])
    assert smallest(weights, advantages) == approx([0.9, 0.9, 0.9])
    assert projected(weights, advantages) == approx([1.05, 1.05, 1.0])
    assert projected(weights, np.zeros(3)) == approx(weights)


def test_projecting_never_reinforces_a_failure():
    """The projection itself is (1.95, 1.95, -0.15, 4.05)."""
    assert projected(np.array([1, 1, 0.8, 5]), np.array([1.0, 1, -1, -1])) == approx([0.8] * 4)


def shared_token_gradient(shifts, *overrides):
    """d loss / d log pi of the first token, which a group of uneven lengths shares; and the logged drift."""
    replies = [[(6, 7)], [(6, 8, 9)], [(6, 9, 9, 7)]]
    episodes = [
        made.episode(made.attempt(reward, replies=reply)) for reward, reply in zip((1, 0, 0.25), replies, strict=True)
    ]
    config = made.config("algorithm.kl=0", "train.updates_per_step=2", *overrides)
    rows = [dataclasses.replace(row, old_logprobs=row.sampler_logprobs) for row in make_rows(episodes, config, 99)]
    samples = assign_credit(episodes, rows, config)
    now = [
        row.old_logprobs + shift * (np.arange(len(row.positions)) > 0) for row, shift in zip(rows, shifts, strict=True)
    ]
    if config.algorithm.repair != "none":
        samples = repair(episodes, samples, now, config.algorithm)
    batch = make_batch(
        assign_passes(samples, Packing.SHARED, 99, 1).passes[0], samples, Packing.SHARED, torch.device("cpu")
    )
    logprobs = torch.tensor(np.concatenate(now), dtype=torch.float32, requires_grad=True)
    loss = policy_loss(batch, config.algorithm, logprobs, logprobs.detach())
    loss.total.backward()
    assert logprobs.grad[[1, 3, 6]].any()
    return float(logprobs.grad[[0, 2, 5]].sum()), shared_token_drift(episodes, samples, loss.weights[[0, 2, 5]].numpy())


def test_a_shared_token_is_left_alone_on_policy():
    assert shared_token_gradient([0, 0, 0]) == approx((0, 0), abs=1e-6)


@pytest.mark.parametrize("shifts", [(0.3, -0.2, 0.1), (1.5, -1.0, 0.1)], ids=["unclipped", "clipped"])
def test_a_shared_token_drifts_under_gspo_and_not_under_a_repair(shifts):
    gradient, drift = shared_token_gradient(shifts, "algorithm.ratio=sequence")
    assert abs(gradient) > 0.05
    assert drift > 0.05
    for name in ("min", "project"):
        assert shared_token_gradient(shifts, "algorithm.ratio=sequence", f"algorithm.repair={name}") == approx(
            (0, 0), abs=1e-6
        )
