"""Event loops whose tasks outlive the call that started them."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from erl.system.waiting import outside_any_loop

T = TypeVar("T")

_CLOSE_SECONDS = 15.0


class PausingLoop:
    """Runs on the caller's thread, which has the signals and the accelerator, and stands still between calls."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        with outside_any_loop():
            return self._runner.get_loop().run_until_complete(coroutine)

    def close(self, last: Coroutine[Any, Any, None]) -> None:
        """Run `last`, and cancel what it leaves."""
        with outside_any_loop(), self._runner:
            self.run(last)


class BackgroundLoop:
    """Runs on a thread of its own, also between calls."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._last: Future[Coroutine[Any, Any, None]] = Future()
        self._thread = threading.Thread(target=self._run_until_closed, name="erl-collection", daemon=True)
        self._thread.start()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def close(self, last: Coroutine[Any, Any, None]) -> None:
        """Run `last`, and cancel what it leaves. Code that blocks the loop is not waited for long."""
        self._last.set_result(last)
        self._thread.join(_CLOSE_SECONDS)

    def _run_until_closed(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            closing = asyncio.wrap_future(self._last, loop=self._loop)
            while not closing.done():
                try:
                    self._loop.run_until_complete(asyncio.wait([closing]))
                except (SystemExit, KeyboardInterrupt):  # from a task, which has it as its result too
                    continue
            runner.run(closing.result())
