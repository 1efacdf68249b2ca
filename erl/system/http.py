"""The one HTTP client, for the judge, the reflector, a search server and a vLLM server, and a chat through it."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import email.utils
import logging
import math
import os
import random
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from erl.errors import InputError, RunError
from erl.system.addresses import is_local
from erl.system.loops import BackgroundLoop
from erl.system.secrets import HIDDEN, note_secret, redact

if TYPE_CHECKING:
    import httpx

T = TypeVar("T")

log = logging.getLogger(__name__)

FIRST_PAUSE = 1.0  # seconds before the first retry; each later pause is twice as long
_LONGEST_PAUSE = 60.0
_SPACING = 0.05  # of FIRST_PAUSE: the most between two requests that a rate limit held back
_MOST_HOLDS = 100  # of one call: a request that is too large for a rate limit never gets through
_CONNECT_SECONDS = 10.0
_REASON_CHARACTERS = 300
_TOO_MANY = 429
_PASSING = (408, 409, _TOO_MANY)

_jitter = random.SystemRandom()  # tenacity's own would draw from the generator that a user's code has seeded


class ServerFailed(ConnectionError):
    """A request got no usable answer."""

    def __init__(self, cause: str, *, status: int | None = None, wait: float = 0.0, lasting: bool = False) -> None:
        super().__init__(cause)
        self.status = status
        self.wait = wait  # seconds that the server asked for
        self.lasting = lasting  # another try would end the same way


class _Held(ServerFailed):
    """A 429, which has made all requests wait."""


@dataclass(frozen=True)
class Server:
    name: str  # what messages call it, such as "judge"
    url: str
    timeout: float  # seconds for one request, up to the last byte of its answer
    retries: int
    key_variable: str = ""
    concurrency: int | None = None  # calls at once, their retries included

    @property
    def key(self) -> str:
        return os.environ.get(self.key_variable, "").strip()

    @property
    def longest_wait(self) -> float:
        """A server that asks for more is as good as down."""
        return self.timeout * (self.retries + 1)

    def submit(self, action: Callable[..., Awaitable[T]], *arguments: Any) -> concurrent.futures.Future[T]:
        """Run `action(client, *arguments)` with retries, from any thread. All callers share the one client."""

        async def run() -> T:
            if self not in _clients:
                _clients[self] = Client(self)
            try:
                return await _clients[self].retrying(action, _clients[self], *arguments)
            except ServerFailed as error:
                error.args = (f"The {self.name} at {self.url} failed ({error})",)
                raise

        return _loop.submit(run())


class Client:
    """It belongs to one event loop. A 429 holds back all of its requests."""

    def __init__(self, server: Server) -> None:
        import httpx

        self.server = server
        # Idle connections go before a server's usual 5 s would close one under a request.
        limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
        self._http = httpx.AsyncClient(
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            limits=limits,
            transport=httpx.AsyncHTTPTransport(limits=limits) if is_local(server.url) else None,  # it takes no proxy
        )
        self._held = asyncio.Lock()
        self._held_until = -math.inf
        self._holds: list[float] = []  # when each began, since the last answer
        self._slots = asyncio.Semaphore(server.concurrency) if server.concurrency else contextlib.nullcontext()

    async def call(self, method: str, route: str = "", body: Any = None, *, parsed: bool = True) -> Any:
        """The JSON that one request gets, or ServerFailed. An answer in plain words is not to be `parsed`."""
        import httpx

        await self._wait_for_turn()
        key = self.server.key
        note_secret(key)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        place = f" on {route}" if route else ""
        try:
            async with asyncio.timeout(self.server.timeout):  # httpx's own clocks start again at every byte
                response = await self._http.request(method, self.server.url + route, json=body, headers=headers)
        except TimeoutError:
            raise ServerFailed(f"Timeout{place}: no whole answer within {self.server.timeout:g} s") from None
        except httpx.HTTPError as error:
            raise ServerFailed(redact(f"{type(error).__name__}{place}: {error}".removesuffix(": "))) from error
        if not response.is_success:
            raise self._refusal(response, place)
        self._holds.clear()
        try:
            return response.json() if response.content and parsed else None
        except ValueError as error:
            raise ServerFailed(f"expected JSON{place}, not {self.reason(response.text)!r}") from error

    async def retrying(self, action: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """Raises the last ServerFailed. Waiting out a rate limit uses up no try."""
        import tenacity

        failures: list[ServerFailed] = []  # that count

        def worth_another_try(error: BaseException) -> bool:
            if not isinstance(error, ServerFailed) or error.lasting or error.wait > self.server.longest_wait:
                return False
            if not isinstance(error, _Held):
                failures.append(error)
            return len(failures) <= self.server.retries

        def pause(state: tenacity.RetryCallState) -> float:
            if state.outcome is None or isinstance(state.outcome.exception(), _Held):
                return 0.0  # it waits with the others
            return max(failures[-1].wait, _backoff(len(failures) - 1))

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(worth_another_try),
            wait=pause,
            stop=tenacity.stop_after_attempt(self.server.retries + _MOST_HOLDS),
            reraise=True,
        )
        async with self._slots:
            return await retrying(action, *arguments)

    def reason(self, said: Any) -> str:
        """A server's own words, as one short line. It may quote the key, however short that is."""
        while isinstance(said, dict) and (field := next(filter(said.get, ("error", "message", "detail")), None)):
            said = said[field]
        text = " ".join(str(said).split())
        if key := self.server.key:
            text = re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", HIDDEN, text)
        return redact(text)[:_REASON_CHARACTERS]

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _wait_for_turn(self) -> None:
        """Held requests leave one by one, so that the next 429 stops most of them before they are sent."""
        if time.monotonic() < self._held_until:
            async with self._held:
                await asyncio.sleep(_jitter.uniform(0, _SPACING * FIRST_PAUSE))
                while (seconds := self._held_until - time.monotonic()) > 0:
                    await asyncio.sleep(seconds)

    def _refusal(self, response: httpx.Response, place: str) -> ServerFailed:
        status = response.status_code
        said: Any = response.headers.get("location") or response.text
        with contextlib.suppress(ValueError):
            said = response.json() or ""
        cause = f"status {status}{place}: {self.reason(said)}".removesuffix(": ")
        wait = _retry_after(response.headers.get("retry-after", ""))
        if wait > self.server.longest_wait:
            return ServerFailed(f"{cause}; it asks for a wait of {wait:,.0f} s", status=status, wait=wait)
        if status == _TOO_MANY and self._hold(wait, cause):
            return _Held(cause, status=status)
        return ServerFailed(cause, status=status, wait=wait, lasting=status < 500 and status not in _PASSING)

    def _hold(self, seconds: float, cause: str) -> bool:
        """False once the server has refused every request for `timeout` seconds, as it does when credit runs out."""
        now = time.monotonic()
        if self._holds and now - self._holds[0] > self.server.timeout:
            return False
        if self._held_until == -math.inf:
            log.warning(f"The {self.server.name} at {self.server.url} limits its rate ({cause}), so requests wait.")
        if now >= self._held_until:  # or else the request was under way when this hold began
            self._held_until = now + (seconds or _backoff(len(self._holds)))
            self._holds.append(now)
        self._held_until = max(self._held_until, now + seconds)
        return True


