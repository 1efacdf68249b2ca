import pytest

from erl.errors import RunError
from erl.experience.faults import check_faults
from erl.types import Attempt
from tests.made import episode

BROKEN = Attempt.fault("the login was already used")


def test_sound_first_attempts_do_not_hide_that_the_retries_fail():
    with pytest.raises(RunError, match=r"4 of 4 retries.*login"):
        check_faults([episode(0, BROKEN)] * 4 + [episode(1)] * 12, 0.5)


def test_sound_retries_do_not_hide_that_first_attempts_fail():
    with pytest.raises(RunError, match="6 of 10 first attempts"):
        check_faults([episode(BROKEN)] * 6 + [episode(0, 1)] * 4, 0.5)


def test_the_fault_of_a_steps_only_retry_is_left_out_with_a_warning(caplog):
    check_faults([episode(0, BROKEN)] + [episode(1)] * 15, 0.5)
    assert "1 of 17 attempts, which are left out" in caplog.text
