import pytest
from pytest import approx

from erl.training.step.trainer import learning_rates
from tests import made


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_the_rate_rises_and_then_follows_its_schedule(schedule, expected):
    config = made.config(f"train={{steps: 6, warmup_steps: 2, learning_rate: 1, schedule: {schedule}}}")
    assert [learning_rates(config, step, has_critic=False)[0] for step in range(1, 7)] == approx(expected, abs=1e-6)
