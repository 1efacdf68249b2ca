import random

import pytest
from pytest import approx

from erl.evaluation.statistics import difference, pass_at, rate


def test_one_attempt_a_task_gives_wilsons_interval():
    assert rate([[True]] * 8 + [[False]] * 2) == approx((0.8, 0.490, 0.943), abs=1e-3)
    assert rate([[False] * 4] * 10) == approx((0, 0, 0.278), abs=1e-3)


def test_attempts_that_only_repeat_their_task_do_not_narrow_the_interval():
    assert rate([[True] * 50] * 8 + [[False] * 50] * 2) == approx(rate([[True]] * 8 + [[False]] * 2))


@pytest.mark.parametrize("tasks", [10, 60])
def test_the_intervals_hold_the_truth_about_95_times_in_100(tasks):
    rng, rates, gaps = random.Random(0), 0, 0
    for _ in range(400):
        chances = [rng.betavariate(0.6, 1.4) for _ in range(tasks)]
        one, other = ([[rng.random() < chance for _ in range(4)] for chance in chances] for _ in range(2))
        rates += rate(one)[1] <= 0.3 <= rate(one)[2]
        gap = difference(one, other)
        gaps += gap.low <= 0 <= gap.high
    assert min(rates, gaps) >= 0.93 * 400


def test_a_difference_needs_enough_tasks():
    assert difference([[True]] * 2, [[False]] * 2)[1] < 0 < difference([[True]] * 10, [[False]] * 10)[1]


def test_pass_at_k_by_hand():
    assert pass_at(2, [[True, False, False, False], [False] * 4]) == approx(0.25)
