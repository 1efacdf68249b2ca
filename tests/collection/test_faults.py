from dataclasses import replace

import pytest

from erl.collection.faults import CrashWatch, check_faults
from erl.errors import RunError
from erl.types import Attempt, Crash, Task
from tests.made import attempt, episode

BROKEN = Attempt.fault("the login was already used")


def crashes(count, kind="KeyError", source="agent"):
    return Task("0", source, {}), [replace(attempt(0), crash=Crash(kind, "why", "the traceback"))] * count


def test_one_crash_in_every_attempt_stops_the_run_across_small_steps_faults_and_other_sources():
    watch = CrashWatch()
    watch.check([crashes(4), (crashes(0)[0], [BROKEN]), (Task("0", "game", {}), [attempt(1)])])
    with pytest.raises(RunError, match=r"(?s)8 attempts in a row of agent crashed alike, with KeyError.*the traceback"):
        watch.check([crashes(4)])


def test_code_that_has_worked_gets_a_longer_run_of_crashes_and_unlike_ones_never_count():
    watch = CrashWatch()
    watch.check([crashes(100), crashes(1, "ValueError")])
    watch.check([crashes(100), (crashes(0)[0], [attempt(0)])])
    watch.check([crashes(63)])
    with pytest.raises(RunError, match="64 attempts"):
        watch.check([crashes(1)])


def test_sound_first_attempts_do_not_hide_that_the_retries_fail():
    with pytest.raises(RunError, match=r"4 of 4 retries.*login"):
        check_faults([episode(0, BROKEN)] * 4 + [episode(1)] * 12, 0.5)


def test_sound_retries_do_not_hide_that_first_attempts_fail():
    with pytest.raises(RunError, match="6 of 10 first attempts"):
        check_faults([episode(BROKEN)] * 6 + [episode(0, 1)] * 4, 0.5)


def test_the_fault_of_a_steps_only_retry_is_left_out_with_a_warning(caplog):
    check_faults([episode(0, BROKEN)] + [episode(1)] * 15, 0.5)
    assert "1 of 17 attempts, which are left out" in caplog.text
