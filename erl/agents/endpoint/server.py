"""The HTTP side: the APIs on loopback, with a key and an inbox for each attempt."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import logging
import queue
import resource
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from types import ModuleType

from aiohttp import web
from aiohttp.http import HttpProcessingError

from erl.agents.endpoint import anthropic_messages, chat_completions, responses
from erl.agents.endpoint.requests import MODEL, Body, ChatRequest, ChatResponse, Refusal, read_body, required
from erl.envs.programs.program import HOST, Llm
from erl.errors import warn_once
from erl.system.loops import BackgroundLoop

log = logging.getLogger(__name__)


# By path. Each module has `read_request`, `response_body`, `event_stream` and `error_body`.
_APIS = {"/v1/chat/completions": chat_completions, "/v1/responses": responses, "/v1/messages": anthropic_messages}
_COUNTS = {"/v1/responses/input_tokens": responses, "/v1/messages/count_tokens": anthropic_messages}  # `count_body` too

MAX_BODY_BYTES = 16 * 2**20
_MAX_HEADER_BYTES = 2**16  # tracing headers pass aiohttp's own 8 KiB
_BACKLOG = 4096  # every attempt may connect at the same moment
_OPEN_FILES = 65536  # an attempt holds both ends of its connections, and the usual limit is 1024

_IMPATIENT_SECONDS = 0.25  # a client that hangs up sooner has no more use for the reply, as the loser of a race
_NOTICE_SECONDS = 0.05  # for the server's thread to see that a connection has closed


@dataclass(frozen=True)
class _Admitted:
    """What the server holds for one attempt."""

    inbox: Inbox
    model: str
    template: str  # the model's, as Jinja source
    store: responses.Store = field(default_factory=responses.Store)


class Server:
    """It has a thread of its own, since the sampler holds up the collection's event loop for whole steps."""

    def __init__(self) -> None:
        _allow_many_connections()
        listening = socket.create_server((HOST, 0), backlog=_BACKLOG)
        self._base_url = f"http://{HOST}:{listening.getsockname()[1]}/v1"
        self._admitted: dict[str, _Admitted] = {}  # by key
        application = web.Application(client_max_size=MAX_BODY_BYTES)
        application.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(
            application,
            logger=log,
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=0.5,
            max_field_size=_MAX_HEADER_BYTES,
        )
        self._loop = BackgroundLoop("erl-endpoint")
        self._loop.run(self._runner.setup())
        self._loop.run(web.SockSite(self._runner, listening, backlog=_BACKLOG).start())

    @contextlib.contextmanager
    def admitting(self, inbox: Inbox, template: str) -> Iterator[Llm]:
        """A new key, whose requests go to `inbox` until this ends.

        The model's name is new too, and follows no seed: clients cache replies by it, some on disk and across runs.
        """
        llm = Llm(self._base_url, f"erl-{secrets.token_hex(24)}", f"{MODEL}-{secrets.token_hex(8)}")
        self._admitted[llm.api_key] = _Admitted(inbox, llm.model, template)
        try:
            yield llm
        finally:
            del self._admitted[llm.api_key]
            inbox.close()

    def close(self) -> None:
        self._loop.close(self._runner.cleanup())

    async def _handle(self, request: web.Request) -> web.Response:
        api = _api_of(request)
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        admitted = self._admitted.get(bearer.strip()) if scheme.lower() == "bearer" else None
        admitted = admitted or self._admitted.get(request.headers.get("X-Api-Key", ""))
        if admitted is None:
            return _refused(api, wrong_key())
        try:
            if request.method == "POST" and (request.path in _APIS or request.path in _COUNTS):
                return await _complete(api, request, admitted)
            return web.json_response(_looked_up(api, request, admitted))
        except Refusal as refusal:
            admitted.inbox.last_refusal = refusal
            response = _refused(api, refusal)
            if request.content.exception():  # aiohttp then hangs up, and the client must not send on this connection
                response.force_close()
            return response


