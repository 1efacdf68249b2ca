import pytest

from erl.envs.replies import CutOff
from erl.envs.swe.actions import parse_action


@pytest.mark.parametrize(
    ("reply", "whole"),
    [
        ("submit", True),
        ("view: src/a.py", True),
        ("shell: rm -r build/tmp\nThen I", True),
        ("edit: a.py <old>a</old> <new>b</new> and", True),
        ("shell: rm -r build", False),
        ("shell:\n```\nmake\nrm -r build", False),
        ("shell: cat > a.py <<END\nimport os\n", False),
        ("Let me look.\nsearch: def par", False),
        ("edit: a.py <old>a</old> <new>b", False),
    ],
)
def test_an_action_that_the_length_limit_fell_in_is_not_taken(reply, whole):
    assert parse_action(reply) is not None
    assert (parse_action(CutOff(reply)) is not None) == whole
