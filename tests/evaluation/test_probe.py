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
def test_the_cheapest_lesson_that_nearly_matches_the_best_is_advised(gains, advice):
    estimates = {arm: Estimate(gain, gain - 0.05, gain + 0.05) for arm, gain in zip(ARMS, gains, strict=True)}
    words = advise(estimates, dict(zip(ARMS, gains, strict=True))).split()
    assert [word for word in words if "=" in word] == advice.split()
