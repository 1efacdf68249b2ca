"""Chats to imitate, from a file or an environment's expert, and their ids."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from erl.agents.agent import CallLog
from erl.chat.call_formats import Tools
from erl.chat.chat import Chat, TooLong
from erl.chat.messages import reply_message
from erl.envs.runtime.pool import play_expert
from erl.envs.runtime.turns import opening
from erl.errors import InputError
from erl.types import Attempt, Completion, End, Message, Stop, Task

if TYPE_CHECKING:
    from erl.envs.runtime.pool import EnvPool


@dataclass(frozen=True)
class Exchange:
    reply: str
    observation: str = ""
    trained: bool = True


@dataclass(frozen=True)
class Demonstration:
    messages: tuple[Message, ...]
    trained: tuple[int, ...]  # the replies' indexes among the messages
    tools: Tools = ()
    where: str = "A demonstration"  # for errors

    @classmethod
    def of(cls, system: str, observation: str, exchanges: Iterable[Exchange]) -> Demonstration:
        """A chat of plain text."""
        messages = [Message(role="system", content=system), Message(role="user", content=observation)]
        trained = []
        for exchange in exchanges:
            if exchange.trained:
                trained.append(len(messages))
            messages.append(Message(role="assistant", content=exchange.reply))
            messages.append(Message(role="user", content=exchange.observation))
        return cls(tuple(messages), tuple(trained))

    @property
    def system(self) -> str:
        return self.messages[0]["content"] if self.messages[0]["role"] == "system" else ""

    def answers_to(self, index: int) -> list[str]:
        """The texts between the message at `index` and the next reply."""
        texts = []
        for message in self.messages[index + 1 :]:
            if message["role"] == "assistant":
                break
            texts.append(message["content"])
        return texts


def encode(demonstration: Demonstration, chat: Chat, context: int) -> Attempt:
    """The attempt of a model that gave these replies. Its calls are the trained ones that fit the context."""
    messages = demonstration.messages
    calls = CallLog()
    end = End.DONE
    try:
        for each in chat.demonstrated(messages, demonstration.trained, demonstration.tools, context):
            if len(each.prompt_ids) + len(each.ids) > context:
                end = End.CONTEXT
                break
            completion = Completion(each.ids, (), Stop.EOS, version=0)
            read = messages[: each.index]
            number = calls.add(each.prompt_ids, completion, each.reply, messages=read, tools=demonstration.tools)
            calls.answer(number, "\n".join(demonstration.answers_to(each.index)))
    except TooLong:
        end = End.CONTEXT
    except InputError as error:
        raise InputError(f"{demonstration.where}: {error}") from error
    *history, question = messages[: demonstration.trained[0]] if demonstration.trained else messages
    earlier = tuple(message for message in history if message["role"] != "system")
    system = demonstration.system
    return Attempt(system, question["content"], calls.calls, end, success=True, feedback="", history=earlier)


async def from_expert(pool: EnvPool, task: Task) -> Demonstration | None:
    """The expert's replies, played through the environment. None if there are none, or they do not win in time."""
    played = await play_expert(pool, task)
    if played is None or not played.success:
        return None
    start = played.start
    messages = opening(start.system, start.messages, start.observation)
    trained = []
    for reply, answer in played.turns:
        trained.append(len(messages))
        messages += [reply_message(reply), *answer.messages(reply)]
    return Demonstration(tuple(messages), tuple(trained), start.tools, f"The expert's play of task {task.id}")
