"""The optimiser steps of one batch."""

from __future__ import annotations

from collections.abc import Sequence

from erl.config.schema import Config
from erl.credit.repairs import repair, shared_token_drift
from erl.credit.rows import first_attempt_tokens
from erl.credit.terms import group_of, has_gradient
from erl.learning.learner import Learner
from erl.training.metrics import Metrics, critic_metrics, mean, update_metrics
from erl.training.scoring import spot_mismatch
from erl.types import Episode, Sample, Term


def update(
    learner: Learner,
    episodes: Sequence[Episode],
    rows: Sequence[Sample],
    samples: Sequence[Sample],
    config: Config,
    step: int,
) -> tuple[Metrics, list[Sample]]:
    """Returns the metrics, and the samples that the policy was trained on."""
    train, critic = config.train, config.algorithm.critic
    waiting = critic.warmup_steps if "critic" in learner.optimizers else 0  # steps in which the policy stands still
    rate = train.learning_rate * min(1.0, max(0, step - waiting) / max(train.warmup_steps, 1))
    critic_rate = critic.learning_rate or min(10 * train.learning_rate, 1e-3)
    trained = [sample for sample in samples if rate and has_gradient(sample)]
    spot = None if any(sample.sampler_logprobs is not None for sample in trained) else spot_mismatch(rows, learner)

    policy_updates, critic_updates, drifts = [], [], []
    parts = _minibatches(episodes, samples, train.minibatches)
    for number in range(train.updates_per_step):
        part, tokens = parts[number % len(parts)]
        if valued := [sample for sample in part if sample.returns is not None and len(sample.positions)]:
            critic_updates.append((learner.update_critic(valued, tokens, critic_rate), tokens))
        if config.algorithm.repair != "none" and number:
            firsts = [sample for sample in part if sample.term is Term.FIRST]
            others = [sample for sample in part if sample.term is not Term.FIRST]
            part = repair(episodes, firsts, learner.logprobs(firsts), config.algorithm) + others
        if part := [sample for sample in part if rate and has_gradient(sample)]:
            policy_updates.append((result := learner.update(part, tokens, rate), tokens))
            drifts.append(shared_token_drift(episodes, part, result.first_weights))

    metrics = update_metrics(policy_updates) | critic_metrics(critic_updates, samples)
    metrics |= {"learning_rate": rate, "shared_token_drift": mean(drift for drift in drifts if drift is not None)}
    return metrics | ({} if spot is None else {"sampler/mismatch": spot}), trained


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
