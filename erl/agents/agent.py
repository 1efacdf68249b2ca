"""What an agent is: a task and a lesson in, an attempt out. It calls the model as an `Actor`, and keeps a `CallLog`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from erl.chat.call_formats import Tools
from erl.chat.chat import Chat
from erl.config.schema import EvalConfig, RolloutConfig
from erl.envs.runtime.checks import shortened
from erl.sampling.protocol import Completer, Request
from erl.system.seeds import stable_seed
from erl.types import Attempt, Call, Completion, Constraint, Ids, Message, Reply, Task

Key = tuple[int | str, ...]  # names a place in a run; its hash seeds the request made there

_KEPT_CHARACTERS = 32  # for each token of the context: all that a reflector can read


@dataclass(frozen=True)
class Actor:
    """The model as agents and the reflector call it: prompt ids in, a completion out."""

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

    async def complete(self, prompt_ids: Ids, key: Key, constraint: Constraint | None = None) -> Completion:
        """One reply, cut short if the context has less room than `max_tokens`."""
        request = Request(
            prompt_ids,
            max_tokens=min(self.max_tokens, self.context - len(prompt_ids)),
            temperature=self.temperature,
            seed=stable_seed(*key),
            stop_ids=frozenset() if self.ignore_eos and constraint is None else self.chat.stop_ids,
            top_p=self.top_p,
            top_k=self.top_k,
            constraint=constraint,
        )
        return replace(await self.sampler.sample(request), constraint=constraint)


@dataclass(frozen=True)
class Replay:
    """The turns of a failed attempt that a retry plays again before it samples."""

    observation: str  # the first one
    calls: tuple[Call, ...]
    placement: Callable[[str, str], str]  # from the last answer and a lesson's text to what the retry reads there


@dataclass(frozen=True)
class NextTurn:
    """A failed attempt whose chat a retry goes on with, though its environment begins again."""

    failed: Attempt
    message: str  # with the lesson


@dataclass(frozen=True)
class Lesson:
    """What a retry reads, and how it gets into the prompt."""

    text: str  # may be empty, where there is a replay
    placement: Callable[[str, str], str]  # from a system prompt and the text to the retry's system prompt
    replay: Replay | None = None  # the text then follows those turns, if they go as they did
    next_turn: NextTurn | None = None  # in place of the text, if there is room for it

    def added_to(self, system: str) -> str:
        return self.placement(system, self.text) if self.text else system


class Agent(Protocol):
    async def attempt(self, actor: Actor, task: Task, key: Key, lesson: Lesson | None = None) -> Attempt:
        """Play `task` from its start. A fault of the machinery gives `Attempt.fault`."""


def bounded(actor: Actor, text: str) -> str:
    """What an attempt keeps of a text that the model may never have read, and so may be of any length."""
    return shortened(text, actor.context * _KEPT_CHARACTERS)


@dataclass(frozen=True)
class _Row:
    ids: Ids = ()
    lessonless_ids: Ids = ()


class CallLog:
    """An attempt's model calls. Each joins the row that is an exact prefix of its prompt, or else opens a new one.

    Only each row's whole ids are held, so memory grows with the tokens and not with tokens x calls.
    """

    def __init__(self) -> None:
        self._calls: list[Call] = []
        self._rows: list[_Row] = []

    def __len__(self) -> int:
        return len(self._calls)

    @property
    def calls(self) -> tuple[Call, ...]:
        return tuple(self._calls)

    def add(
        self,
        prompt_ids: Ids,
        completion: Completion,
        reply: Reply,
        lessonless_ids: Ids | None = None,
        *,
        messages: Sequence[Message] = (),
        tools: Tools = (),
    ) -> int:
        """Returns the call's index. `lessonless_ids` is the whole prompt as it would have been with no lesson."""
        if lessonless_ids is None:
            lessonless_ids = prompt_ids
        number = self._row_continued_by(prompt_ids, lessonless_ids)
        row = self._rows[number]
        added = prompt_ids[len(row.ids) :]
        lessonless_added = lessonless_ids[len(row.lessonless_ids) :]
        call = Call(number, added, completion, reply, messages=tuple(messages), tools=tuple(tools))
        if lessonless_added != added:
            call = replace(call, lessonless_ids=lessonless_added)
        self._calls.append(call)
        self._rows[number] = _Row(prompt_ids + completion.ids, lessonless_ids + completion.ids)
        return len(self._calls) - 1

    def answer(self, index: int, observation: str, reward: float = 0.0) -> None:
        """Record what came back to a call."""
        self._calls[index] = replace(self._calls[index], observation=observation, reward=reward)

    def _row_continued_by(self, prompt_ids: Ids, lessonless_ids: Ids) -> int:
        for number in reversed(range(len(self._rows))):
            row = self._rows[number]
            if _starts_with(prompt_ids, row.ids) and _starts_with(lessonless_ids, row.lessonless_ids):
                return number
        self._rows.append(_Row())
        return len(self._rows) - 1


def _starts_with(ids: Ids, prefix: Ids) -> bool:
    return ids[: len(prefix)] == prefix
