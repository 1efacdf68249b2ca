import itertools
import math
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import erl
from erl.models.weights import shards
from erl.models.weights.shards import Shard, StoredTensors, write_shards, write_tensors
from erl.system.processes.ranks import Ranks


def write(folder, whole, spans):
    """Each span is what one rank holds."""
    for rank, (start, stop) in enumerate(spans):
        shard = Shard("weight", tuple(whole.shape), start, whole.flatten()[start:stop])
        list(write_shards(folder, "policy", [shard], Ranks(rank, len(spans), whole.device)))
    return StoredTensors(folder, "policy")


@given(st.lists(st.integers(1, 5), max_size=3), st.data())
def test_any_range_is_read_from_any_division_among_ranks(shape, data):
    count = math.prod(shape)
    whole = torch.arange(float(count)).view(shape)
    places = st.integers(0, count)
    cuts = sorted(data.draw(st.lists(places, max_size=4)))
    start, stop = sorted([data.draw(places), data.draw(places)])
    with tempfile.TemporaryDirectory() as folder:
        stored = write(Path(folder), whole, list(itertools.pairwise([0, *cuts, count])))
        assert torch.equal(stored["weight"], whole)
        assert stored.read("weight", start, stop).tolist() == list(range(start, stop))


@pytest.mark.parametrize("spans", [[(0, 2), (3, 6)], [(0, 4), (3, 6)], [(1, 6)], [(0, 5)], [(0, 6), (0, 6)]])
def test_a_gap_or_an_overlap_is_refused(spans, tmp_path):
    with pytest.raises(erl.RunError, match="each element of weight exactly once"):
        write(tmp_path, torch.ones(2, 3), spans).check_whole()


def test_a_users_copy_beside_our_files_is_not_read(tmp_path):
    write_tensors(tmp_path, "policy-mine", [("weight", torch.zeros(3))])
    assert write(tmp_path, torch.ones(3), [(0, 3)])["weight"].tolist() == [1, 1, 1]


def test_a_rank_that_is_no_writer_reads_the_whole_stream_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 80)
    stream = ((f"weight{number}", torch.zeros(10)) for number in range(7))
    write_tensors(tmp_path, "model", stream, turn=1, writers=1)
    assert next(stream, None) is None
    assert not any(tmp_path.iterdir())


def test_a_stream_is_written_as_it_comes(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 80)
    files_so_far = []

    def stream():
        for number in range(7):
            files_so_far.append(len(list(tmp_path.iterdir())))
            yield f"weight{number}", torch.full((10,), float(number))

    write_tensors(tmp_path, "model", stream())
    stored = StoredTensors(tmp_path, "model")
    assert files_so_far == [0, 0, 0, 1, 1, 2, 2]
    assert [stored[name].mean().item() for name in stored] == list(range(7))
