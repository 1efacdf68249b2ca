"""The records that pass between the stages of a training step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

Ids = tuple[int, ...]


class Message(TypedDict):
    """One message of a chat, as chat templates take it."""

    role: str
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]  # of the tool that answers


class Stop(StrEnum):
    """Why a reply ended."""

    EOS = "eos"
    LENGTH = "length"


class Cut(StrEnum):
    """Where the length limit fell in a reply."""

    THOUGHT = "thought"  # it has given no answer
    TEXT = "text"


class End(StrEnum):
    """Why an attempt ended. Only ERROR, a fault of the machinery, takes it out of its group."""

    DONE = "done"
    TURNS = "turns"
    CONTEXT = "context"
    ERROR = "error"


@dataclass(frozen=True, slots=True)
class Task:
    id: str  # unique within its source and split
    source: str  # the environment's name, or its key in `env.mix`
    data: Mapping[str, Any]  # what `Env.reset` gets
    kind: str = ""  # evaluation also reports success for each kind


@dataclass(frozen=True, slots=True)
class Constraint:
    """What a reply must satisfy. The tokens that may come next follow from this and the reply's ids so far."""

    grammar: str  # of the whole reply, reasoning included, in llguidance's Lark


@dataclass(frozen=True, slots=True)
class Completion:
    ids: Ids  # with the end-of-turn token, if one was sampled
    logprobs: tuple[float, ...]  # under softmax(logits / temperature), over the tokens that `constraint` allows
    stop: Stop
    version: int  # of the weights that drew it
    constraint: Constraint | None = None


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: Mapping[str, Any] | str  # text where the model's own could not be parsed


@dataclass(frozen=True, slots=True)
class Reply:
    """What a completion says. Environments, lessons and rewards see `text`."""

    text: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    cut: Cut | None = None
    decoded: str = field(default="", compare=False)  # all of the completion, where that is more than `text`


@dataclass(frozen=True, slots=True)
class Call:
    """One call of the model, and what answered it.

    Its prompt is the earlier calls of its row, each with its completion, and then `added_ids`.
    """

    row: int  # calls share a row where one is an exact prefix of the next
    added_ids: Ids
    completion: Completion
    reply: Reply
    observation: str = ""  # the environment's answer, or the tools' results
    reward: float = 0.0
    lessonless_ids: Ids | None = None  # what `added_ids` would have been with no lesson; None: the same
    # What its prompt was written from, lesson included. Calls share the objects, so no text is held twice.
    messages: tuple[Message, ...] = field(default=(), compare=False, repr=False)
    tools: tuple[Mapping[str, Any], ...] = field(default=(), compare=False, repr=False)

    @property
    def without_lesson(self) -> Ids:
        return self.added_ids if self.lessonless_ids is None else self.lessonless_ids


@dataclass(frozen=True, slots=True)
class Crash:
    """A user's code raised, or exited with a failure, and it is put down to the model's output."""

    kind: str  # the exception's class, or the exit status
    reason: str
    traceback: str = field(compare=False)


@dataclass(frozen=True, slots=True)
class Attempt:
    system: str  # as the model saw it, lesson included
    observation: str  # the first one
    calls: tuple[Call, ...]
    end: End
    success: bool
    feedback: str  # for End.ERROR, the fault
    gold: tuple[str, ...] = ()  # for the leak guard only
    history: tuple[Message, ...] = ()  # earlier turns, between the system prompt and the first observation
    metrics: Mapping[str, float] = field(default_factory=dict)  # the environment's own, logged as env/NAME
    mistake: int | None = None  # the turn that the environment blames, counted from 1
    replayed: tuple[Call, ...] = ()  # an earlier attempt's turns, played again before `calls` and never trained
    resumed_with: str = ""  # the answer to the last of those as the model saw it, lesson included
    crash: Crash | None = None  # that it failed by
    logged: bool = False  # read from a log, so it has no log-probabilities and is not the policy's
    unchecked: bool = False  # a revision that nothing has graded, and so neither a success nor a failure

    @classmethod
    def fault(cls, reason: str) -> Attempt:
        return cls("", "", (), End.ERROR, success=False, feedback=reason)

    @property
    def reward(self) -> float:
        return float(sum(call.reward for call in (*self.replayed, *self.calls)))

    @property
    def turns(self) -> tuple[Call, ...]:
        """The replayed calls and the sampled ones, each with the answer that the model saw."""
        if not self.replayed:
            return self.calls
        return (*self.replayed[:-1], replace(self.replayed[-1], observation=self.resumed_with), *self.calls)

    @property
    def sampled_tokens(self) -> int:
        return sum(len(call.completion.ids) for call in self.calls)


