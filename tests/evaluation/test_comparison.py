import math

import numpy as np
import pytest
from pytest import approx

import erl
from erl.errors import RunError
from erl.evaluation.comparison import compare, gain_over
from erl.evaluation.statistics import difference
from erl.types import Attempt, End, Task

ATTEMPTS = {
    "+": Attempt("", "", (), End.DONE, success=True, feedback=""),
    "-": Attempt("", "", (), End.DONE, success=False, feedback=""),
    "!": Attempt.fault("down"),
}


def played(*tasks):
    return [(Task(str(slot), "env", {}), [ATTEMPTS[mark] for mark in task]) for slot, task in enumerate(tasks)]


def test_a_comparison_by_hand():
    metrics = compare(played("++", "+-", "--", "-+"), played("--", "++", "--", "+-"), erl.load_config(None, []))
    assert metrics["compare/gain"] == approx((1 - 0.5) / 4)
    assert metrics["compare/old_success"] == approx(3 / 8)
    assert (metrics["compare/won"], metrics["compare/lost"]) == (1, 1)
    assert metrics["compare/verdict"].startswith("No clear difference: +12.5 points")


@pytest.mark.parametrize("tasks", [1, 10, 300])
def test_models_that_never_disagree_may_still_differ_on_tasks_that_were_not_drawn(tasks):
    unseen = 1 - 0.025 ** (1 / tasks)  # Clopper and Pearson's bound for none in so many
    assert gain_over(played(*"+" * tasks), played(*"+" * tasks)) == approx((0, -unseen, unseen), rel=0.05)


@pytest.mark.parametrize(("won", "lost"), [(5, 0), (6, 0), (7, 1), (8, 1), (14, 6), (16, 5), (0, 0)])
def test_with_one_attempt_a_task_it_is_the_exact_sign_test(won, lost):
    chance = sum(math.comb(won + lost, wins) for wins in range(won, won + lost + 1)) / 2 ** (won + lost)
    gain = gain_over(played(*"+" * won, *"-" * lost, *"+" * 40), played(*"-" * won, *"+" * lost, *"+" * 40))
    assert (gain.low >= 0) == (chance < 0.025)


def test_an_outage_makes_no_winner_and_no_loser():
    whole = played(*"+" * 100)
    faulty = played(*"!" * 10, *"+" * 90)
    assert gain_over(whole, played(*"-" * 10, *"+" * 90)).low > 0
    assert gain_over(whole, faulty).mean == approx(0.1)
    assert gain_over(whole, faulty).low < 0 < gain_over(faulty, whole).high


def test_too_many_faults_of_the_other_model_give_no_comparison():
    with pytest.raises(RunError, match="--against"):
        compare(played(*"++++"), played(*"!!!+"), erl.load_config(None, []))


def alike(rate):
    def chances(generator, tasks):
        both = generator.beta(2 * rate, 2 * (1 - rate), tasks)
        return both, both

    return chances


def trading(generator, tasks):
    """The new model gains a little on nine tasks in ten, and has wholly lost the tenth."""
    lost = generator.random(tasks) < 0.1
    return np.where(lost, 0, 1), np.where(lost, 1, 8 / 9)


@pytest.mark.parametrize("chances", [alike(0.05), alike(0.5), alike(0.9), trading])
@pytest.mark.parametrize(("tasks", "samples"), [(5, 4), (20, 32), (200, 1)])
def test_a_model_that_is_no_better_seldom_passes(chances, tasks, samples):
    generator = np.random.default_rng(0)
    passed = 0
    for _ in range(100):
        new, old = ((generator.random((tasks, samples)) < each[:, None]).tolist() for each in chances(generator, tasks))
        passed += difference(new, old).low >= 0
    assert passed <= 5
