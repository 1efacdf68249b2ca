"""What SFT draws on: demonstrations, from a file or from the environments' experts."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from erl.chat.chat import Chat
from erl.collection.collector import Collector, Job
from erl.collection.feed import Draw, Groups
from erl.envs.runtime.checks import EnvFault
from erl.envs.runtime.pool import EnvPool
from erl.errors import InputError
from erl.experience.memory import Memory
from erl.sft.demonstrations import Demonstration, encode, from_expert
from erl.types import Attempt, End, Episode, Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DemonstrationGroups(Groups[Demonstration]):
    """Each is a group of one episode."""

    chat: Chat
    context: int

    def jobs(self, item: Demonstration, draw: Draw, memory: Memory) -> list[Job[list[Episode]]]:
        async def encoded() -> list[Episode]:
            return [demonstrated(encode(item, self.chat, self.context), draw.slot)]

        return [encoded]


def demonstrated(attempt: Attempt, slot: int) -> Episode:
    return Episode(Task(str(slot), "sft", {}), slot, 0, attempt)


def gather_demonstrations(tasks: Sequence[Task], pool: EnvPool, collector: Collector) -> list[Demonstration]:
    """What the environments' experts do on `tasks`."""
    faults = []

    async def demonstrate(task: Task) -> Demonstration | None:
        try:
            return await from_expert(pool, task)
        except EnvFault as fault:
            faults.append(f" One failed with: {fault}")
            return None

    jobs = [[functools.partial(demonstrate, task)] for task in tasks]
    found = [each for (each,) in collector.run("asking the expert", jobs) if each is not None]
    shortfall = f"The expert won {len(found)} of {len(tasks)} tasks within env.max_turns.{''.join(faults[:1])}"
    if not found:
        raise InputError(f"{shortfall} Give the environment an `expert` method, or name a file of chats with sft.data.")
    if len(found) < len(tasks):
        log.warning(f"{shortfall} The others are left out.")
    return found


def check_lengths(demonstrations: Sequence[Demonstration], chat: Chat, context: int) -> None:
    """Refuse what the template does, and say so if the context cuts demonstrations short, judging by up to 200."""
    for each in {_shape(each): each for each in reversed(demonstrations)}.values():
        encode(each, chat, context)
    attempts = [encode(each, chat, context) for each in demonstrations[:: len(demonstrations) // 200 + 1]]
    if not any(attempt.calls for attempt in attempts):
        raise InputError(f"rollout.max_context_tokens: no demonstration has a reply within {context} tokens.")
    cut = sum(attempt.end is End.CONTEXT for attempt in attempts)
    if cut:
        log.warning(
            f"rollout.max_context_tokens drops the last replies of {cut / len(attempts):.0%} of the demonstrations."
        )


def _shape(demonstration: Demonstration) -> frozenset[tuple[object, ...]]:
    """What a template may refuse a chat for: the order of its roles, and what fields a message or a tool has."""
    shapes: set[tuple[object, ...]] = {tuple(tool["function"]) for tool in demonstration.tools}
    for before, message in itertools.pairwise(demonstration.messages):
        fields = frozenset(key for key, value in message.items() if value)
        shapes.add((before["role"], message["role"], fields, len(message.get("tool_calls", ()))))
    return frozenset(shapes)
