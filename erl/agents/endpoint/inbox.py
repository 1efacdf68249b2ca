"""Carries one attempt's requests from the server's thread to the coroutine that answers them."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field

from erl.agents.endpoint.requests import ChatRequest, ChatResponse, Refusal

_IMPATIENT_SECONDS = 0.25  # a client that hangs up sooner has no more use for the reply, as the loser of a race
_NOTICE_SECONDS = 0.05  # for the server's thread to see that a connection has closed


def wrong_key() -> Refusal:
    return Refusal("Incorrect API key. A key lasts as long as its attempt.", status=401, code="invalid_api_key")


@dataclass(eq=False)
class Pending:
    """Where the answer to a request will be."""

    digest: bytes  # of the request
    answer: Future[ChatResponse | Refusal] = field(default_factory=Future)
    posted: float = field(default_factory=time.monotonic)
    abandoned_after: float | None = None  # seconds with no answer from us, where the client hung up before this one


Posted = tuple[ChatRequest, Pending]


class Inbox:
    """Made, read and closed on the attempt's event loop. `post`, `hang_up` and `wake` are for other threads."""

    def __init__(self, blocking: bool) -> None:
        self.last_refusal: Refusal | None = None  # of a request that could not be read
        self._blocking = blocking  # `receive` holds up the whole loop, so that no order depends on timing
        self._loop = asyncio.get_running_loop()
        self._posted: queue.SimpleQueue[Posted | None] = queue.SimpleQueue()
        self._arrived = asyncio.Event()
        self._pending: list[Pending] = []
        self._last_answered = 0.0
        self._closed = False
        self._closing = threading.Lock()

    def post(self, request: ChatRequest, digest: bytes, is_retry: bool) -> Pending:
        """A request that is sent again gets its stored answer. One that is asked again is sampled again.

        It is sent again if the client says so, or never had the answer.
        """
        with self._closing:
            if self._closed:
                raise wrong_key()
            same = [pending for pending in self._pending if pending.digest == digest]
            lost = [pending for pending in same if pending.abandoned_after is not None]
            if lost:
                lost[0].abandoned_after = None
                return lost[0]
            if same and is_retry:
                return same[-1]
            pending = Pending(digest)
            pending.answer.add_done_callback(self._note_answer)
            self._pending.append(pending)
            self._put((request, pending))
            return pending

    def hang_up(self, pending: Pending) -> None:
        pending.abandoned_after = time.monotonic() - max(pending.posted, self._last_answered)

    async def given_up_after(self) -> float | None:
        """Once the agent has ended: the seconds that it waited for a reply which it then did without, if any."""
        if not all(pending.answer.done() for pending in self._pending):
            await asyncio.sleep(_NOTICE_SECONDS)
        longest = max((pending.abandoned_after or 0 for pending in self._pending), default=0)
        return longest if longest >= _IMPATIENT_SECONDS else None

    def wake(self) -> None:
        """Make `receive` return with no request."""
        with self._closing:
            if not self._closed:
                self._put(None)

    async def receive(self, seconds: float) -> Posted | None:
        if not self._blocking:
            self._arrived.clear()
            if self._posted.empty():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await self._arrived.wait()
        try:
            return self._posted.get(self._blocking, max(seconds, 0))
        except queue.Empty:
            return None

    def close(self) -> None:
        with self._closing:
            self._closed = True
        for pending in self._pending:
            if not pending.answer.done():
                pending.answer.set_result(wrong_key())

    def _note_answer(self, _: object) -> None:
        self._last_answered = time.monotonic()

    def _put(self, posted: Posted | None) -> None:
        self._posted.put(posted)
        self._loop.call_soon_threadsafe(self._arrived.set)
