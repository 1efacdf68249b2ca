import numpy as np
import pytest

from erl.models.tree.chains import Chain, merge_chains

PREFIX, OWN = 20, 35


def decoding(rows):
    """One new token for each row, after a prefix that all share."""
    starts = PREFIX + OWN * np.arange(rows)
    return [Chain(np.concatenate([np.arange(PREFIX), start + np.arange(OWN)]), 1) for start in starts]


@pytest.mark.parametrize("rows", [64, 200, 1000])
def test_the_scores_computed_for_a_row_do_not_grow_with_the_batch(rows):
    blocks = merge_chains(decoding(rows), PREFIX + OWN * rows, "cpu")

    assert sum(block.queries for block in blocks) == rows
    assert sum(block.queries * len(block.keys) for block in blocks) < 12 * rows * (PREFIX + OWN)
    assert len(blocks) < rows / 10
