"""`env.name=logs`: each logged turn is a task, and whole conversations are held out."""

from __future__ import annotations

import functools
import hashlib
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from erl.chat.messages import with_linked_calls
from erl.config.fields import Code, setting
from erl.envs.protocol import Env
from erl.envs.suite import RunIn, Split, Suite
from erl.envs.table.judge import JudgeOptions
from erl.errors import InputError
from erl.logs.conversations import Conversation, LoggedTurn, Mark
from erl.logs.grading import Graders
from erl.logs.reading import ReadingOptions, read_logs
from erl.system.seeds import stable_seed
from erl.tasks.files import as_row
from erl.types import Message, Task

log = logging.getLogger(__name__)

_DRAWS = 10_000


@dataclass(frozen=True)
class LogOptions(ReadingOptions):
    reward: str | Code | None = setting(
        None, "Your function, as `file.py:name`, that grades revisions and evaluation. Null leaves that to the judge."
    )
    judge: JudgeOptions = setting(JudgeOptions(), "The server that decides whether an unmarked reply failed.")
    held_out: float = setting(0.05, "Share of the conversations that are never trained on.", at_least=0, at_most=0.5)


@dataclass(frozen=True, slots=True)
class LoggedTask:
    conversation: Conversation
    turn: LoggedTurn
    prompt_digest: str  # equal for turns that answered the same messages, with the same tools
    rejected: frozenset[str] = frozenset()  # replies to that prompt, by `wording`, whose marks are mostly bad

    @classmethod
    def of(cls, task: Task) -> LoggedTask:
        return task.data["logged"]

    @property
    def where(self) -> str:
        return self.turn.where or self.conversation.where

    @property
    def prompt(self) -> tuple[Message, ...]:
        return self.conversation.prompt(self.turn)

    @property
    def reply(self) -> Message:
        return self.conversation.reply(self.turn)


class LogSuite(Suite[LogOptions]):
    options_type = LogOptions
    run_in: RunIn = "thread"

    def check(self) -> None:
        options = self.options
        self.graders = Graders(options.reward, options.judge, f"{self.key}.options")

    def tasks(self, split: Split) -> list[Task]:
        self.graders.load()  # so that a wrong name is refused before a model loads
        if split == "eval" and not self.graders.can_grade:
            return []
        return self.numbered(split, map(_data, self._to_train() if split == "train" else self._to_evaluate()))

    def identity(self, data: Mapping[str, Any]) -> Any:
        logged: LoggedTask = data["logged"]
        turn = logged.turn
        return [logged.prompt_digest, logged.reply, turn.mark, turn.feedback]

    def prepare(self, tasks: Sequence[Task]) -> None:
        if tasks:
            self.graders.check()

    def make(self) -> Env:
        return self.graders.env(self.source.timeout)

    def __getstate__(self) -> dict[str, Any]:
        """A worker process only grades, and needs no copy of the logs."""
        return {name: value for name, value in vars(self).items() if name != "_conversations"}

    @functools.cached_property
    def _conversations(self) -> list[Conversation]:
        return self._read("train")

    def _read(self, split: Split) -> list[Conversation]:
        path = self.path(split)
        return [] if path is None else read_logs(path, self.options, self.key, self.encoding)

    def _is_held_out(self, conversation: Conversation) -> bool:
        """By what was said and not by the seed, so that next week's longer logs hold out what this week's did."""
        return stable_seed("held out", conversation.thread) % _DRAWS < self.options.held_out * _DRAWS

    def _turns_not_held_out(self) -> list[LoggedTask]:
        return [turn for each in self._conversations if not self._is_held_out(each) for turn in _turns(each)]

    def _to_train(self) -> list[LoggedTask]:
        if self.source.train is None:
            raise InputError(f"{self.key}.train: name the file of logs.")
        turns = self._turns_not_held_out()
        usable = [Mark.GOOD, Mark.BAD, *([Mark.UNMARKED] if self.graders.has_judge else [])]
        chosen = [each for each in turns if each.turn.mark in usable]
        unmarked = 0 if self.graders.has_judge else sum(each.turn.mark is Mark.UNMARKED for each in turns)
        if unmarked and not chosen:
            raise InputError(
                f"{self.source.train}: nothing says which replies failed, and a next message may be just the next "
                "question. Give the chats or their replies a `reward` or a `label`, set one with a function in "
                f"{self.key}.options.rewrite, or let a judge decide: {self.key}.options.judge.url and .model."
            )
        if not chosen:
            raise InputError(
                f"{self.source.train}: no reply is left to train on. `erl-data check` says which are unusable, "
                f"and {self.key}.options.held_out how many are set aside."
            )
        if unmarked:
            log.warning(
                f"{unmarked:,} of {len(turns):,} logged replies have no `reward` or `label`, and are left out. "
                f"{self.key}.options.judge could decide whether they failed."
            )
        return _with_rejected(chosen)

    def _to_evaluate(self) -> list[LoggedTask]:
        """One prompt of each conversation, since an interval takes its tasks to be independent.

        Of those that are held out, none is a prompt that another conversation trains.
        """
        if self.source.eval is not None:
            conversations = self._read("eval")
            taken = set()
        else:
            conversations = list(filter(self._is_held_out, self._conversations))
            taken = {each.prompt_digest for each in self._turns_not_held_out()}
        threads: dict[str, list[LoggedTask]] = defaultdict(list)
        for conversation in conversations:
            threads[conversation.thread] += _turns(conversation)
        chosen = []
        for turns in threads.values():
            new = [each for each in turns if each.prompt_digest not in taken and each.turn.mark is not Mark.UNUSABLE]
            if new:
                chosen.append(min(new, key=lambda each: each.prompt_digest))
                taken.add(chosen[-1].prompt_digest)
        return chosen


