"""A CPU has no CUDA allocator, so its counters and its settings are doubles here. tests/gpu has the real ones."""

import pytest
import torch

from erl.errors import RunError
from erl.system import cuda
from erl.training.process import explained


class Card:
    def __init__(self):
        self.segments = {}
        self.peak = 0

    def hold(self, address, size):
        self.segments[address] = size
        self.peak = max(self.peak, sum(self.segments.values()))

    def max_memory_allocated(self):
        return self.peak

    def reset_peak_memory_stats(self):
        self.peak = sum(self.segments.values())

    def memory_snapshot(self):
        return [{"address": address, "allocated_size": size} for address, size in self.segments.items()]


def test_the_peak_counts_vllms_memory_only_while_it_is_awake(monkeypatch):
    card = Card()
    monkeypatch.setattr(torch, "cuda", card)
    peak = cuda.PeakMemory()
    card.hold("engine", 40)
    peak.set_unmapped({"engine"})
    assert peak.bytes() == 40
    card.hold("learner", 45)
    assert peak.bytes() == 45
    card.hold("learner", 20)
    peak.set_unmapped(set())
    assert peak.bytes() == 60


@pytest.mark.parametrize(
    ("users", "expected"), [("", ["True", "False", "True", "False"]), ("max_split_size_mb:512", [])]
)
def test_segments_expand_except_while_vllm_starts_or_if_the_user_has_settings(users, expected, monkeypatch):
    made = []
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", users)
    monkeypatch.setattr(cuda, "set_allocator_settings", made.append)
    with cuda.tuned_for_gpu(deterministic=False), cuda.expandable_segments(False):
        pass
    assert made == [f"expandable_segments:{value}" for value in expected]


def test_a_kernel_that_cannot_repeat_stops_a_deterministic_run_with_the_key():
    def put_twice():
        with explained(), cuda.tuned_for_gpu(deterministic=True):
            assert not torch.utils.deterministic.fill_uninitialized_memory
            torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))

    with pytest.raises(RunError, match=r"sampler\.deterministic: torch cannot repeat put_ "):
        put_twice()
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.utils.deterministic.fill_uninitialized_memory
