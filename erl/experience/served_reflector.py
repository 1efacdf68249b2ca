"""A model on an OpenAI-compatible server writes the lessons."""

from __future__ import annotations

import asyncio
import concurrent.futures
import logging
import threading
from collections.abc import Callable

from erl.config.schema import REFLECTOR_KEY_VARIABLE, AlgorithmConfig
from erl.envs.replies import split_thought
from erl.errors import RunError
from erl.experience.reflectors import characters_for_reflector
from erl.rollout.actor import Actor, Key
from erl.system.chat_server import ChatServer, ServerFailed, ServerReply, inert
from erl.types import Completion, Cut, Reflection, Reply, Stop

log = logging.getLogger(__name__)

_SETTINGS = "algorithm.reflector_server"


def reflector_server(config: AlgorithmConfig) -> ChatServer:
    """Checks its key, and contacts nothing."""
    options = config.reflector_server
    server = ChatServer("reflector", config.reflector, options.key_variable, options.timeout, options.retries)
    server.require_key(f"{_SETTINGS}.key_variable", optional=options.key_variable == REFLECTOR_KEY_VARIABLE)
    return server


class ServedReflector:
    """It is shown as much as `actor` would be, and has that one's temperature and length limit."""

    def __init__(self, config: AlgorithmConfig, actor: Actor) -> None:
        options = config.reflector_server
        self._server = reflector_server(config)
        self._actor = actor
        fields = {"model": options.model, "temperature": actor.temperature, "max_tokens": actor.max_tokens}
        self._fields = {name: value for name, value in (fields | options.request).items() if value is not None}
        self._slots = threading.Semaphore(options.concurrency)
        self._warned = False

    def check(self) -> None:
        try:
            self._ask("", "Say hello.")
        except ServerFailed as error:
            raise RunError(f"{error}. Start its server, or correct algorithm.reflector or {_SETTINGS}.") from error

    async def reflect(self, system: str, message: Callable[[int], str], key: Key) -> Reflection:
        keep = characters_for_reflector(self._actor, system, message)
        try:
            reply = await self._in_thread(system, message(keep))
        except ServerFailed as error:
            if not error.lasting:
                raise RunError(f"{error}. Check that its server is up, or raise {_SETTINGS}.timeout.") from error
            if not self._warned:  # it passed `check`, so it has refused this one transcript
                self._warned = True
                log.warning(f"{error}. Such reflections are counted in reflection/malformed.")
            reply = ServerReply("", cut=False, tokens=0)
        return _reflection(reply)

    def _ask(self, system: str, message: str) -> ServerReply:
        turns = {"system": system, "user": message}
        messages = [{"role": role, "content": inert(text)} for role, text in turns.items() if text]
        return self._server.ask(self._fields | {"messages": messages}, lambda reply: reply)

    def _in_thread(self, system: str, message: str) -> asyncio.Future[ServerReply]:
        """A daemon, as a run that is told to stop would have to wait for the loop's own threads."""
        future: concurrent.futures.Future[ServerReply] = concurrent.futures.Future()

        def ask() -> None:
            with self._slots:
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(self._ask(system, message))
                    except Exception as error:
                        future.set_exception(error)

        threading.Thread(target=ask, daemon=True).start()
        return asyncio.wrap_future(future)


def _reflection(served: ServerReply) -> Reflection:
    thought = split_thought(served.text)
    cut = None
    if served.cut:
        cut = Cut.TEXT if thought.text else Cut.THOUGHT
    completion = Completion((), (), Stop.LENGTH if served.cut else Stop.EOS, version=0)
    reply = Reply(thought.text, thought.reasoning, cut=cut, decoded=served.text)
    return Reflection((), completion, reply, lesson=None, leaked=False, by_policy=False, served_tokens=served.tokens)