def wording(message: Message) -> str:
    """What a message says, whatever its spacing, its reasoning, its calls' ids and the order of their arguments."""
    (linked,) = with_linked_calls([message])
    calls = [call["function"] for call in linked.get("tool_calls", ())]
    return json.dumps([message["role"], message["content"].split(), calls], sort_keys=True, default=str)


def _turns(conversation: Conversation) -> Iterator[LoggedTask]:
    """Each message is hashed once, however many prompts hold it."""
    digest = hashlib.blake2b(json.dumps(conversation.tools, sort_keys=True).encode(), digest_size=16)
    hashed = 0
    for turn in conversation.turns:
        for message in conversation.messages[hashed : turn.index]:
            digest.update(wording(message).encode())
        hashed = turn.index
        yield LoggedTask(conversation, turn, digest.hexdigest())


def _with_rejected(turns: Sequence[LoggedTask]) -> list[LoggedTask]:
    """Where one reply to a prompt was marked both ways, it is kept up only if it was more often good."""
    balances: dict[str, Counter[str]] = defaultdict(Counter)
    for each in turns:
        if each.turn.mark is not Mark.UNMARKED:
            balances[each.prompt_digest][wording(each.reply)] += 1 if each.turn.mark is Mark.GOOD else -1
    rejected = {
        prompt: frozenset(reply for reply, balance in replies.items() if balance <= 0)
        for prompt, replies in balances.items()
    }
    tasks = [
        LoggedTask(each.conversation, each.turn, each.prompt_digest, rejected.get(each.prompt_digest, frozenset()))
        for each in turns
    ]
    return [each for each in tasks if each.turn.mark is Mark.BAD or wording(each.reply) not in each.rejected]


def _data(logged: LoggedTask) -> Mapping[str, Any]:
    """By `prompt`, a first question is known in other task sets. A later one, such as "Yes", names no task."""
    conversation = logged.conversation
    is_first = logged.turn.index in (1, 2)  # after one message, and perhaps a system prompt
    question = conversation.messages[logged.turn.index - 1]["content"] if is_first else ""
    return as_row({"logged": logged, "prompt": question}, logged.where)
