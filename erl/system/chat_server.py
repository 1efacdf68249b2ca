"""A client for a model on an OpenAI-compatible server."""

from __future__ import annotations

import functools
import os
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from erl.errors import InputError, RunError
from erl.system.addresses import is_local
from erl.system.secrets import note_secret

if TYPE_CHECKING:
    import httpx

T = TypeVar("T")

FIRST_PAUSE = 1.0  # seconds before the first retry; each later pause is twice as long
_LONGEST_PAUSE = 30.0
_BUSY = (408, 409, 429)


class ServerFailed(Exception):
    """One request got no usable answer."""

    def __init__(self, cause: str, wait: float = 0.0, *, lasting: bool = False) -> None:
        super().__init__(cause)
        self.wait = wait  # seconds that the server asked for
        self.lasting = lasting  # another try would end the same way


@dataclass(frozen=True)
class ServerReply:
    text: str
    cut: bool  # at the length limit
    tokens: int  # that the server says it sampled; 0 if it does not say


@dataclass(frozen=True)
class ChatServer:
    role: str  # what messages call it, such as "judge"
    url: str
    key_variable: str
    timeout: float
    retries: int

    def require_key(self, key: str, *, optional: bool) -> None:
        """`key` is the setting that names the variable."""
        secret = self._secret
        note_secret(secret)
        if not secret and not optional:  # the name is not shown, in case it is the key itself
            raise InputError(f"{key} must be the name of an environment variable that is set.")
        if not (secret.isascii() and secret.isprintable()):
            raise InputError(f"The variable {self.key_variable} must hold the {self.role}'s key, on one line.")

    def ask(self, body: Mapping[str, Any], read: Callable[[ServerReply], T]) -> T:
        """What `read` makes of the reply. It may raise `ServerFailed` to have another."""
        tried = 0
        while True:
            try:
                return read(self._post(body))
            except ServerFailed as error:
                if error.lasting or tried == self.retries:
                    cause = f"The {self.role} at {self._endpoint} failed ({error})"
                    raise ServerFailed(cause, lasting=error.lasting) from error
                time.sleep(min(max(FIRST_PAUSE * 2**tried, error.wait), _LONGEST_PAUSE))
            tried += 1

    @property
    def _endpoint(self) -> str:
        return self.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"

    @property
    def _secret(self) -> str:
        return os.environ.get(self.key_variable, "").strip()

    def _post(self, body: Mapping[str, Any]) -> ServerReply:
        import httpx

        headers = {"Authorization": f"Bearer {self._secret}"} if self._secret else {}
        try:
            answer = _client(self.url).post(self._endpoint, json=body, headers=headers, timeout=self.timeout)
        except httpx.HTTPError as error:
            raise ServerFailed(f"{type(error).__name__}: {error}") from error
        self._check_status(answer)
        try:
            completion = answer.json()
            choice = completion["choices"][0]
            text = str(choice["message"]["content"] or "")
            tokens = int((completion.get("usage") or {}).get("completion_tokens") or 0)
            return ServerReply(text, choice.get("finish_reason") == "length", tokens)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ServerFailed(f"expected a chat completion, not {answer.text[:80]!r}") from error

    def _check_status(self, answer: httpx.Response) -> None:
        status = answer.status_code
        if status in (401, 403):  # the body may quote the key
            raise RunError(
                f"The {self.role} at {self._endpoint} refused the key (status {status}). Set {self.key_variable}."
            )
        if status in _BUSY or status >= 500:
            wait = answer.headers.get("retry-after", "")
            raise ServerFailed(f"status {status}", float(wait) if wait.isdecimal() else 0.0)
        if not answer.is_success:
            raise ServerFailed(f"status {status}: {answer.text[:200]!r}", lasting=True)


def inert(text: str) -> str:
    """A server would turn `<|im_end|>` and its like into the tokens that end a turn."""
    encodable = text.encode(errors="replace").decode()
    return re.sub(r"<(?=[|\uff5c]|(?:start|end)_of_turn>|/?s>|turn\|>)|\[(?=/?INST\])", r"\g<0> ", encodable)


@functools.cache
def _client(url: str) -> httpx.Client:
    import httpx

    return httpx.Client(trust_env=not is_local(url), limits=httpx.Limits(max_connections=None))
