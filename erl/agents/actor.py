"""The model as agents and the reflector call it: prompt ids in, a completion out."""

from __future__ import annotations

from dataclasses import dataclass, replace

from erl.chat.chat import Chat
from erl.config.schema import EvalConfig, RolloutConfig
from erl.sampling.protocol import Completer, Request
from erl.system.seeds import stable_seed
from erl.types import Completion, Ids

Key = tuple[int | str, ...]  # names a place in a run; its hash seeds the request made there


@dataclass(frozen=True)
class Actor:
    sampler: Completer
    chat: Chat
    context: int  # tokens
    max_tokens: int  # of a reply
    temperature: float
    ignore_eos: bool = False
    top_p: float = 1.0
    top_k: int = 0

    @classmethod
    def for_training(cls, sampler: Completer, chat: Chat, context: int, config: RolloutConfig) -> Actor:
        return cls(sampler, chat, context, config.max_turn_tokens, config.temperature, config.ignore_eos)

    def for_evaluation(self, config: EvalConfig) -> Actor:
        temperature = self.temperature if config.temperature is None else config.temperature
        return replace(self, temperature=temperature, top_p=config.top_p, top_k=config.top_k)

    def for_reflection(self, config: RolloutConfig) -> Actor:
        temperature = config.reflection_temperature or config.temperature
        return replace(self, max_tokens=config.max_reflection_tokens, temperature=temperature)

    async def complete(self, prompt_ids: Ids, key: Key) -> Completion:
        """One reply, cut short if the context has less room than `max_tokens`."""
        request = Request(
            prompt_ids,
            max_tokens=min(self.max_tokens, self.context - len(prompt_ids)),
            temperature=self.temperature,
            seed=stable_seed(*key),
            stop_ids=frozenset() if self.ignore_eos else self.chat.stop_ids,
            top_p=self.top_p,
            top_k=self.top_k,
        )
        return await self.sampler.sample(request)
