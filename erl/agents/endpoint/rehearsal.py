"""A user's agent against the real endpoint and chat template, with a person or a script in the model's place."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from erl.agents.agent import Actor
from erl.agents.endpoint.agent import EndpointAgent
from erl.agents.endpoint.requests import ChatRequest
from erl.chat.chat import Chat
from erl.chat.loading import load_chat
from erl.chat.messages import reply_message
from erl.chat.template import QUESTION
from erl.config.schema import DEMO_MODEL, Config
from erl.envs.programs.suite import AgentSuite
from erl.envs.runtime.pool import EnvPool
from erl.errors import InputError
from erl.models.locate import locate_model
from erl.sampling.protocol import Request
from erl.system.loops import run_to_end
from erl.system.progress import report_progress
from erl.types import Attempt, Completion, Reply, Stop, Task

Replier = Callable[[ChatRequest, str], Reply]  # from a request, and the text that the model would read for it


class Rehearsal:
    """It loads the model's tokenizer, and no weights."""

    def __init__(self, config: Config, suite: AgentSuite) -> None:
        if config.model.name == DEMO_MODEL:
            raise InputError("model.name: the demo's model knows only the demo's words. Name the one for your agent.")
        report_progress("loading the tokenizer")
        self._chat = load_chat(locate_model(config.model.name), config.model)
        self._config = config
        self._suite = suite

    def play(self, task: Task, replier: Replier) -> Attempt:
        rollout = self._config.rollout
        stand_in = _StandIn(self._chat, replier)
        actor = Actor.for_training(stand_in, self._chat, rollout.max_context_tokens, rollout)
        pool = EnvPool({task.source: self._suite}, serial=True)  # so that requests are answered one by one
        with contextlib.closing(pool), contextlib.closing(EndpointAgent(self._suite, pool, stand_in.expect)) as agent:
            return run_to_end(agent.attempt(actor, task, (0,)))


class _StandIn:
    """A sampler that writes what it is told to, as the model would spell it."""

    def __init__(self, chat: Chat, replier: Replier) -> None:
        self._chat = chat
        self._replier = replier
        self._asked = ChatRequest(())

    def expect(self, request: ChatRequest) -> None:
        self._asked = request

    async def sample(self, request: Request) -> Completion:
        reply = self._replier(self._asked, self._chat.tokenizer.decode(request.prompt_ids))
        (written,) = self._chat.demonstrated([QUESTION, reply_message(reply)], [1], self._asked.tools)
        return Completion(written.ids, (0.0,) * len(written.ids), Stop.EOS, version=0)
