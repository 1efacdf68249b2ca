"""Tickets from BANKING77, from the user's own file of messages and categories, or generated."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from erl.config.fields import setting
from erl.envs.protocol import Env
from erl.envs.suite import Split, Suite
from erl.envs.tickets.env import Ticket, spoken
from erl.envs.tickets.generated import generated_tickets
from erl.errors import InputError
from erl.tasks.downloads import BANKING77, default_folder
from erl.tasks.files import Row, read_rows
from erl.types import Task

_MESSAGE_COLUMNS = ("text", "message")
_QUEUE_COLUMNS = ("category", "queue", "label_text", "label")
_SIGNS = re.compile(r"[+#<>]|^-|-$")  # as in C++ and C#, -1 and 1, or A- and A


@dataclass(frozen=True)
class TicketOptions:
    generated: bool = setting(False, "Make up an office's messages and twelve queues, in place of BANKING77.")
    list_queues: bool = setting(False, "Put the queues' names in the system prompt.")
    system: str = setting("You route messages to queues.", "The system prompt.")


class TicketSuite(Suite[TicketOptions]):
    options_type = TicketOptions

    def tasks(self, split: Split) -> list[Task]:
        tickets = self._tickets(split)
        return [Task(f"{split}-{number}", self.name, ticket) for number, ticket in enumerate(tickets)]

    def identity(self, data: Any) -> Any:
        return " ".join(data["message"].split())

    def make(self) -> Env:
        system = self.options.system
        if self.options.list_queues:
            system = f"{system} The queues are: {', '.join(self._queues)}."
        return Ticket(system, self._queues)

    @functools.cached_property
    def _queues(self) -> list[str]:
        return sorted({ticket["queue"] for split in ("train", "eval") for ticket in self._tickets(split)})

    def _tickets(self, split: Any) -> list[dict[str, str]]:
        path = self.path(split)
        if path is None and self.options.generated:
            return generated_tickets(self.seed, split)
        if path is None and (self.source.train or self.source.eval):  # the user's queues are not BANKING77's
            return []
        spellings: dict[str, str] = {}
        return [
            _ticket(row, spellings)
            for row in read_rows(path or self._downloaded(split), _MESSAGE_COLUMNS, self.encoding)
        ]

    def _downloaded(self, split: Split) -> Path:
        path = default_folder("banking77") / BANKING77[split]
        if not path.is_file():
            raise InputError(f"{self.key}.{split}: name a file of tickets, or run: erl-data download banking77")
        return path


def _ticket(row: Row, spellings: dict[str, str]) -> dict[str, str]:
    """`spellings` gathers how the file first writes each queue."""
    name = str(row.need(*_QUEUE_COLUMNS)).strip()
    queue = spoken(name)
    first = spellings.setdefault(queue, name)
    if _SIGNS.findall(first) != _SIGNS.findall(name):
        raise InputError(f"{row.where}: punctuation does not tell the queue {name!r} from {first!r}. Name it in words.")
    if not queue:
        raise InputError(f"{row.where}: the queue's name must hold a letter or a digit.")
    return {"message": str(row.need(*_MESSAGE_COLUMNS)).strip(), "queue": queue}