def _backoff(earlier: int) -> float:
    """Seconds to pause after a failure that so many came before."""
    return min(FIRST_PAUSE * 2 ** min(earlier, 30), _LONGEST_PAUSE) * _jitter.uniform(1, 1.5)


def _retry_after(header: str) -> float:
    """Seconds, from a number or a date. 0 if it is neither."""
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", header):
        return float(header)
    try:
        return max(email.utils.parsedate_to_datetime(header).timestamp() - time.time(), 0.0)
    except (ValueError, OverflowError):
        return 0.0


_loop = BackgroundLoop("erl-http")  # not the user's loop, which their code may block while our deadlines run
_clients: dict[Server, Client] = {}  # used on that loop alone
os.register_at_fork(after_in_child=_clients.clear)


@dataclass(frozen=True)
class ServerReply:
    text: str
    cut: bool  # at the length limit
    tokens: int  # that the server says it sampled; 0 if it does not say
    reasoning: str = ""  # where the server keeps it apart from the text
    tool_calls: tuple[tuple[str, str], ...] = ()  # each one's name, and its arguments as JSON


def completions_url(url: str) -> str:
    return url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"


def require_key(server: Server, setting: str, *, optional: bool) -> None:
    """`setting` names the variable."""
    key = server.key
    note_secret(key)
    if not key and not optional:  # the name is not shown, in case it is the key itself
        raise InputError(f"{setting} must be the name of an environment variable that is set.")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"The variable {server.key_variable} must hold the {server.name}'s key, on one line.")


async def ask(client: Client, body: Mapping[str, Any]) -> ServerReply:
    """One request. A refused key is a RunError, since no later request would fare better."""
    server = client.server
    try:
        completion = await client.call("POST", body=body)
    except ServerFailed as error:
        if error.status in (401, 403):
            raise RunError(
                f"The {server.name} at {server.url} refused the key ({error}). Set {server.key_variable}."
            ) from error
        raise
    try:
        choice = completion["choices"][0]
        tokens = int((completion.get("usage") or {}).get("completion_tokens") or 0)
        message = choice["message"]
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        return ServerReply(
            _text(message.get("content")),
            cut=choice.get("finish_reason") == "length",
            tokens=tokens,
            reasoning=reasoning if isinstance(reasoning, str) else "",
            tool_calls=tuple((str(each["name"]), str(each.get("arguments") or "")) for each in functions),
        )
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ServerFailed(f"expected a chat completion, not {client.reason(completion)!r}") from error


def inert(text: str) -> str:
    """A server would turn `<|im_end|>` and its like into the tokens that end a turn."""
    encodable = text.encode(errors="replace").decode()
    return re.sub(r"<(?=[|\uff5c]|(?:start|end)_of_turn>|/?s>|turn\|>)|\[(?=/?INST\])", r"\g<0> ", encodable)


def _text(content: Any) -> str:
    """Of content in parts, a thought is no part of the answer."""
    if isinstance(content, str | None):
        return content or ""
    return "".join(part["text"] for part in content if part.get("type", "text") in ("text", "output_text"))
