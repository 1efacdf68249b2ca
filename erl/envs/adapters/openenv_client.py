"""OpenEnv's protocol. A WebSocket connection is a session, with an environment of its own on the server."""

from __future__ import annotations

import contextlib
import json
import re
import time
from typing import Any

import httpx
from websockets import ConnectionClosed
from websockets.sync.client import connect

from erl.errors import RunError
from erl.system.addresses import is_local

_MAX_MESSAGE_BYTES = 64 << 20
_CLOSE_SECONDS = 2.0
_LONGEST_PAUSE = 1.0


class ServerError(Exception):
    """The server answered with an error."""

    def __init__(self, data: dict[str, Any]) -> None:
        super().__init__(f"{data.get('code')}: {data.get('message')}")
        self.code = data.get("code")
        self.data = data


class Session:
    def __init__(self, url: str, timeout: float) -> None:
        self._url = url
        self._timeout = timeout
        self._closing = contextlib.ExitStack()
        self._socket: Any = None

    def reset(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Connects. A full server is waited for: another rank, or a session that is still closing, has the place."""
        deadline = time.monotonic() + self._timeout / 2
        pause = 0.02
        while True:
            self.close()
            self._connect()
            try:
                return self._exchange("reset", arguments)
            except ServerError as error:
                if error.code != "CAPACITY_REACHED":
                    raise
                if time.monotonic() > deadline:
                    raise RunError(
                        f"The OpenEnv server at {self._url} stays full: it takes {error.data.get('max_sessions')} "
                        "session(s). Raise its max_concurrent_envs, or lower the option `sessions`."
                    ) from error
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def step(self, action: dict[str, Any]) -> dict[str, Any]:
        return self._exchange("step", action)

    def close(self) -> None:
        """The server hangs up once it has freed the place."""
        if self._socket is not None:
            with self._closing, contextlib.suppress(ConnectionClosed, TimeoutError):
                self._socket.send(json.dumps({"type": "close"}))
                self._socket.recv(_CLOSE_SECONDS)
            self._socket = None

    def _connect(self) -> None:
        connection = connect(
            re.sub("^http", "ws", _root(self._url)) + "/ws",
            proxy=None if is_local(self._url) else True,
            open_timeout=self._timeout,
            close_timeout=_CLOSE_SECONDS,
            ping_interval=None,  # a server that is busy in a step may not answer a ping
            max_size=_MAX_MESSAGE_BYTES,
        )
        self._socket = self._closing.enter_context(connection)

    def _exchange(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        with contextlib.suppress(ConnectionClosed):  # a server that has hung up has said why
            self._socket.send(json.dumps({"type": kind, "data": data}, default=str))
        answer = json.loads(self._socket.recv(self._timeout))
        if answer["type"] == "error":
            raise ServerError(answer["data"])
        return dict(answer["data"])


def action_schema(url: str, timeout: float) -> dict[str, Any]:
    """The JSON schema of the server's actions."""
    address = re.sub("^ws", "http", _root(url)) + "/schema"
    try:
        answer = httpx.get(address, timeout=timeout, trust_env=not is_local(url), follow_redirects=True)
        return dict(answer.raise_for_status().json()["action"])
    except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise RunError(f"No OpenEnv server answers at {url} ({cause}). Start it, or correct the url.") from error


def _root(url: str) -> str:
    return url.rstrip("/").removesuffix("/ws")
