"""Joins logged calls of a model, each of which repeats its history, into chats that hold every reply once."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from erl.envs.replies import without_thoughts
from erl.logs.marks import MARK_COLUMNS
from erl.tasks.chats import CHAT_COLUMNS, SWITCHES
from erl.tasks.files import Row, column_name

Written = Mapping[str, Any]  # a message, as a chat in OpenAI's form spells it

OF_A_REPLY = {*MARK_COLUMNS, *SWITCHES, "masked", "feedback"}
READ_COLUMNS = {*OF_A_REPLY, *CHAT_COLUMNS, "tools", "functions", "system", "system_prompt"}
CONVERSATION_COLUMNS = ("conversation_id", "session_id", "thread_id")
CUT_OFF = ("length", "max_tokens", "model_context_window_exceeded", "incomplete")  # as the APIs say why a reply ended
NOT_TEXT = "the chat holds a picture, a sound, a file or a tool of the server's"
SEVERAL_REPLIES = "the response holds several replies"


@dataclass(frozen=True)
class LoggedCall:
    """One request and its response."""

    where: str
    messages: Sequence[Written] = ()
    reply: dict[str, Any] | None = None  # with its marks; None if the request failed
    instructions: str = ""  # a system prompt that a later call does not inherit
    tools: Sequence[Mapping[str, Any]] = ()
    conversation: str = ""  # its id, where the logs have one
    response_id: str = ""
    previous_id: str = ""  # of the response whose history the server kept; `messages` follow it
    time: float | None = None


def unusable_reply(reason: str) -> dict[str, Any]:
    """Stands for a call that cannot be read, so that it is counted."""
    return {"role": "assistant", "content": "", "unusable": reason}


@dataclass(frozen=True, slots=True, eq=False)
class _History:
    """Messages as a linked list, so that what many calls repeat is kept once."""

    before: _History | None
    message: Written
    gist: bytes  # of all messages but the system's, which many agents write anew for each call
    systems: bytes  # of those

    def then(self, message: Written) -> _History:
        if message["role"] == "system":
            return _History(self, message, self.gist, _digest(self.systems, message["content"]))
        return _History(self, message, _digest(self.gist, _gist(message)), self.systems)

    def back(self) -> Iterator[_History]:
        history = self
        while history.before is not None:
            yield history
            history = history.before

    def since(self, start: _History) -> list[Written]:
        later = itertools.takewhile(lambda history: history is not start, self.back())
        return [history.message for history in later][::-1]


_EMPTY = _History(None, {}, b"", b"")


@dataclass(slots=True, eq=False)
class _Call:
    logged: LoggedCall  # without its messages
    prompt: _History
    end: _History | None = None  # the prompt and the reply
    earlier: _Call | None = None  # whose reply is the latest logged one in the prompt
    echo: _History = _EMPTY  # the prompt, up to that reply
    later: _Call | None = None  # the first that goes on from this one's reply
    thread: str = ""

    @property
    def is_joined(self) -> bool:
        """Whether it is the next turn of the earlier call's chat. If not, it starts a chat with its own history."""
        earlier = self.earlier
        if earlier is None or earlier.later is not self or earlier.end is None or self.end is None:
            return False
        return (
            earlier.logged.instructions == self.logged.instructions
            and earlier.logged.tools == self.logged.tools
            and earlier.end.gist == self.echo.gist
            and earlier.end.systems == self.echo.systems
        )


