"""A model on an OpenAI-compatible server."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from erl.errors import InputError, RunError
from erl.system.http import Client, Server, ServerFailed
from erl.system.secrets import note_secret


@dataclass(frozen=True)
class ServerReply:
    text: str
    cut: bool  # at the length limit
    tokens: int  # that the server says it sampled; 0 if it does not say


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
        return ServerReply(_text(choice["message"].get("content")), choice.get("finish_reason") == "length", tokens)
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