@dataclass(frozen=True, slots=True)
class Reflection:
    prompt_ids: Ids
    completion: Completion
    reply: Reply
    lesson: str | None  # None when the text is malformed
    leaked: bool  # it holds the task's gold answer
    by_policy: bool = True  # only then is it trained
    served_tokens: int | None = None  # where a server wrote it, and so it has no ids


@dataclass(frozen=True, slots=True)
class Round:
    """What follows a failure: a lesson, and a retry that has read it and those of earlier rounds."""

    lesson: str | None  # None for a plain retry, and after a malformed reflection
    reflection: Reflection | None = None  # where the model wrote the lesson
    retry: Attempt | None = None  # None after a malformed reflection
    leaked: bool = False  # a lesson that the retry read holds the task's gold answer
    recalled: tuple[str, ...] = ()  # the lessons of the bank that make up `lesson`
    mistake: int | None = None  # the turn from which the retry was to go on, counted from 1
    arm: str = ""  # the kind of retry, where `algorithm.reflection=auto` chose it

    @property
    def reward(self) -> float | None:
        """r2, which is 0 after a malformed reflection. None where a fault ended the retry."""
        if self.retry is None:
            return 0.0
        return None if self.retry.end is End.ERROR else self.retry.reward

    @property
    def succeeded(self) -> bool:
        return self.retry is not None and self.retry.success


@dataclass(frozen=True, slots=True)
class Hint:
    """What the teacher, or the policy in hindsight, reads before it scores a failed first attempt."""

    note: str
    openings: Mapping[int, Ids]  # by row: the prompt of its first call, with the note in it


@dataclass(frozen=True, slots=True)
class Episode:
    task: Task
    slot: int  # the task's place in its step
    member: int  # the episode's place in its group
    first: Attempt
    rounds: tuple[Round, ...] = ()
    hint: Hint | None = None

    @property
    def attempts(self) -> list[Attempt]:
        return [self.first, *(round_.retry for round_ in self.rounds if round_.retry is not None)]

    @property
    def reflections(self) -> list[Reflection]:
        return [round_.reflection for round_ in self.rounds if round_.reflection is not None]

    @property
    def completions(self) -> list[Completion]:
        """All that the policy sampled."""
        attempts = [] if self.first.logged else self.attempts
        replies = [call.completion for attempt in attempts for call in attempt.calls]
        return replies + [reflection.completion for reflection in self.reflections if reflection.by_policy]


@dataclass(frozen=True, slots=True)
class Remembered:
    """A lesson that has entered the memory."""

    source: str
    lesson: str


@dataclass(frozen=True, slots=True)
class ConstrainedReply:
    """A reply among a row's targets. They are counted, and not placed, so that this holds after any prompt."""

    constraint: Constraint
    start: int  # how many of the row's distinct positions come before it
    length: int


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """One row for the learner. Every array has one entry for each of `positions`."""

    ids: Ids
    positions: np.ndarray  # ascending; ids[p] is a target, predicted from ids[:p]
    temperature: float
    term: str = ""  # as in `algorithm.weights`
    episode: int = 0  # index in the step's episodes
    advantages: np.ndarray | None = None  # the weight on log pi, the term's weight included
    sampler_logprobs: np.ndarray | None = None  # None where the tokens were not drawn in this context
    old_logprobs: np.ndarray | None = None  # None: the update's own forward pass, detached
    reference_logprobs: np.ndarray | None = None
    values: np.ndarray | None = None  # the critic's, before the update
    returns: np.ndarray | None = None  # the critic's targets
    clipped: bool = False  # trained through the clipped ratio, and not as weighted cross-entropy
    kl: float = 0.0  # weight of the k3 penalty in the loss
    round: int = 0  # index in the episode's rounds; 0 for its first attempt too
    token_numbers: np.ndarray | None = None  # each target's place among all that its attempt sampled, in any row
    constrained: tuple[ConstrainedReply, ...] = ()  # every network scores these over the allowed tokens alone

    @property
    def targets(self) -> list[int]:
        return [self.ids[position] for position in self.positions.tolist()]


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class SoftSample(Sample):
    """A row that is trained towards a distribution, by their KL. A position repeats, once for each candidate."""

    candidates: np.ndarray  # [tokens, candidates] targets in place of ids[p]
    goal: np.ndarray | None  # the log-probabilities that they should have

    @property
    def targets(self) -> list[int]:
        return self.candidates.ravel().tolist()


@dataclass(frozen=True, slots=True)
class Tokens:
    """The sampled tokens of one pass, as a loss sees them. Every tensor has one entry a token."""

    logprobs: Tensor  # under the policy now; the gradient flows through these
    old_logprobs: Tensor  # under the policy before the batch's first update
    advantages: Tensor  # the term's weight included
    rows: Tensor  # numbers that tell the tokens of one row from another's; a row is never split between passes
