import pytest

from erl.evaluation.probe import advise
from erl.evaluation.statistics import Estimate

ARMS = ("feedback", "transcript", "reflection", "placebo")


@pytest.mark.parametrize(
    ("gains", "advice"),
    [
        ((0.02, 0.0, 0.04, 0.0), "algorithm.name=rl,"),
        ((0.55, 0.3, 0.6, 0.0), "algorithm.reflection=feedback"),
        ((0.1, 0.2, 0.6, 0.0), "algorithm.reflection=model"),
        ((0.0, 0.2, 0.0, 0.0), "algorithm.reflection=transcript algorithm.retries=3 algorithm.retry_per=task"),
        (
            (0, 0, 0.6, 0.4),
            "algorithm.reflection=model algorithm.retries=3 algorithm.retry_per=task algorithm.memory=bank",
        ),
    ],
)
def test_the_helpful_lesson_with_the_best_yield_is_advised(gains, advice):
    estimates = {arm: Estimate(gain, gain - 0.05, gain + 0.05) for arm, gain in zip(ARMS, gains, strict=True)}
    rates = dict(zip(ARMS, gains, strict=True))
    costs = {"feedback": 1.0, "transcript": 1.2, "reflection": 2.0}
    words = advise(estimates, rates, {arm: rates[arm] / cost for arm, cost in costs.items()}).split()
    assert [word for word in words if "=" in word] == advice.split()
