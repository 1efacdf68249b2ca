"""Route a customer's message to its queue: from BANKING77, from the user's own file, or generated."""

from __future__ import annotations

import functools
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from erl.config.fields import setting
from erl.envs.protocol import Env, Start, Step
from erl.envs.suite import Split, Suite
from erl.errors import InputError
from erl.system.seeds import stable_seed
from erl.tasks.downloads import BANKING77, default_folder
from erl.tasks.files import Row
from erl.types import Task

_MESSAGE_COLUMNS = ("text", "message")
_QUEUE_COLUMNS = ("category", "queue", "label_text", "label")
_SIGNS = re.compile(r"[+#<>]|^-|-$")  # as in C++ and C#, -1 and 1, or A- and A

_NAMES = ("amber", "cedar", "delta", "eagle", "harbor", "iris", "lemon", "maple", "ocean", "pearl", "tiger", "violet")
_THINGS = (
    ("printer", "scanner", "photocopier"),
    ("password", "login", "user account"),
    ("wifi", "network cable", "internet connection"),
    ("inbox", "email", "spam filter"),
    ("salary", "payslip", "bonus payment"),
    ("chair", "desk", "bookshelf"),
    ("heating", "air conditioning", "radiator"),
    ("parking space", "company car", "garage permit"),
    ("flight", "hotel booking", "train ticket"),
    ("lunch order", "canteen meal", "coffee machine"),
    ("phone", "voicemail", "headset"),
    ("door key", "entry badge", "locker"),
)
_COMPLAINTS = (
    "There is a problem with my {}.",
    "Can someone look at my {} today?",
    "I need help with my {}.",
    "Something is wrong with the {} again.",
    "Who do I ask about the {}?",
    "My {} has been giving me trouble.",
    "I have a question about my {}.",
    "Please sort out my {} soon.",
    "The {} is still not right.",
    "I would like to change my {}.",
    "Nobody has answered me about the {}.",
    "Could you check the {} for me?",
    "I am unhappy with the {}.",
    "What happened to my {}?",
    "We need to talk about the {}.",
    "Any news on my {}?",
)
_HELD_OUT = 4  # of the complaints: evaluation never uses a sentence that training does


class Ticket(Env):
    """One message, one reply. After a miss the feedback names the right queue, as a help desk's log would."""

    def __init__(self, system: str, queues: Sequence[str]) -> None:
        self._system = system
        self._queues = queues

    def reset(self, task: Mapping[str, Any]) -> Start:
        self._queue = task["queue"]
        return Start(self._system, f"{task['message']}\nWhich queue?", gold=(self._queue,))

    def step(self, text: str) -> Step:
        if queue_named(text, self._queues) == self._queue:
            return Step("Routed.", reward=1.0, done=True)
        return Step("Moved.", done=True, feedback=f'This message belongs in the queue "{self._queue}".')

    def expert(self) -> Sequence[str]:
        return [self._queue]


def _spoken(name: str) -> str:
    """Lower-case words with single spaces, so that `card_arrival` and "Card arrival" are one name."""
    return " ".join(re.findall(r"[^\W_]+", name.casefold()))


def queue_named(reply: str, queues: Sequence[str]) -> str | None:
    """The one queue that the reply names, not counting a name that is only part of a longer one."""
    words = f" {_spoken(reply)} "
    named = []
    for queue in sorted(queues, key=len, reverse=True):
        if f" {queue} " in words:
            named.append(queue)
            words = re.sub(f"(?<= ){queue}(?= )", "|", words)
    return named[0] if len(named) == 1 else None


@dataclass(frozen=True)
class TicketOptions:
    generated: bool = setting(False, "Make up an office's messages and twelve queues, in place of BANKING77.")
    list_queues: bool = setting(False, "Put the queues' names in the system prompt.")
    system: str = setting("You route messages to queues.", "The system prompt.")


class TicketSuite(Suite[TicketOptions]):
    options_type = TicketOptions
    columns = _MESSAGE_COLUMNS

    def tasks(self, split: Split) -> list[Task]:
        path = self.path(split)
        if path is None and self.options.generated:
            return self.numbered(split, _generated_tickets(self.seed, split))
        if path is None and (self.source.train or self.source.eval):  # the user's queues are not BANKING77's
            return []
        spellings: dict[str, str] = {}
        return self.numbered(split, [_ticket(row, spellings) for row in self.rows(path or self._downloaded(split))])

    def identity(self, data: Any) -> Any:
        return " ".join(data["message"].split())

    def make(self) -> Env:
        system = self.options.system
        if self.options.list_queues:
            system = f"{system} The queues are: {', '.join(self._queues)}."
        return Ticket(system, self._queues)

    @functools.cached_property
    def _queues(self) -> list[str]:
        return sorted({task.data["queue"] for task in self.tasks("train") + self.tasks("eval")})

    def _downloaded(self, split: Split) -> Path:
        path = default_folder("banking77") / BANKING77[split]
        if not path.is_file():
            raise InputError(f"{self.key}.{split}: name a file of tickets, or run: erl-data download banking77")
        return path


def _ticket(row: Row, spellings: dict[str, str]) -> dict[str, str]:
    """`spellings` gathers how the file first writes each queue."""
    name = str(row.need(*_QUEUE_COLUMNS)).strip()
    queue = _spoken(name)
    first = spellings.setdefault(queue, name)
    if _SIGNS.findall(first) != _SIGNS.findall(name):
        raise InputError(f"{row.where}: punctuation does not tell the queue {name!r} from {first!r}. Name it in words.")
    if not queue:
        raise InputError(f"{row.where}: the queue's name must hold a letter or a digit.")
    return {"message": str(row.need(*_MESSAGE_COLUMNS)).strip(), "queue": queue}


def _generated_tickets(seed: int, split: Split) -> list[dict[str, str]]:
    """An office's help desk. Its twelve queues have names, drawn from the seed, that only feedback reveals."""
    rng = random.Random(stable_seed(seed, "queues"))
    names = rng.sample(_NAMES, len(_NAMES))
    complaints = rng.sample(_COMPLAINTS, len(_COMPLAINTS))
    return [
        {"message": complaint.format(thing), "queue": name}
        for complaint in (complaints[:_HELD_OUT] if split == "eval" else complaints[_HELD_OUT:])
        for name, things in zip(names, _THINGS, strict=True)
        for thing in things
    ]
