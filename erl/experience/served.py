"""A model on an OpenAI-compatible server, as the reflector or the reviser."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from erl.agents.agent import Actor
from erl.chat.arguments import json_object
from erl.chat.call_formats import Tools
from erl.chat.messages import arguments_text, with_linked_calls
from erl.config.schema import Served
from erl.errors import RunError, warn_once
from erl.system.http import Client, Server, ServerFailed, ServerReply, ask, completions_url, inert, require_key
from erl.system.nesting import map_text
from erl.system.secrets import redact_known
from erl.types import Message

_BAD_REQUEST = (400, 422)
_OTHER_NAMES = {"max_tokens": "max_completion_tokens", "temperature": ""}  # empty: it is left out


def server_of(served: Served) -> Server:
    """Checks its key, and contacts nothing."""
    options = served.options
    url = completions_url(served.url)
    server = Server(served.role, url, options.timeout, options.retries, options.key_variable, options.concurrency)
    require_key(server, f"{served.key}_server.key_variable", optional=served.has_default_key)
    return server


class ServedModel:
    """It has the temperature and the length limit of `actor`."""

    def __init__(self, served: Served, actor: Actor) -> None:
        self._key = served.key
        self._server = server_of(served)
        self._given = {"model": served.options.model} | served.options.request
        self._ours: dict[str, Any] = {"temperature": actor.temperature, "max_tokens": actor.max_tokens}
        if "max_completion_tokens" in self._given:
            del self._ours["max_tokens"]

    def check(self) -> None:
        settings = f"{self._key}_server"
        try:
            self._server.submit(self._ask, _request([Message(role="user", content="Say hello.")], ())).result()
        except ServerFailed as error:
            way_out = f"Start its server, or correct {self._key} or {settings}."
            if error.status in _BAD_REQUEST:
                way_out = f"Correct {settings}.model, or the fields that are sent, in {settings}.request."
            raise RunError(f"{error}. {way_out}") from error

    async def answer(self, messages: Sequence[Message], tools: Tools = (), *, if_refused: str) -> ServerReply:
        """Empty if the server refuses this one chat, having passed `check`. `if_refused` is for the warning."""
        try:
            return await asyncio.wrap_future(self._server.submit(self._ask, _request(messages, tools)))
        except ServerFailed as error:
            if not error.lasting:
                way_out = f"Check that its server is up, or raise {self._key}_server.timeout."
                raise RunError(f"{error}. {way_out}") from error
            warn_once(f"{error}. {if_refused}", topic=("refused", self._key))
            return ServerReply("", cut=False, tokens=0)

    async def revise(self, messages: Sequence[Message], tools: Tools) -> tuple[Message, bool]:
        """The reply, and whether a length limit cut it."""
        answer = await self.answer(messages, tools, if_refused="Such a failure is not revised.")
        reply = Message(role="assistant", content=answer.text)
        if answer.reasoning:
            reply["reasoning_content"] = answer.reasoning
        if answer.tool_calls:
            reply["tool_calls"] = [{"function": _called(*call)} for call in answer.tool_calls]
        return reply, answer.cut

    async def _ask(self, client: Client, request: Mapping[str, Any]) -> ServerReply:
        return await self._ask_with(client, request, self._ours)

    async def _ask_with(self, client: Client, request: Mapping[str, Any], ours: dict[str, Any]) -> ServerReply:
        """Reasoning models refuse both of our fields. The form that the server takes is kept."""
        fields = {name: value for name, value in (ours | self._given).items() if value is not None}
        try:
            reply = await ask(client, {**fields, **request})
        except ServerFailed as error:
            refused = [name for name in _OTHER_NAMES if name in ours.keys() - self._given and name in str(error)]
            if error.status not in _BAD_REQUEST or not refused:
                raise
            renamed = {_OTHER_NAMES[name] if name in refused else name: value for name, value in ours.items()}
            return await self._ask_with(client, request, {name: value for name, value in renamed.items() if name})
        self._ours = ours
        return reply


def _request(messages: Sequence[Message], tools: Tools) -> dict[str, Any]:
    """Earlier reasoning is left out, since many servers refuse its field."""
    sent: list[dict[str, Any]] = []
    for message in with_linked_calls(messages):
        fields = {name: value for name, value in message.items() if name in ("role", "content", "tool_call_id")}
        if "tool_calls" in message:
            fields["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": arguments_text(call["function"]["arguments"])}}
                for call in message["tool_calls"]
            ]
        sent.append(fields)
    functions = [{name: value for name, value in tool["function"].items() if value is not None} for tool in tools]
    request = {"messages": sent}
    if functions:
        request["tools"] = [{"type": "function", "function": function} for function in functions]
    return map_text(lambda text: inert(redact_known(text)), request)


def _called(name: str, arguments: str) -> dict[str, Any]:
    """Arguments that are no JSON object stay text."""
    with contextlib.suppress(ValueError, RecursionError):
        return {"name": name, "arguments": json_object(arguments or "{}", {})}
    return {"name": name, "arguments": arguments}
