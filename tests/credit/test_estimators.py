import numpy as np
import pytest
from pytest import approx

from erl.config.schema import AlgorithmConfig, CriticConfig
from erl.credit.estimators import ESTIMATORS, Trajectory, gigpo, grpo, ppo, reinforce_pp, rloo

PLAIN = AlgorithmConfig(kl=0, divide_by_std=False)


def one_turn(rewards, groups=None):
    return [
        Trajectory(group, [reward], [1], ["s"])
        for reward, group in zip(rewards, groups or "A" * len(rewards), strict=True)
    ]


def flat(estimates):
    return np.concatenate([each.advantages for each in estimates]).tolist()


def test_grpo_divides_by_the_sample_standard_deviation():
    assert flat(grpo(one_turn([1, 0, 0, 0]), AlgorithmConfig())) == approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert flat(grpo(one_turn([1, 0, 0, 0]), PLAIN)) == [0.75, -0.25, -0.25, -0.25]


@pytest.mark.parametrize("name", ["grpo", "rloo", "gigpo", "reinforce_pp"])
@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1 + 0.2, 0.3], [0.7]])
def test_rounding_residue_never_passes_for_a_signal(name, rewards):
    assert flat(ESTIMATORS[name].estimate(one_turn(rewards), AlgorithmConfig(kl=0))) == [0] * len(rewards)


def test_rloo_leaves_each_member_out_of_its_own_baseline():
    assert flat(rloo(one_turn([0.35] * 7 + [0]), PLAIN)) == approx([0.05] * 7 + [-0.35])


def test_groups_are_formed_by_task_and_not_by_position():
    assert flat(grpo(one_turn([1, 0, 1, 0], "ABAB"), PLAIN)) == [0, 0, 0, 0]


def test_the_baseline_counts_episodes_and_not_turns():
    pair = [Trajectory("A", [1], [1]), Trajectory("A", [0, 0, 0], [1, 1, 1])]
    assert flat(grpo(pair, PLAIN)) == [0.5, -0.5, -0.5, -0.5]


@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_attempt_with_no_turn_has_no_advantage_and_breaks_nothing(name):
    pair = [Trajectory("A", [1], [2], ["s"], values=np.zeros(2)), Trajectory("A", [], [], values=np.zeros(0))]
    assert [len(each.advantages) for each in ESTIMATORS[name].estimate(pair, PLAIN)] == [2, 0]


def test_gigpo_adds_the_advantage_among_turns_that_saw_the_same():
    # Returns at gamma 0.5: [0.5, 1] and [0, 0]. Only the first turns share an observation.
    pair = [Trajectory("A", [0, 1], [1, 2], ["start", "left"]), Trajectory("A", [0, 0], [1, 1], ["start", "right"])]
    other_task = Trajectory("B", [1], [1], ["start"])
    config = AlgorithmConfig(divide_by_std=False, gamma=0.5, turn_weight=2)
    assert flat(gigpo([*pair, other_task], config)) == approx([1, 0.5, 0.5, -1, -0.5, 0])


def test_reinforce_pp_whitens_penalised_returns_over_the_batch():
    batch = [
        Trajectory("A", [1], [2], log_ratios=np.array([1.0, 2.0])),
        Trajectory("B", [0], [1], log_ratios=np.zeros(1)),
    ]
    returns = np.array([-0.1 + 0.5 * 0.8, 0.8, 0])
    assert flat(reinforce_pp(batch, AlgorithmConfig(kl=0.1, gamma=0.5))) == approx(
        (returns - returns.mean()) / returns.std(ddof=1), abs=1e-5
    )


def test_returns_step_over_observation_tokens():
    (estimate,) = ppo([Trajectory("A", [0, 1], [2, 2], values=np.array([0.2, 0.4, 0.1, 0.9]))], PLAIN)
    assert estimate.returns == approx([1, 1, 1, 1])
    assert estimate.advantages == approx([0.8, 0.6, 0.9, 0.1])


def test_gae_with_turn_rewards_a_discount_and_a_kl_penalty():
    # Rewards [0.5 - 0.1, 0, 1]; td_errors [0.4 + 0.36 - 0.2, 0.54 - 0.4, 1 - 0.6]; gamma x lambda = 0.45.
    trajectory = Trajectory("A", [0.5, 1], [1, 2], log_ratios=np.array([1.0, 0, 0]), values=np.array([0.2, 0.4, 0.6]))
    (estimate,) = ppo([trajectory], AlgorithmConfig(kl=0.1, gamma=0.9, critic=CriticConfig(lam=0.5)))
    assert estimate.advantages == approx([0.704, 0.32, 0.4])
    assert estimate.returns == approx([0.904, 0.72, 1.0])


def test_ppo_can_whiten_its_advantages_and_leaves_the_returns():
    config = AlgorithmConfig(critic=CriticConfig(whiten=True))
    (estimate,) = ppo([Trajectory("A", [1], [3], values=np.array([0.0, 0.5, 1.0]))], config)
    assert estimate.advantages == approx([1, 0, -1], abs=1e-5)
    assert estimate.returns == approx([1, 1, 1])
