"""A model on an OpenAI-compatible server writes the lessons."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from erl.agents.agent import Actor, Key
from erl.config.schema import REFLECTOR_KEY_VARIABLE, AlgorithmConfig
from erl.envs.replies import split_thought, with_thought_opened
from erl.errors import RunError, warn_once
from erl.experience.lessons import characters_for_reflector
from erl.system.http import Client, Server, ServerFailed, ServerReply, ask, completions_url, inert, require_key
from erl.types import Completion, Cut, Reflection, Reply, Stop

_SETTINGS = "algorithm.reflector_server"
_BAD_REQUEST = (400, 422)
_OTHER_NAMES = {"max_tokens": "max_completion_tokens", "temperature": ""}  # empty: it is left out


def reflector_server(config: AlgorithmConfig) -> Server:
    """Checks its key, and contacts nothing."""
    options = config.reflector_server
    url = completions_url(config.reflector)
    server = Server("reflector", url, options.timeout, options.retries, options.key_variable, options.concurrency)
    require_key(server, f"{_SETTINGS}.key_variable", optional=options.key_variable == REFLECTOR_KEY_VARIABLE)
    return server


class ServedReflector:
    """It is shown as much as `actor` would be, and has that one's temperature and length limit."""

    def __init__(self, config: AlgorithmConfig, actor: Actor) -> None:
        options = config.reflector_server
        self._server = reflector_server(config)
        self._actor = actor
        self._given = {"model": options.model} | options.request
        self._ours: dict[str, Any] = {"temperature": actor.temperature, "max_tokens": actor.max_tokens}
        if "max_completion_tokens" in self._given:
            del self._ours["max_tokens"]

    def check(self) -> None:
        try:
            self._server.submit(self._ask, "", "Say hello.").result()
        except ServerFailed as error:
            way_out = f"Start its server, or correct algorithm.reflector or {_SETTINGS}."
            if error.status in _BAD_REQUEST:
                way_out = f"Correct {_SETTINGS}.model, or the fields that are sent, in {_SETTINGS}.request."
            raise RunError(f"{error}. {way_out}") from error

    async def reflect(self, system: str, message: Callable[[int], str], key: Key) -> Reflection:
        keep = characters_for_reflector(self._actor, system, message)
        try:
            reply = await asyncio.wrap_future(self._server.submit(self._ask, system, message(keep)))
        except ServerFailed as error:
            if not error.lasting:
                raise RunError(f"{error}. Check that its server is up, or raise {_SETTINGS}.timeout.") from error
            # It passed `check`, so it has refused this one transcript.
            warn_once(f"{error}. Such reflections are counted in reflection/malformed.", topic="refused reflection")
            reply = ServerReply("", cut=False, tokens=0)
        return _reflection(reply)

    async def _ask(self, client: Client, system: str, message: str) -> ServerReply:
        turns = {"system": system, "user": message}
        messages = [{"role": role, "content": inert(text)} for role, text in turns.items() if text]
        return await self._ask_with(client, messages, self._ours)

    async def _ask_with(self, client: Client, messages: list[dict[str, str]], ours: dict[str, Any]) -> ServerReply:
        """Reasoning models refuse both of our fields. The form that the server takes is kept."""
        fields = {name: value for name, value in (ours | self._given).items() if value is not None}
        try:
            reply = await ask(client, fields | {"messages": messages})
        except ServerFailed as error:
            refused = [name for name in _OTHER_NAMES if name in ours.keys() - self._given and name in str(error)]
            if error.status not in _BAD_REQUEST or not refused:
                raise
            renamed = {_OTHER_NAMES[name] if name in refused else name: value for name, value in ours.items()}
            return await self._ask_with(client, messages, {name: value for name, value in renamed.items() if name})
        self._ours = ours
        return reply


def _reflection(served: ServerReply) -> Reflection:
    thought = split_thought(with_thought_opened(served.text))
    cut = None
    if served.cut:
        cut = Cut.TEXT if thought.text else Cut.THOUGHT
    completion = Completion((), (), Stop.LENGTH if served.cut else Stop.EOS, version=0)
    reply = Reply(thought.text, thought.reasoning, cut=cut, decoded=served.text)
    return Reflection((), completion, reply, lesson=None, leaked=False, by_policy=False, served_tokens=served.tokens)
