"""The HTTP side: the APIs on loopback, with a key for each attempt."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import logging
import resource
import secrets
import socket
from collections.abc import Iterator
from types import ModuleType

from aiohttp import web
from aiohttp.http import HttpProcessingError

from erl.agents.endpoint import chat_completions
from erl.agents.endpoint.inbox import Inbox, wrong_key
from erl.agents.endpoint.requests import MODEL, Refusal
from erl.envs.programs.program import HOST, Llm
from erl.system.loops import BackgroundLoop

log = logging.getLogger(__name__)

# By route. Each module has `read_request`, `response_body`, `event_stream` and `error_body`.
_APIS = {"POST /v1/chat/completions": chat_completions}

MAX_BODY_BYTES = 16 * 2**20
_MAX_HEADER_BYTES = 2**16  # tracing headers pass aiohttp's own 8 KiB
_BACKLOG = 4096  # every attempt may connect at the same moment
_OPEN_FILES = 65536  # an attempt holds both ends of its connections, and the usual limit is 1024


class Server:
    """It has a thread of its own, since the sampler holds up the collection's event loop for whole steps."""

    def __init__(self) -> None:
        _allow_many_connections()
        listening = socket.create_server((HOST, 0), backlog=_BACKLOG)
        self._base_url = f"http://{HOST}:{listening.getsockname()[1]}/v1"
        self._inboxes: dict[str, Inbox] = {}  # by key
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
    def admitting(self, inbox: Inbox) -> Iterator[Llm]:
        """A new key, whose requests go to `inbox` until this ends."""
        key = f"erl-{secrets.token_hex(24)}"
        self._inboxes[key] = inbox
        try:
            yield Llm(self._base_url, key, MODEL)
        finally:
            del self._inboxes[key]
            inbox.close()

    def close(self) -> None:
        self._loop.close(self._runner.cleanup())

    async def _handle(self, request: web.Request) -> web.Response:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        inbox = self._inboxes.get(key.strip()) if scheme.lower() == "bearer" else None
        route = f"{request.method} {request.path}"
        api = _APIS.get(route, chat_completions)
        if inbox is None:
            return _refused(api, wrong_key())
        if route == "GET /v1/models":
            return web.json_response(chat_completions.models_body())
        try:
            if route not in _APIS:
                way_out = "Have the agent use the Chat Completions API: POST /v1/chat/completions."
                raise Refusal(f"{route} is not served. {way_out}", status=404, code="unknown_url")
            return await _complete(api, request, inbox)
        except Refusal as refusal:
            inbox.last_refusal = refusal
            response = _refused(api, refusal)
            if request.content.exception():  # aiohttp then hangs up, and the client must not send on this connection
                response.force_close()
            return response


def _is_our_failure(record: logging.LogRecord) -> bool:
    """A client that sends what is not HTTP is told so in its answer, and aiohttp would log a traceback as well."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


log.addFilter(_is_our_failure)


async def _complete(api: ModuleType, request: web.Request, inbox: Inbox) -> web.Response:
    body = await _read_body(request)
    chat_request = api.read_request(body)
    idempotency_key = request.headers.get("Idempotency-Key", "")
    retries = request.headers.get("X-Stainless-Retry-Count", "0")  # sent by OpenAI's clients in every language
    digest = hashlib.sha256(ascii(idempotency_key).encode() + body).digest()
    pending = inbox.post(chat_request, digest, is_retry=bool(idempotency_key) or retries != "0")
    try:
        answer = await asyncio.shield(asyncio.wrap_future(pending.answer))
    except asyncio.CancelledError:
        inbox.hang_up(pending)
        raise
    if isinstance(answer, Refusal):
        return _refused(api, answer)
    if chat_request.stream:
        return web.Response(text=api.event_stream(answer, chat_request), content_type="text/event-stream")
    return web.json_response(api.response_body(answer))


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
