"""Finds the action in what a model wrote: bare, fenced, tagged, labelled or after its reasoning, in any letter case.

Parsing never looks at the game's state, so a reply that lists many actions gains nothing by it.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from erl.envs.replies import CutOff, reads_as_prose, without_thoughts

_MAX_CHARACTERS = 4000  # of a reply's end; it bounds the work on any text
_MAX_COMMAND = 150
_LABELLED = re.compile(r"\b(?:action|answer|command|move)[\"'* ]{0,3}[:=][\s*]*(.+)")
_MARKED = [
    re.compile(r"<(?:action|answer|command)>([^<]*)"),
    re.compile(r"\\boxed\{(?:\\text\{)?([^{}]*)"),
    re.compile(r"```(.*?)(?:```|\Z)", re.DOTALL),
    _LABELLED,
]
_CLOSED = re.compile(r"<(?:action|answer|command)>([^<]*)<|\\boxed\{(?:\\text\{)?([^{}]*)\}|```(.*?)```", re.DOTALL)
_WRAPPING = " \t.!*`\"'>-"
_EMPHASIS = re.compile(r"`([^`\n]+)`|\*\*([^*\n]+)\*\*")
_DECORATION = re.compile(r"^(?:\W|_|\d+[.)])+")
_COMMAND = re.compile(r"[\w '/-]*")


def read_word(text: str, words: Sequence[str]) -> str | None:
    """The one of `words` that the reply settles on: a marked one, else one alone on a line, else the last.

    In a reply that was cut off, only a word that is all of a marked part or of the first line.
    """
    by_case = {word.lower(): word for word in words}
    if (bare := text.strip().lower()) in by_case:
        return by_case[bare]
    reply = _reply(text)
    if isinstance(text, CutOff):
        parts = [*_marked(reply), reply.partition("\n")[0]]
        bare_parts = (part.strip().rpartition("\n")[2].strip(_WRAPPING) for part in parts)
        return next((by_case[part] for part in bare_parts if part in by_case), None)
    lines = [line.strip(_WRAPPING) for line in reversed(reply.splitlines())]
    for part in [*_marked(reply), *(line for line in lines if line in by_case), *_emphasised(reply), reply]:
        if found := [word for word in re.findall(r"[^\W_]+", part) if word in by_case]:
            return by_case[found[-1]]
    return None


def read_command(text: str, verbs: Collection[str]) -> str | None:
    """One lower-case command that begins with one of `verbs`, and holds only words, spaces, `'`, `/` and `-`."""
    reply = _reply(text)
    if isinstance(text, CutOff):
        return _leading_command(_finished_parts(reply), verbs)
    marked = _marked(reply)
    command = _leading_command([*marked, reply, *_emphasised(reply)], verbs)
    if command is not None:
        return command
    for part in [*marked, reply]:
        if starts := [word.start() for word in re.finditer(r"[\w-]+", part) if word.group() in verbs]:
            return _command(part[starts[-1] :])
    return None


def _leading_command(parts: Sequence[str], verbs: Collection[str]) -> str | None:
    for part in parts:
        for line in reversed(part.splitlines()):
            command = _command(_DECORATION.sub("", line))
            if command.partition(" ")[0] in verbs:
                return command
    return None


def _finished_parts(reply: str) -> list[str]:
    """Where a reply that was cut off may hold a command: what is marked and closed, and a line of nothing else."""
    closed = ["".join(groups) for groups in reversed(_CLOSED.findall(reply))]
    lines = [line.strip(_WRAPPING) for line in (*reversed(_LABELLED.findall(reply)), reply.partition("\n")[0])]
    return [*closed, *(line for line in lines if _COMMAND.fullmatch(line) and not reads_as_prose(line))]


def _reply(text: str) -> str:
    return without_thoughts(text)[-_MAX_CHARACTERS:].lower()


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
