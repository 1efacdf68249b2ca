"""One message, one reply. After a miss the feedback names the right queue, as a help desk's log would."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from erl.envs.protocol import Env, Start, Step


class Ticket(Env):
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


def spoken(name: str) -> str:
    """Lower-case words with single spaces, so that `card_arrival` and "Card arrival" are one name."""
    return " ".join(re.findall(r"[^\W_]+", name.casefold()))


def queue_named(reply: str, queues: Sequence[str]) -> str | None:
    """The one queue that the reply names, not counting a name that is only part of a longer one."""
    words = f" {spoken(reply)} "
    named = []
    for queue in sorted(queues, key=len, reverse=True):
        if f" {queue} " in words:
            named.append(queue)
            words = re.sub(f"(?<= ){queue}(?= )", "|", words)
    return named[0] if len(named) == 1 else None
