import asyncio
import sys
import threading

import pytest

from erl.system.loops import Aborted, BackgroundLoop, resolve


def test_a_task_runs_on_between_calls_and_is_cancelled_after_the_last():
    loop = BackgroundLoop("test")
    started = threading.Event()
    order = []

    async def linger():
        started.set()
        try:
            await asyncio.sleep(600)
        finally:
            order.append("cancelled")

    async def last():
        order.append("last")

    loop.submit(linger())
    assert started.wait(60)
    loop.close(last())
    assert order == ["last", "cancelled"]


def test_a_users_code_that_exits_or_stops_its_loop_leaves_it_running():
    async def stop_and_exit():
        asyncio.get_running_loop().stop()
        sys.exit(3)

    with pytest.raises(Aborted, match="SystemExit: 3"):
        resolve(stop_and_exit(), timeout=60)
    assert resolve(asyncio.sleep(0, "alive"), timeout=60) == "alive"
