"""Plays one attempt: the sampler writes, the environment answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from erl.config.schema import EvalConfig, RolloutConfig
from erl.envs.protocol import Start, Step, succeeded
from erl.envs.runtime.pool import EnvFault, EnvPool, Game
from erl.rollout.chat import Chat
from erl.sampling.protocol import Request, Sampler
from erl.system.seeds import stable_seed
from erl.types import Attempt, Completion, End, Ids, Task, Turn

Key = tuple[int | str, ...]  # names a place in a run; its hash seeds the request made there

_LONGEST_TOKEN = 256  # characters; text beyond this many for each free token is not worth encoding


@dataclass(frozen=True)
class Agent:
    sampler: Sampler
    chat: Chat
    pool: EnvPool
    context: int  # tokens
    max_turn_tokens: int
    temperature: float
    ignore_eos: bool = False
    top_p: float = 1.0
    top_k: int = 0

    @classmethod
    def for_training(cls, sampler: Sampler, chat: Chat, pool: EnvPool, context: int, config: RolloutConfig) -> Agent:
        return cls(sampler, chat, pool, context, config.max_turn_tokens, config.temperature, config.ignore_eos)

    def for_evaluation(self, config: EvalConfig) -> Agent:
        temperature = self.temperature if config.temperature is None else config.temperature
        return replace(self, temperature=temperature, top_p=config.top_p, top_k=config.top_k)

    async def attempt(self, task: Task, key: Key, brief: Callable[[str], str] | None = None) -> Attempt:
        """Play `task` in a fresh environment. `brief` turns the environment's system prompt into the agent's."""
        try:
            async with self.pool.open(task) as game:
                start = await game.reset()
                system = start.system if brief is None else brief(start.system)
                return await self._play(game, start, system, self.pool.suites[task.source].source.max_turns, key)
        except EnvFault as fault:
            return Attempt("", "", (), (), (), End.ERROR, success=False, feedback=str(fault))

    async def write(self, prompt_ids: Ids, max_tokens: int, temperature: float, key: Key) -> Completion:
        """One reply, cut short if the context has less room."""
        stop_ids = frozenset() if self.ignore_eos else self.chat.stop_ids
        max_tokens = min(max_tokens, self.context - len(prompt_ids))
        request = Request(prompt_ids, max_tokens, temperature, stable_seed(*key), stop_ids, self.top_p, self.top_k)
        return await self.sampler.sample(request)

    async def _play(self, game: Game, start: Start, system: str, max_turns: int, key: Key) -> Attempt:
        prompt_ids = self.chat.prompt(system, start.observation)
        later_ids: Ids = ()
        bridge: Ids = ()
        turns: list[Turn] = []
        step, end = Step(), End.CONTEXT
        while (room := self.context - len(prompt_ids) - len(later_ids) - len(bridge)) > 0:
            later_ids += bridge
            reply = await self.write(prompt_ids + later_ids, self.max_turn_tokens, self.temperature, (*key, len(turns)))
            text = self.chat.text(reply.ids)
            step = await game.step(text)
            turns.append(Turn(reply, len(later_ids), text, step.observation, step.reward))
            later_ids += reply.ids
            if step.done or len(turns) == max_turns:
                end = End.DONE if step.done else End.TURNS
                break
            if len(step.observation) > room * _LONGEST_TOKEN:
                break
            bridge = self.chat.bridge(reply.ids, step.observation)
        success = succeeded(step, sum(turn.reward for turn in turns))
        return Attempt(
            system, start.observation, prompt_ids, later_ids, tuple(turns), end, success, step.feedback, start.gold
        )
