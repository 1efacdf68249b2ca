"""The optimiser steps of one batch."""

from __future__ import annotations

from collections.abc import Sequence

from erl.config.schema import Config
from erl.credit.rows import first_attempt_tokens, group_of
from erl.credit.shared_tokens import shared_token_drift
from erl.credit.terms import has_gradient, terms_of
from erl.learning.learner import Learner
from erl.training.step.guards import spot_mismatch
from erl.training.step.metrics import Metrics, critic_metrics, mean, update_metrics
from erl.training.step.rates import learning_rates
from erl.types import Episode, Sample


def update(
    learner: Learner,
    episodes: Sequence[Episode],
    rows: Sequence[Sample],
    samples: Sequence[Sample],
    config: Config,
    step: int,
) -> tuple[Metrics, list[Sample]]:
    """Returns the metrics, and the samples that the policy was trained on."""
    rates = learning_rates(config, step, has_critic="critic" in learner.optimizers)
    trained = _with_gradient(samples, rates.policy, config)
    measures_mismatch = any(sample.sampler_logprobs is not None for sample in trained)
    spot = None if measures_mismatch else spot_mismatch(rows, learner, most=2)  # a broken sampler makes such steps

    policy_updates = []
    critic_updates = []
    drifts = []
    minibatches = _minibatches(episodes, samples, config.train.minibatches)
    for number in range(config.train.updates_per_step):
        minibatch, tokens = minibatches[number % len(minibatches)]
        valued = [sample for sample in minibatch if sample.returns is not None and len(sample.positions)]
        if valued:
            critic_updates.append((learner.update_critic(valued, tokens, rates.critic), tokens))
        if number:
            for term in terms_of(config):
                minibatch = term.reweigh(episodes, minibatch, learner)
        minibatch = _with_gradient(minibatch, rates.policy, config)
        if minibatch:
            result = learner.update(minibatch, tokens, rates.policy)
            policy_updates.append((result, tokens))
            drifts.append(shared_token_drift(episodes, minibatch, result.first_weights))
    learner.end_step()

    metrics = update_metrics(policy_updates, config) | critic_metrics(critic_updates, samples)
    metrics["learning_rate"] = rates.policy
    metrics["shared_token_drift"] = mean(drift for drift in drifts if drift is not None)
    if spot is not None:
        metrics["sampler/mismatch"] = spot
    return metrics, trained


def _with_gradient(samples: Sequence[Sample], rate: float, config: Config) -> list[Sample]:
    return [sample for sample in samples if rate and has_gradient(sample, config.algorithm)]


def _minibatches(episodes: Sequence[Episode], samples: Sequence[Sample], count: int) -> list[tuple[list[Sample], int]]:
    """Each part's samples and N. A task's group stays whole."""
    places = {group: index % count for index, group in enumerate(dict.fromkeys(map(group_of, episodes)))}
    place = [places[group_of(episode)] for episode in episodes]
    return [
        (
            [sample for sample in samples if place[sample.episode] == part],
            first_attempt_tokens([episode for index, episode in enumerate(episodes) if place[index] == part]),
        )
        for part in range(count)
    ]
