import math

import numpy as np
import pytest
import torch
from pytest import approx

from erl.config.schema import AlgorithmConfig
from erl.learning.batch import make_batch
from erl.learning.logprobs import target_logprobs
from erl.learning.losses import policy_loss, value_loss
from erl.learning.packing import Packing, assign_passes
from erl.models.fast_path import LogitRule
from erl.models.tree.blocks import Scoring
from tests import made


def batch_of(samples, device="cpu"):
    return make_batch(
        assign_passes(samples, Packing.SHARED, 1000, 1).passes[0], samples, Packing.SHARED, torch.device(device)
    )


def loss_of(samples, logprobs, **settings):
    logprobs = torch.tensor(logprobs, requires_grad=True)
    total = policy_loss(batch_of(samples), AlgorithmConfig(**settings), logprobs, logprobs.detach()).total
    total.backward()
    return total.item(), logprobs.grad.tolist()


def test_logprobs_follow_the_temperature():
    batch = batch_of([made.sample([1, 0], [1], temperature=0.5)])
    found, _ = target_logprobs(
        torch.tensor([[2.0, 1, 0]]), torch.eye(3), None, batch, LogitRule(1, None), torch.float32
    )
    assert found.item() == approx(-0.14293, abs=1e-5)


def test_one_token_count_serves_all_terms():
    first = made.sample([1, 2, 3, 4], [1, 2, 3], advantage=-1, clipped=True)
    distilled = made.sample([2, 3], [1], term="distill")
    assert loss_of([first, distilled], [-1.0, -1, -1, -6])[0] / 3 == 3


@pytest.mark.parametrize("budget", [1, 1000])
def test_the_mean_is_over_the_step_and_not_the_pass(model, budget):
    learner, ids = made.learner(model, f"train.micro_batch_tokens={budget}"), [3, 4]
    four = 4 / -learner.logprobs([made.sample(ids, [1])])[0][0]
    samples = [made.sample(ids, [1], four), made.sample([5, 6, 7, 8], [1, 2, 3], 0)]
    assert learner.update(samples, 4, 1e-3).sums["loss"] / 4 == approx(1.0)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [(1.5, 1, -1.28, 0), (1.5, -1, 1.5, 1.5), (0.5, 1, -0.5, -0.5), (0.5, -1, 0.8, 0), (1.1, 2, -2.2, -2.2)],
)
def test_the_clip_by_hand(ratio, advantage, loss, gradient):
    sample = made.sample([1, 2], [1], advantage, old_logprobs=np.array([-1.0]), clipped=True)
    found, (slope,) = loss_of([sample], [-1 + float(np.log(ratio))])
    assert (found, slope) == approx((loss, gradient), abs=1e-6)


@pytest.mark.parametrize(
    ("name", "drawn", "now", "advantage", "loss", "gradient"),
    [
        ("cispo", 0.2, 0.5, 2, 3.465736, -5),  # 2.5 x 2 x ln 2
        ("cispo", 0.05, 0.5, -1, -3.465736, 5),  # a ratio of 10 is capped, and keeps its gradient
        ("cispo", 0.5, 0.25, -1, -0.693147, 0.5),
        ("dppo", 0.1, 0.2, 1, -1.999520, -1.998614),  # -2 + 0.001 (ln 2)^2, and -2 + 0.002 ln 2
        ("dppo", 0.3, 0.6, 1, 0.000480, 0.001386),  # up by 0.3
        ("dppo", 0.3, 0.6, -1, 2.000480, 2.001386),
        ("dppo", 0.6, 0.3, -1, 0.000480, -0.001386),  # down by 0.3
        ("dppo", 0.6, 0.3, 1, -0.499520, -0.501386),
        ("dppo", 0.6, 0.3, 0, 0, 0),
    ],
)
def test_cispo_and_dppo_by_hand(name, drawn, now, advantage, loss, gradient):
    scores = {"sampler_logprobs": np.log([drawn]), "old_logprobs": np.log([0.9])}
    found, (slope,) = loss_of([made.sample([1, 2], [1], advantage, clipped=True, **scores)], [math.log(now)], loss=name)
    assert (found, slope) == approx((loss, gradient), abs=2e-6)


def test_the_sampler_correction_is_capped_and_held_fixed():
    sample = made.sample([1, 2, 3], [1, 2], sampler_logprobs=np.log([0.4, 0.01]), clipped=True)
    assert loss_of([sample], np.log([0.2, 0.2]).tolist())[1] == approx([-0.5, -2])


@pytest.mark.parametrize("advantage", [-1, 1])
@pytest.mark.parametrize("now", [-200.0, -0.01])
@pytest.mark.parametrize("name", ["clipped", "cispo", "dppo"])
def test_a_huge_log_ratio_gives_a_finite_gradient(advantage, now, name):
    scores = dict.fromkeys(("old_logprobs", "reference_logprobs", "sampler_logprobs"), np.array([-100.0]))
    loss, gradient = loss_of([made.sample([1, 2], [1], advantage, clipped=True, kl=1.0, **scores)], [now], loss=name)
    assert np.isfinite([loss, *gradient]).all()


@pytest.mark.parametrize("ratio", ["token", "sequence"])
def test_no_tensor_is_made_on_the_wrong_device(ratio):
    batch, settings = batch_of(made.varied_samples(), "meta"), AlgorithmConfig(ratio=ratio)
    hidden = torch.empty(len(batch.predictors), 8, device="meta", requires_grad=True)
    weight, bias = (
        torch.empty(16, 8, device="meta", requires_grad=True),
        torch.empty(16, device="meta", requires_grad=True),
    )
    logprobs, entropy = target_logprobs(hidden, weight, bias, batch, LogitRule(2, 30), torch.float32)
    query = torch.empty(1, 2, len(batch.ids), 8, device="meta")
    attended = batch.layout.attend(0, query, query[:, :1], query[:, :1], Scoring(1.0, 4))
    (policy_loss(batch, settings, logprobs, entropy).total + value_loss(batch, settings, logprobs).total).backward()
    assert {each.device.type for each in (hidden.grad, weight.grad, bias.grad, attended)} == {"meta"}


def test_an_output_layer_with_a_bias_has_the_gradient_that_autograd_gives():
    batch, rule = batch_of(made.varied_samples()), LogitRule(0.5, 2.0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((len(batch.predictors), 8), (16, 8), (16,))]
    plain = (rule(torch.nn.functional.linear(*inputs)) / batch.temperatures[:, None]).log_softmax(-1)[batch.prediction]
    found, entropy = target_logprobs(*inputs, batch, rule, torch.float32)
    torch.testing.assert_close(entropy, -(plain.exp() * plain).sum(-1))
    expected = torch.autograd.grad(plain.gather(1, batch.tokens[:, None]).square().sum(), inputs)
    torch.testing.assert_close(torch.autograd.grad(found.square().sum(), inputs), expected, atol=1e-4, rtol=1e-4)
