"""Finds the search or the answer in what a model wrote."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from erl.types import Reply

_MAX_CHARACTERS = 20_000  # of a reply's end; it bounds the time that the patterns take
_FLAGS = re.IGNORECASE | re.MULTILINE
_VERB = r"(?P<verb>search(?:[ _]query)?|(?:final[ _])?answer|finish)"
_LINE = r"^[ \t>#*_`\"'-]{0,12}(?:\d{1,2}[.)] )?(?:action ?\d{0,2}[*_]{0,2}:[ *_`]{0,4})?"
_LABELLED = re.compile(rf"{_LINE}{_VERB}[*_` ]{{0,3}}[:\uff1a][*_\s]*(?:```\w*\n)?(?P<text>.+)", _FLAGS)
_CLEAR = [
    re.compile(rf"<{_VERB}>(?P<text>[^<]*(?:<(?!/?(?:search|answer))[^<]*)*)(?:</|\Z)", _FLAGS),
    _LABELLED,
    re.compile(rf"{_LINE}{_VERB} ?[\[(](?:(?:query|answer|text) ?= ?)?(?P<text>.+)[\])]", _FLAGS),
    re.compile(r"\\(?P<verb>boxed)\{(?P<text>(?:[^{}]|\{[^{}]*\})+)\}"),
]
_LOOSE = [
    re.compile(rf"\b{_VERB}[*_`]{{0,2}}:[*_ ]*(?P<text>.+)", _FLAGS),
    re.compile(r"\b(?:the|my) (?:final |correct )?(?P<verb>answer) is\b[:\s]*(?P<text>.+)", _FLAGS),
    re.compile(rf"{_LINE}(?P<verb>search(?: for)?|answer) (?P<text>.+)", _FLAGS),
]
_PROSE = re.compile(r"\b(?:because|but|or|if|since|so|is|would|might)\b|(?:\b(?:and|at|from|of|the|to|with)|,)$")
_IMAGINED_RESULT = re.compile(r"<information>|<tool_response>|^(?:observation ?\d*|(?:search )?results?):", _FLAGS)
_QUOTATION = re.compile(r"""(?<!`)`[^`\n]+`(?!`)|(?<!\\)"(?:[^"\\\n]|\\.)*+"|(?<!\w)'[^'\n]*'(?!\w)""")
BLANK = "\0"


class Action(NamedTuple):
    verb: Literal["search", "answer"]
    text: str


class CutOff(str):
    """The text of a reply that the length limit ended. Only what is complete in it counts as an action."""

    __slots__ = ()


def text_of(reply: Reply) -> str:
    """What an environment is given."""
    return reply.text if reply.cut is None else CutOff(reply.text)


def reads_as_prose(line: str) -> bool:
    """Whether a line that the length limit ended is a sentence under way, and not a bare action."""
    return _PROSE.search(line) is not None


class Thought(NamedTuple):
    reasoning: str
    text: str
    unfinished: bool


def without_quotations(text: str) -> str:
    """With BLANK for each character of a string or a span of code, so that all else keeps its place."""
    return _QUOTATION.sub(lambda match: BLANK * len(match.group()), text)


def is_mention(marker: re.Match[str], unquoted: str) -> bool:
    """Whether a marker is quoted, or stands in a sentence as a word does. `unquoted` is from `without_quotations`."""
    start, end = marker.span()
    as_word = unquoted[start - 1 : start] in (" ", "(") and unquoted.startswith((*" .,;:)", "</"), end)
    return as_word or unquoted.startswith(BLANK, start)


def split_thought(reply: str, opening: str = "<think>", closing: str = "</think>") -> Thought:
    """The thought with which a reply begins, and the rest, in which the same markers are text. Both are patterns."""
    openings = re.compile(rf"(?:\s*(?:{opening}))+", _FLAGS)
    closings = re.compile(closing, _FLAGS)
    # A stray quotation mark may hide the end, and then only a pair of them right around a marker quotes it.
    not_wrapped = re.compile(rf"(?<![`'\"])(?:{closing})|(?:{closing})(?![`'\"])", _FLAGS)
    unquoted = without_quotations(reply) if openings.match(reply) else reply
    thoughts = []
    start = 0
    while opened := openings.match(reply, start):
        closed = closings.search(unquoted, opened.end()) or not_wrapped.search(reply, opened.end())
        thoughts.append(reply[opened.end() : closed.start() if closed else None].strip())
        if closed is None:
            return Thought("\n".join(filter(None, thoughts)), "", unfinished=True)
        start = closed.end()
    return Thought("\n".join(filter(None, thoughts)), reply[start:].strip(), unfinished=False)


def with_thought_opened(reply: str) -> str:
    """For a reply whose prompt may have opened a thought: with the <think> that a lone </think> answers."""
    unquoted = without_quotations(reply)
    tags = re.finditer("</?think>", reply, _FLAGS)
    first = next((tag.group() for tag in tags if not is_mention(tag, unquoted)), "")
    is_opened = reply.lstrip().lower().startswith("<think>")
    return f"<think>{reply}" if first.startswith("</") and not is_opened else reply


def without_thoughts(reply: str) -> str:
    return split_thought(reply).text


def finished_text(reply: str) -> str:
    """A sentence that the length limit ended is no move and no answer. One word is: a limit may allow no more."""
    said = without_thoughts(reply)
    return "" if isinstance(reply, CutOff) and len(said.split()) > 1 else said


def parse_action(reply: str) -> Action | None:
    """The last action of a reply, or the last before search results that the model made up."""
    text = without_thoughts(reply)[-_MAX_CHARACTERS:]
    if isinstance(reply, CutOff):
        text = _finished_part(text)
    if (imagined := _IMAGINED_RESULT.search(text)) and (action := _last_action(text[: imagined.start()])):
        return action
    return _last_action(text)


def final_answer(reply: str) -> str:
    """The answer that a reply marks as such, or else all of it."""
    action = parse_action(reply)
    return action.text if action and action.verb == "answer" else _bare(without_thoughts(reply))


def _finished_part(text: str) -> str:
    """Without a last sentence that the length limit fell in, unless the whole reply is one labelled action."""
    if "\n" not in text and _LABELLED.match(text) and not reads_as_prose(text):
        return text
    finished = re.match(r".*(?:\n|</\w+>|[}\])]$|\})", text, re.DOTALL)
    return finished.group() if finished else ""


def _last_action(text: str) -> Action | None:
    calls = list(_tool_calls(text))
    marked = [each for each in _matches(_CLEAR, text) if not any(each[0] in span[1:] for span, _ in calls)]
    found = [*marked, *((span.start, action) for span, action in calls)] or list(_matches(_LOOSE, text))
    return max(found)[1] if found else None


def _matches(patterns: list[re.Pattern[str]], text: str) -> Iterator[tuple[int, Action]]:
    for pattern in patterns:
        for match in pattern.finditer(text):
            if action := _action(match["verb"], match["text"]):
                yield match.start("text"), action


def _tool_calls(text: str) -> Iterator[tuple[range, Action]]:
    """Each with its place, within which a marker is part of a string."""
    end = 0
    for opening in list(re.finditer(r'\{\s*"', text))[-50:]:
        if opening.start() >= end:
            with contextlib.suppress(ValueError, RecursionError):
                call, length = json.JSONDecoder().raw_decode(text[opening.start() :])
                if action := _call_action(call):
                    end = opening.start() + length
                    yield range(opening.start(), end), action


def _call_action(call: dict[str, Any]) -> Action | None:
    call = {key.lower(): value for key, value in call.items()}
    name = str(call.get("name") or call.get("action") or call.get("tool") or "")
    arguments = next((call[key] for key in ("arguments", "parameters", "action_input", "input") if key in call), call)
    if isinstance(arguments, str):
        arguments = json.loads(arguments) if arguments.startswith("{") else {"text": arguments}
    for key in ("answer", "final_answer", "response", "query", "search", "query_list", "queries", "text"):
        value = arguments.get(key) if isinstance(arguments, dict) else None
        value = value[0] if isinstance(value, list) and value else value
        if isinstance(value, str | int | float) and (name or key != "text"):
            return _action(name or key, str(value))
    return None


def _action(verb: str, text: str) -> Action | None:
    if not (text := _bare(text)):
        return None
    return Action("search" if re.search("search|quer|retriev|lookup", verb.lower()) else "answer", text)


def _bare(text: str) -> str:
    """Without the quotes, fences and emphasis around it."""
    text = re.sub(r"\\text\{([^{}]*)\}", r"\1", re.sub(r"^```\w*\n", "", text.strip()))
    return text.strip(' \t\n`*"\u201c\u201d')
