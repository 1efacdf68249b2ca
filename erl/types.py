"""The records that pass between the stages of a training step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Any, TypedDict

if TYPE_CHECKING:
    import numpy as np

Ids = tuple[int, ...]


class Message(TypedDict):
    role: str
    content: str


class Stop(StrEnum):
    """Why a reply ended."""

    EOS = "eos"
    LENGTH = "length"


class End(StrEnum):
    """Why an attempt ended. Only ERROR, a fault of the machinery, takes it out of its group."""

    DONE = "done"
    TURNS = "turns"
    CONTEXT = "context"
    ERROR = "error"


class Term(StrEnum):
    """The terms of the loss, named as in `algorithm.weights`."""

    FIRST = "first"
    REFLECTION = "reflection"
    SECOND = "second"
    DISTILL = "distill"
    ON_POLICY = "on_policy"


@dataclass(frozen=True, slots=True)
class Task:
    id: str  # unique within its source and split
    source: str  # the environment's name, or its key in `env.mix`
    data: Mapping[str, Any]  # what `Env.reset` gets
    kind: str = ""  # evaluation also reports success for each kind


@dataclass(frozen=True, slots=True)
class Completion:
    ids: Ids  # with the end-of-turn token, if one was sampled
    logprobs: tuple[float, ...]  # under softmax(logits / temperature)
    stop: Stop
    version: int  # of the weights that drew it


@dataclass(frozen=True, slots=True)
class Turn:
    completion: Completion
    offset: int  # of the completion in `Attempt.later_ids`
    text: str
    observation: str  # the environment's answer
    reward: float


@dataclass(frozen=True, slots=True)
class Attempt:
    system: str  # as the agent saw it, lesson included
    observation: str  # the first one
    prompt_ids: Ids
    later_ids: Ids  # replies and the observations between them, up to the last sampled token
    turns: tuple[Turn, ...]
    end: End
    success: bool
    feedback: str  # for End.ERROR, the fault
    gold: tuple[str, ...] = ()  # for the leak guard only

    @property
    def reward(self) -> float:
        return float(sum(turn.reward for turn in self.turns))


@dataclass(frozen=True, slots=True)
class Reflection:
    prompt_ids: Ids
    completion: Completion
    text: str
    lesson: str | None  # None when the text is malformed
    leaked: bool  # it holds the task's gold answer


@dataclass(frozen=True, slots=True)
class Episode:
    task: Task
    slot: int  # the task's place in its step
    member: int  # the episode's place in its group
    first: Attempt
    reflection: Reflection | None = None
    second: Attempt | None = None

    @property
    def retry_reward(self) -> float | None:
        """r2, which is 0 after a malformed reflection. None where there was no retry, or a fault ended it."""
        if self.second is not None:
            return None if self.second.end is End.ERROR else self.second.reward
        return None if self.reflection is None else 0.0

    @property
    def retry_succeeded(self) -> bool:
        return self.second is not None and self.second.success


@dataclass(frozen=True, slots=True)
class Sample:
    """One row for the learner. Every array has one entry for each of `positions`."""

    ids: Ids
    positions: np.ndarray  # ascending; ids[p] is a target, predicted from ids[:p]
    temperature: float
    term: Term
    episode: int  # index in the step's episodes
    advantages: np.ndarray | None = None  # the weight on log pi, the term's weight included
    sampler_logprobs: np.ndarray | None = None  # None where the tokens were not drawn in this context
    old_logprobs: np.ndarray | None = None  # None: the update's own forward pass, detached
    reference_logprobs: np.ndarray | None = None
    values: np.ndarray | None = None  # the critic's, before the update
    returns: np.ndarray | None = None  # the critic's targets
    clipped: bool = False  # trained through the clipped ratio, and not as weighted cross-entropy
    kl: float = 0.0  # weight of the k3 penalty in the loss
