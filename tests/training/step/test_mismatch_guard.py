import math

import pytest

from erl.errors import RunError
from erl.training.step.guards import Guards


@pytest.mark.parametrize(("float32", "quiet", "warned", "stopped"), [(True, 1e-5, 1e-3, 0.01), (False, 0.05, 0.2, 0.6)])
def test_a_mismatch_warns_above_rounding_and_stops_far_above_it(float32, quiet, warned, stopped, caplog):
    guards = Guards(float32)
    guards.check_mismatch(quiet)
    assert not caplog.text
    guards.check_mismatch(warned)
    assert "from the learner's" in caplog.text
    for mismatch in (stopped, math.nan):
        with pytest.raises(RunError, match="from the learner's"):
            guards.check_mismatch(mismatch)
