"""What `erl-data check` says of logs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from erl.chat.messages import with_calls_as_text
from erl.logs.conversations import Conversation, LoggedTurn, Mark

_SHOWN = 200  # characters of a text


def summary(conversations: Sequence[Conversation], key: str) -> Iterator[str]:
    """How many turns have each mark, and the first of each."""
    turns = [(conversation, turn) for conversation in conversations for turn in conversation.turns]
    counts = Counter(turn.mark for _, turn in turns)
    by_mark = ", ".join(f"{counts[mark]:,} {mark}" for mark in Mark)
    yield f"{key}: {len(conversations):,} conversations, {len(turns):,} turns: {by_mark}"
    if silent := sum(turn.mark is Mark.BAD and not turn.feedback for _, turn in turns):
        yield f"  {silent:,} bad with no feedback"
    for reason, count in Counter(turn.reason for _, turn in turns if turn.reason).most_common():
        yield f"  {count:,} unusable because {reason}"
    for mark in Mark:
        if counts[mark]:
            yield from _shown(*next(pair for pair in turns if pair[1].mark is mark))


def _shown(conversation: Conversation, turn: LoggedTurn) -> Iterator[str]:
    yield f"  {turn.mark}: {turn.where or conversation.where}"
    texts = {
        "asked": conversation.messages[turn.index - 1]["content"] if turn.index else "",
        "replied": with_calls_as_text(conversation.reply(turn)),
        "next message" if turn.is_next_message else "feedback": turn.feedback,
        "because": turn.reason,
    }
    for name, text in texts.items():
        if text:
            line = " ".join(text.split())
            yield f"    {name + ':':14}{line[:_SHOWN]}{'...' if line[_SHOWN:] else ''}"
