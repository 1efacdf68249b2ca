"""A child that a user's code forks holds neither our signals nor our locks."""

import multiprocessing
import signal
import time

import pytest
from filelock import FileLock, Timeout

from erl.system.processes.signals import handling_stop_signals

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


def test_a_child_ends_on_terminate_however_soon_that_comes():
    received = []
    with handling_stop_signals(received.append):
        for _ in range(10):
            child = FORK.Process(target=time.sleep, args=(60,))
            child.start()
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM
        signal.raise_signal(signal.SIGTERM)
    assert received == [signal.SIGTERM]


def test_a_hang_up_that_nohup_ignores_stays_ignored():
    received = []
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with handling_stop_signals(received.append):
        signal.raise_signal(signal.SIGHUP)
    signal.signal(signal.SIGHUP, earlier)
    assert received == []


def test_a_child_neither_keeps_a_lock_nor_releases_it(tmp_path):
    lock = FileLock(tmp_path / "lock", thread_local=False)
    lock.acquire()
    started = FORK.Event()
    child = FORK.Process(target=lambda: (started.set(), time.sleep(60)))
    child.start()
    try:
        started.wait()
        with pytest.raises(Timeout):
            FileLock(tmp_path / "lock").acquire(blocking=False)
        lock.release()
        with FileLock(tmp_path / "lock", blocking=False):
            pass
    finally:
        child.kill()
        child.join()
