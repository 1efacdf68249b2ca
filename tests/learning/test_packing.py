import pytest
from hypothesis import given
from hypothesis import strategies as st

from erl.learning.packing import Packing, assign_passes
from tests import made

ROWS = st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=12), min_size=1, max_size=12)


@pytest.mark.parametrize("packing", Packing)
@given(rows=ROWS, budget=st.integers(1, 40), ranks=st.integers(1, 4))
def test_every_row_is_dealt_once_within_the_budget_and_ranks_get_as_many_passes(packing, rows, budget, ranks):
    assignment = assign_passes([made.sample(row, [len(row) - 1]) for row in rows], packing, budget, ranks)
    assert sorted(row.index for members in assignment.passes for row in members) == list(range(len(rows)))
    assert len(assignment.passes) % ranks == 0
    computed = 0
    for members in filter(None, assignment.passes):
        lengths = [len(row.inputs) for row in members]
        prefixes = {tuple(row.inputs[: end + 1]) for row in members for end in range(len(row.inputs))}
        size = {
            Packing.SHARED: len(prefixes),
            Packing.UNSHARED: sum(lengths),
            Packing.PADDED: len(members) * max(lengths),
        }
        assert size[packing] <= max(budget, *lengths)
        computed += size[packing]
    assert assignment.computed_tokens == computed


def test_work_that_fits_one_pass_is_still_spread_over_the_ranks():
    samples = [made.sample([first] * 11, [10]) for first in range(8)]
    assert [len(members) for members in assign_passes(samples, Packing.SHARED, 1000, 4).passes] == [2, 2, 2, 2]


@pytest.mark.parametrize(
    ("prefix", "context", "heights"),
    [(8200, 32768, [8]), (7000, 32768, [8]), (8200, 10200, [4, 4]), (7000, 8192, [2, 2, 2, 2])],
)
def test_a_prefix_that_fills_the_budget_is_still_shared_as_far_as_the_context_has_room(prefix, context, heights):
    samples = [made.sample([9] * prefix + [branch] * 501, [prefix + 500]) for branch in range(8)]
    assignment = assign_passes(samples, Packing.SHARED, 8192, 1, context)
    assert [len(members) for members in assignment.passes] == heights
    assert assignment.computed_tokens == len(heights) * prefix + 8 * 500
