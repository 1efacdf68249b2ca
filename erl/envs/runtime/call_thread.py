"""A thread that runs calls in the order given."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any


class CallThread:
    """Unlike a ThreadPoolExecutor, which Python joins at exit, a thread that hangs does not keep the program alive."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="erl-env", daemon=True)
        self._thread.start()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((future, partial(function, *arguments)))
        return future

    def finish(self) -> None:
        """End the thread after the calls already submitted."""
        self._calls.put(None)

    def join(self, seconds: float) -> None:
        if self._thread is not threading.current_thread():  # the garbage collector closes a pool from any thread
            self._thread.join(max(seconds, 0))

    def _run(self) -> None:
        for future, call in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
