"""Finds the action in what a model wrote: bare, fenced, tagged, labelled or after its reasoning, in any letter case.

Parsing never looks at the game's state, so a reply that lists many actions gains nothing by it.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

_MAX_CHARACTERS = 4000  # of a reply's end; it bounds the work on any text
_MAX_COMMAND = 150
_MARKED = [
    re.compile(r"<(?:action|answer|command)>([^<]*)"),
    re.compile(r"\\boxed\{(?:\\text\{)?([^{}]*)"),
    re.compile(r"```(.*?)(?:```|\Z)", re.DOTALL),
    re.compile(r"\b(?:action|answer|command|move)[\"'* ]{0,3}[:=][\s*]*(.+)"),
]
_EMPHASIS = re.compile(r"`([^`\n]+)`|\*\*([^*\n]+)\*\*")
_DECORATION = re.compile(r"^(?:\W|_|\d+[.)])+")
_COMMAND = re.compile(r"[\w '/-]*")


def read_word(text: str, words: Sequence[str]) -> str | None:
    """The one of `words` that the reply settles on: a marked one, else one alone on a line, else the last."""
    by_case = {word.lower(): word for word in words}
    if (bare := text.strip().lower()) in by_case:
        return by_case[bare]
    reply = _reply(text)
    lines = [line.strip(" \t.!*`\"'>-") for line in reversed(reply.splitlines())]
    for part in [*_marked(reply), *(line for line in lines if line in by_case), *_emphasised(reply), reply]:
        if found := [word for word in re.findall(r"[^\W_]+", part) if word in by_case]:
            return by_case[found[-1]]
    return None


def read_command(text: str, verbs: Collection[str]) -> str | None:
    """One lower-case command that begins with one of `verbs`, and holds only words, spaces, `'`, `/` and `-`."""
    reply = _reply(text)
    marked = _marked(reply)
    for part in [*marked, reply, *_emphasised(reply)]:
        for line in reversed(part.splitlines()):
            command = _command(_DECORATION.sub("", line))
            if command.partition(" ")[0] in verbs:
                return command
    for part in [*marked, reply]:
        if starts := [word.start() for word in re.finditer(r"[\w-]+", part) if word.group() in verbs]:
            return _command(part[starts[-1] :])
    return None


def _reply(text: str) -> str:
    return text[-_MAX_CHARACTERS:].lower().rpartition("</think>")[2]


def _marked(reply: str) -> list[str]:
    return [part for pattern in _MARKED for part in reversed(pattern.findall(reply))]


def _emphasised(reply: str) -> list[str]:
    return [code or bold for code, bold in reversed(_EMPHASIS.findall(reply))]


def _command(line: str) -> str:
    """Up to the first punctuation or `then`, which a game's own parser would take for a second command."""
    match = _COMMAND.match(line[:_MAX_COMMAND].replace("\t", " ").replace("\u2019", "'"))
    words = match.group().split() if match else []
    words = words[: words.index("then")] if "then" in words else words
    return " ".join(word for word in words if word != "the").removesuffix(" and").strip(" '-_")
