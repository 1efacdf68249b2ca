"""Advantage estimators. Each maps the trajectories of a step to an advantage for every sampled token."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from erl.config.schema import AlgorithmConfig
from erl.system.user_code import Extension

EPSILON = 1e-6
_SAME = 1e-12  # relative; 0.1 + 0.2 and 0.3 are one reward


@dataclass(frozen=True)
class Trajectory:
    """An attempt as an estimator sees it. Observation tokens are not there, so returns step over them."""

    group: Hashable  # the task
    rewards: Sequence[float]  # of each turn
    lengths: Sequence[int]  # sampled tokens of each turn
    states: Sequence[str] = ()  # the observation before each turn
    log_ratios: np.ndarray | None = None  # log pi_old - log pi_reference at each token
    values: np.ndarray | None = None

    @property
    def reward(self) -> float:
        return math.fsum(self.rewards)

    def token_rewards(self, kl: float) -> np.ndarray:
        """A turn's reward on its last token, less the KL penalty on every token."""
        rewards = np.zeros(sum(self.lengths))
        rewards[np.cumsum(self.lengths, dtype=int) - 1] = self.rewards
        return rewards if self.log_ratios is None else rewards - kl * self.log_ratios


@dataclass(frozen=True)
class Estimate:
    advantages: np.ndarray
    returns: np.ndarray | None = None  # targets for a critic


def grpo(trajectories: Sequence[Trajectory], config: AlgorithmConfig) -> list[Estimate]:
    return _per_attempt(trajectories, standardised if config.divide_by_std else centred)


def rloo(trajectories: Sequence[Trajectory], config: AlgorithmConfig) -> list[Estimate]:
    return _per_attempt(trajectories, leave_one_out)


def gigpo(trajectories: Sequence[Trajectory], config: AlgorithmConfig) -> list[Estimate]:
    gamma = 0.95 if config.gamma is None else config.gamma
    returns = [value for each in trajectories for value in discounted(each.rewards, gamma)]
    anchors = [(each.group, state) for each in trajectories for state in each.states]
    among_turns = iter(within_groups(returns, anchors, standardised if config.divide_by_std else centred))
    estimates = []
    for trajectory, among_attempts in zip(trajectories, grpo(trajectories, config), strict=True):
        turn_advantages = np.array([next(among_turns) for _ in trajectory.lengths])
        token_advantages = turn_advantages.repeat(np.array(trajectory.lengths, int))
        estimates.append(Estimate(among_attempts.advantages + config.turn_weight * token_advantages))
    return estimates


def reinforce_pp(trajectories: Sequence[Trajectory], config: AlgorithmConfig) -> list[Estimate]:
    gamma = 1.0 if config.gamma is None else config.gamma
    returns = [discounted(each.token_rewards(config.kl), gamma) for each in trajectories]
    return [Estimate(advantages) for advantages in whitened(returns)]


def ppo(trajectories: Sequence[Trajectory], config: AlgorithmConfig) -> list[Estimate]:
    gamma = 1.0 if config.gamma is None else config.gamma
    advantages = []
    returns = []
    for each in trajectories:
        assert each.values is not None
        td_errors = each.token_rewards(config.kl) + gamma * np.append(each.values, 0.0)[1:] - each.values
        advantages.append(discounted(td_errors, gamma * config.critic.lam))
        returns.append(advantages[-1] + each.values)
    if config.critic.whiten:
        advantages = whitened(advantages)
    return list(map(Estimate, advantages, returns))


@dataclass(frozen=True)
class Estimator:
    estimate: Callable[[Sequence[Trajectory], AlgorithmConfig], list[Estimate]]
    for_reflections: Callable[[Sequence[Trajectory], AlgorithmConfig], list[Estimate]] = grpo
    kl_in_reward: bool = False
    needs_critic: bool = False


ESTIMATORS = {
    "grpo": Estimator(grpo),
    "rloo": Estimator(rloo, for_reflections=rloo),
    "gigpo": Estimator(gigpo),
    "reinforce_pp": Estimator(reinforce_pp, kl_in_reward=True),
    "ppo": Estimator(ppo, kl_in_reward=True, needs_critic=True),
}


def estimator_of(config: AlgorithmConfig) -> Estimator:
    if config.estimator in ESTIMATORS:
        return ESTIMATORS[config.estimator]
    own = functools.partial(_users_estimates, Extension("algorithm.estimator", config.estimator))
    return Estimator(own)


def _users_estimates(
    function: Extension, trajectories: Sequence[Trajectory], config: AlgorithmConfig
) -> list[Estimate]:
    if not trajectories:
        return []
    returned = function(list(trajectories))
    try:
        advantages = [
            np.broadcast_to(np.asarray(each, float), sum(trajectory.lengths))
            for trajectory, each in zip(trajectories, returned, strict=True)
        ]
    except (TypeError, ValueError) as error:
        raise function.misuse("must return, for each trajectory, one number or one for each of its tokens") from error
    if not all(np.isfinite(each).all() for each in advantages):
        raise function.misuse("returned an advantage that is not a finite number")
    return [Estimate(each) for each in advantages]


def centred(rewards: Sequence[float]) -> list[float]:
    """Rewards less their mean. Equal rewards give exactly 0, and so does a reward that is the mean."""
    mean = math.fsum(rewards) / len(rewards)
    return [0.0 if math.isclose(reward, mean, rel_tol=_SAME) else reward - mean for reward in rewards]


def standardised(rewards: Sequence[float]) -> list[float]:
    deviations = centred(rewards)
    std = math.sqrt(math.fsum(deviation**2 for deviation in deviations) / max(len(rewards) - 1, 1))
    return [deviation / (std + EPSILON) for deviation in deviations]


def leave_one_out(rewards: Sequence[float]) -> list[float]:
    return [deviation * len(rewards) / max(len(rewards) - 1, 1) for deviation in centred(rewards)]


def within_groups(
    values: Sequence[float], groups: Sequence[Hashable], rule: Callable[[Sequence[float]], Sequence[float]]
) -> list[float]:
    """Apply `rule` to the values of each group, wherever its members stand."""
    members = defaultdict(list)
    for index, group in enumerate(groups):
        members[group].append(index)
    results = [0.0] * len(values)
    for indices in members.values():
        for index, result in zip(indices, rule([values[index] for index in indices]), strict=True):
            results[index] = result
    return results


def discounted(rewards: Sequence[float] | np.ndarray, gamma: float) -> np.ndarray:
    """The return from each position on."""
    if gamma == 1:
        return np.cumsum(np.asarray(rewards, float)[::-1])[::-1]
    returns = np.zeros(len(rewards))
    following = 0.0
    for index in reversed(range(len(rewards))):
        following = rewards[index] + gamma * following
        returns[index] = following
    return returns


def whitened(rows: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Standardise over all tokens of all rows."""
    if not sum(map(len, rows)):
        return list(rows)
    tokens = np.array(standardised(np.concatenate(rows).tolist()))
    return np.split(tokens, np.cumsum([len(row) for row in rows])[:-1])


def _per_attempt(
    trajectories: Sequence[Trajectory], rule: Callable[[Sequence[float]], Sequence[float]]
) -> list[Estimate]:
    totals = [each.reward for each in trajectories]
    groups = [each.group for each in trajectories]
    advantages = within_groups(totals, groups, rule)
    return [Estimate(np.full(sum(each.lengths), value)) for each, value in zip(trajectories, advantages, strict=True)]
