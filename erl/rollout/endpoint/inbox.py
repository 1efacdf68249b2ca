"""Carries one attempt's requests from the server's thread to the coroutine that answers them."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field

from erl.rollout.endpoint.requests import ChatRequest, Refusal
from erl.rollout.endpoint.responses import Answer


def wrong_key() -> Refusal:
    return Refusal("Incorrect API key. A key lasts as long as its attempt.", status=401, code="invalid_api_key")


@dataclass(eq=False)
class Ticket:
    """Where the answer to a request will be."""

    digest: bytes  # of the request
    answer: Future[Answer | Refusal] = field(default_factory=Future)
    abandoned: bool = False  # the client hung up before it had the answer


Letter = tuple[ChatRequest, Ticket]


class Inbox:
    """Made, read and closed on the attempt's event loop. `post` and `wake` are for other threads."""

    def __init__(self, blocking: bool) -> None:
        self.last_refusal: Refusal | None = None  # of a request that could not be read
        self._blocking = blocking  # `receive` holds up the whole loop, so that no order depends on timing
        self._loop = asyncio.get_running_loop()
        self._letters: queue.SimpleQueue[Letter | None] = queue.SimpleQueue()
        self._arrived = asyncio.Event()
        self._tickets: list[Ticket] = []
        self._closed = False
        self._closing = threading.Lock()

    def post(self, request: ChatRequest, digest: bytes, is_retry: bool) -> Ticket:
        """A request that is sent again gets its stored answer. One that is asked again is sampled again.

        It is sent again if the client says so, or never had the answer.
        """
        with self._closing:
            if self._closed:
                raise wrong_key()
            same = [ticket for ticket in self._tickets if ticket.digest == digest]
            lost = [ticket for ticket in same if ticket.abandoned]
            if lost:
                lost[0].abandoned = False
                return lost[0]
            if same and is_retry:
                return same[-1]
            ticket = Ticket(digest)
            self._tickets.append(ticket)
            self._put((request, ticket))
            return ticket

    def wake(self) -> None:
        """Make `receive` return with no letter."""
        with self._closing:
            if not self._closed:
                self._put(None)

    async def receive(self, seconds: float) -> Letter | None:
        if not self._blocking:
            self._arrived.clear()
            if self._letters.empty():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await self._arrived.wait()
        try:
            return self._letters.get(self._blocking, max(seconds, 0))
        except queue.Empty:
            return None

    def close(self) -> None:
        with self._closing:
            self._closed = True
        for ticket in self._tickets:
            if not ticket.answer.done():
                ticket.answer.set_result(wrong_key())

    def _put(self, letter: Letter | None) -> None:
        self._letters.put(letter)
        self._loop.call_soon_threadsafe(self._arrived.set)