def _is_our_failure(record: logging.LogRecord) -> bool:
    """A client that sends what is not HTTP is told so in its answer, and aiohttp would log a traceback as well."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


log.addFilter(_is_our_failure)


def _api_of(request: web.Request) -> ModuleType:
    """On a path that is no one API's, the maker's header says which form the client reads."""
    other = anthropic_messages if "Anthropic-Version" in request.headers else chat_completions
    return _APIS.get(request.path) or _COUNTS.get(request.path, other)


def _looked_up(api: ModuleType, request: web.Request, admitted: _Admitted) -> Body:
    match request.method, request.path.split("/")[1:]:
        case "GET", ["v1", "models"]:
            return api.models_body(admitted.model)
        case "GET", ["v1", "models", _]:
            return api.model_body(admitted.model)
        case "GET", ["v1", "responses", id_] if request.query.get("stream") != "true":
            return admitted.store.get(id_)
        case "DELETE", ["v1", "responses", id_]:
            return admitted.store.delete(id_)
    message = f"{request.method} {request.path_qs} is not served. Have the agent POST to one of {', '.join(_APIS)}."
    raise Refusal(message, status=404, code="unknown_url")


async def _complete(api: ModuleType, request: web.Request, admitted: _Admitted) -> web.Response:
    # Some harnesses tell the model its name. It reads the same one in every attempt, so that a run repeats.
    raw = (await _read_body(request)).replace(admitted.model.encode(), MODEL.encode())
    body = read_body(raw)
    if api is responses:
        body = admitted.store.with_history(body)
    chat_request = replace(api.read_request(body), counts_only=request.path in _COUNTS)
    if api is anthropic_messages:
        chat_request = anthropic_messages.for_template(chat_request, admitted.template)
        if not chat_request.counts_only:
            required(body, "max_tokens", int)
    _warn_of_another_model(body.get("model"))
    answer = await _answer(request, raw, chat_request, admitted.inbox)
    if isinstance(answer, Refusal):
        return _refused(api, answer)
    if isinstance(answer, int):
        return web.json_response(api.count_body(answer))
    response = api.response_body(answer, body) | {"model": admitted.model}
    if api is responses:
        admitted.store.add(body, response)
    if chat_request.stream:
        return web.Response(text=api.event_stream(response, chat_request), content_type="text/event-stream")
    return web.json_response(response)


async def _answer(request: web.Request, raw: bytes, chat_request: ChatRequest, inbox: Inbox) -> Answer:
    idempotency_key = request.headers.get("Idempotency-Key", "")
    retries = request.headers.get("X-Stainless-Retry-Count", "0")  # sent by both makers' clients in every language
    digest = hashlib.sha256(ascii((request.path, idempotency_key)).encode() + raw).digest()
    pending = inbox.post(chat_request, digest, is_retry=bool(idempotency_key) or retries != "0")
    try:
        return await asyncio.shield(asyncio.wrap_future(pending.answer))
    except asyncio.CancelledError:
        inbox.hang_up(pending)
        raise


def _warn_of_another_model(name: object) -> None:
    if isinstance(name, str) and MODEL not in name:
        warn_once(
            f"The agent asks for the model {name[:60]!r}. The policy answers, and is trained on that reply. "
            "If the call is a judge's, give its client an address and a key of its own.",
            "another model",
        )


async def _read_body(request: web.Request) -> bytes:
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        message = f"The body is larger than {MAX_BODY_BYTES // 2**20} MiB."
        raise Refusal(message, status=413, code="request_too_large") from None
    except web.RequestPayloadError as error:
        raise Refusal(f"The body cannot be read: {error}") from error


def _refused(api: ModuleType, refusal: Refusal) -> web.Response:
    return web.json_response(api.error_body(refusal), status=refusal.status)


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def wrong_key() -> Refusal:
    return Refusal("Incorrect API key. A key lasts as long as its attempt.", status=401, code="invalid_api_key")


Answer = ChatResponse | int | Refusal  # a number is a count of tokens


@dataclass(eq=False)
class Pending:
    """Where the answer to a request will be."""

    digest: bytes  # of the request
    answer: Future[Answer] = field(default_factory=Future)
    posted: float = field(default_factory=time.monotonic)
    abandoned_after: float | None = None  # seconds with no answer from us, where the client hung up before this one


Posted = tuple[ChatRequest, Pending]


class Inbox:
    """Carries one attempt's requests from the server's thread to the coroutine that answers them.

    Made, read and closed on the attempt's event loop. `post`, `hang_up` and `wake` are for other threads.
    """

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