class Joiner:
    """Takes calls in any order. Time is linear in what they hold, and memory in what they do not repeat."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._histories: dict[tuple[_History, bytes], _History] = {}
        self._shared: dict[str, Any] = {}

    def add(self, call: LoggedCall, goes_on: bool = False) -> None:
        """If it `goes_on`, its messages follow those of the call that was added before it."""
        prompt = self._calls[-1].prompt if goes_on else _EMPTY
        for message in call.messages:
            key = (prompt, _digest(b"", message))
            prompt = self._histories.get(key) or self._histories.setdefault(key, prompt.then(message))
        lean = replace(call, messages=(), instructions=self._once(call.instructions), tools=self._once(call.tools))
        self._calls.append(_Call(lean, prompt))

    def chats(self) -> Iterator[Row]:
        self._histories.clear()
        calls = self._calls
        if all(call.logged.time is not None for call in calls):
            calls.sort(key=lambda call: call.logged.time or 0)
        _restore_histories(calls)
        _link_by_history(calls)
        _link_by_conversation(calls)
        _name_threads(calls)
        starts = (call for call in calls if call.end is not None and not call.is_joined)
        return (_chat(call, number) for number, call in enumerate(starts))

    def _once(self, value: Any) -> Any:
        return self._shared.setdefault(json.dumps(value, default=str), value)


def _restore_histories(calls: list[_Call]) -> None:
    """Give each call its `end`, and one that names a previous response the history that the server kept."""
    waiting = defaultdict(list)
    for call in calls:
        waiting[call.logged.previous_id].append(call)
    ready = waiting.pop("", [])
    while ready:
        call = ready.pop()
        if call.logged.reply is None:
            continue
        call.end = call.prompt.then(call.logged.reply)
        for later in () if "unusable" in call.logged.reply else waiting.pop(call.logged.response_id, ()):
            news = later.prompt.since(_EMPTY)
            later.prompt = call.end
            for message in news:
                later.prompt = later.prompt.then(message)
            _link(call, later, call.end)
            ready.append(later)
    for call in itertools.chain.from_iterable(waiting.values()):
        if call.logged.reply is not None:
            call.logged.reply["unusable"] = "it follows a response that the logs do not hold"
            call.end = call.prompt.then(call.logged.reply)


def _link_by_history(calls: list[_Call]) -> None:
    """Users who were told the same have the same history, so each reply is gone on from once before any is twice.

    Of equal replies, the latest before a call is taken to be the one that it goes on from.
    """
    ends = {(call.logged.conversation, call.end.gist): call for call in calls if call.end is not None}
    open_ends: dict[tuple[str, bytes], list[_Call]] = defaultdict(list)
    unlinked = []
    for call in calls:
        conversation = call.logged.conversation
        replies = (each for each in call.prompt.back() if each.message["role"] == "assistant")
        echo = None if call.earlier else next((each for each in replies if (conversation, each.gist) in ends), None)
        if echo is not None and call.end is not None and open_ends[conversation, echo.gist]:
            _link(open_ends[conversation, echo.gist].pop(), call, echo)
        elif echo is not None:
            unlinked.append((call, echo))
        if call.end is not None and call.later is None:
            open_ends[conversation, call.end.gist].append(call)
    for call, echo in sorted(unlinked, key=lambda pair: pair[0].end is None):  # a failed request may have been retried
        key = (call.logged.conversation, echo.gist)
        _link(open_ends[key].pop() if open_ends[key] else ends[key], call, echo)


def _link_by_conversation(calls: list[_Call]) -> None:
    """Where an agent shortens its history, only the conversation's id and the last reply say what a call follows."""
    latest: dict[tuple[str, bytes], _Call] = {}
    for call in calls:
        conversation = call.logged.conversation
        if not conversation:
            continue
        echo = next((each for each in call.prompt.back() if each.message["role"] == "assistant"), None)
        if echo is not None and call.earlier is None:
            earlier = latest.get((conversation, _digest(b"", _gist(echo.message))))
            if earlier is not None:
                _link(earlier, call, echo)
        if call.end is not None:
            latest[conversation, _digest(b"", _gist(call.end.message))] = call


def _link(earlier: _Call, call: _Call, echo: _History) -> None:
    call.earlier = earlier
    call.echo = echo
    if earlier.later is None or earlier.later.logged.reply is None:
        earlier.later = call


def _name_threads(calls: list[_Call]) -> None:
    """By the conversation's id, or else by its first call."""
    for number, call in enumerate(calls):
        unnamed = [call]
        while not (first := unnamed[-1]).thread and not first.logged.conversation and first.earlier is not None:
            unnamed.append(first.earlier)
        thread = first.thread or first.logged.conversation or f"{first.logged.where}, call {number}"
        for each in unnamed:
            each.thread = thread


def _chat(first: _Call, number: int) -> Row:
    messages = _as_history(first.prompt.since(_EMPTY))
    if first.logged.instructions:
        systems = [messages.pop(0)["content"]] if messages and messages[0]["role"] == "system" else []
        messages.insert(0, {"role": "system", "content": "\n\n".join([first.logged.instructions, *systems])})
    call = first
    columns: dict[str, Any] = {}  # so that a filter finds them where a chat's row has them
    while True:
        later = call.later
        reply = {"where": call.logged.where, **(call.logged.reply or {})}
        if later is not None and "tool_calls" in reply:
            reply["tool_calls"] = later.echo.message["tool_calls"]  # with the ids that their results name
        messages.append(reply)
        columns |= reply.get("columns", {})
        news = [] if later is None else later.prompt.since(later.echo)
        if later is None or not later.is_joined:
            messages += itertools.takewhile(lambda message: message["role"] != "assistant", news)
            break
        messages += _as_history(news)
        call = later
    chat = {name: value for name, value in columns.items() if column_name(name) not in READ_COLUMNS}
    chat |= {"messages": messages, "tools": list(first.logged.tools), "conversation_id": first.thread}
    return Row(chat, first.logged.where, number)


def _as_history(messages: Sequence[Written]) -> list[Written]:
    """A reply in a prompt is another call's turn, or an example that no model wrote."""
    return [{**message, "history": True} if message["role"] == "assistant" else message for message in messages]


def _gist(message: Written) -> list[Any]:
    """What is left of a message when a client sends it back, perhaps without its thought or the ids of its calls."""
    text = without_thoughts(message["content"]) if message["role"] == "assistant" else message["content"]
    return [message["role"], text.strip(), [call["function"] for call in message.get("tool_calls", ())]]


def _digest(before: bytes, value: Any) -> bytes:
    return hashlib.blake2b(before + json.dumps(value, default=str).encode(), digest_size=16).digest()
