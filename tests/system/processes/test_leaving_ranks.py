"""A CPU has no NCCL, so the process group here is a double, which notes whether it is destroyed at exit."""

import contextlib
from types import SimpleNamespace

import pytest

from erl.system.processes import ranks
from tests import made


@pytest.mark.parametrize(("fails", "destroyed"), [(False, True), (True, False)])
def test_under_nccl_the_group_is_destroyed_only_after_success(fails, destroyed, monkeypatch):
    at_exit = []
    calls = []
    group = SimpleNamespace(
        init_process_group=lambda *_, **__: None,
        is_initialized=lambda: True,
        get_backend=lambda: "nccl",
        get_world_size=lambda: 2,
        destroy_process_group=lambda: calls.append("destroy"),
    )
    monkeypatch.setattr(ranks, "dist", group)
    monkeypatch.setattr(ranks, "atexit", SimpleNamespace(register=at_exit.append, unregister=at_exit.remove))
    monkeypatch.setattr(ranks, "join_ranks", lambda: ranks._start_group(world_size=2) or made.ALONE)
    with contextlib.suppress(ValueError), ranks.joined_ranks():
        if fails:
            raise ValueError
    for action in at_exit:
        action()
    assert bool(calls) == destroyed
