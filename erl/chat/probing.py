"""Finds out a template's ways by having it write small chats, so that no model is known by its name."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from erl.chat.call_formats import FORMATS, CallFormat, json_between
from erl.chat.channels import TAGS, Channel, known_channel
from erl.chat.codec import Codec, any_of
from erl.chat.messages import reply_message
from erl.chat.template import ANSWER, QUESTION, REPLY, USER, Ends, Template
from erl.errors import InputError
from erl.types import Message, Reply, ToolCall

_MARKER = "ErlMarker"
_SYSTEM = Message(role="system", content=_MARKER)
_RESULT = Message(role="tool", content=_MARKER)
_PARAMETERS = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "description": "A number."},
        "word": {"type": "string", "description": "A word."},
    },
    "required": ["count", "word"],
}
_TOOLS = [{"type": "function", "function": {"name": "erl_tool", "description": "A tool.", "parameters": _PARAMETERS}}]
_CALL = ToolCall("erl_tool", {"count": 7, "word": REPLY})
_CALLING = reply_message(Reply("", tool_calls=(_CALL,)))
THINKING = reply_message(Reply(REPLY, _MARKER))
_LAST_MARKER = re.compile(r"(<[^<>]*>|\[[^\[\]]*\]|[^\s<>\[\]]+)\s*\Z")


def probe(tokenizer: Any, options: Mapping[str, Any], stop_ids: Iterable[int]) -> Template:
    codec = Codec(tokenizer)
    template = Template(tokenizer, codec, options, known_channel(str(tokenizer.chat_template), codec.added))
    template = replace(template, takes_parts=not _keeps(template, USER, [QUESTION]))
    written = template.write([QUESTION, ANSWER], open_reply=False)
    if USER not in written or REPLY not in written:
        raise InputError(f"The chat template of {tokenizer.name_or_path} leaves out the user's or the model's text.")
    has_system = _keeps(template, _MARKER, [_SYSTEM, QUESTION])
    has_later_system = has_system and _keeps(template, _MARKER, [QUESTION, ANSWER, _SYSTEM, QUESTION])
    template = _with_reasoning(replace(template, has_system=has_system, has_later_system=has_later_system))

    stops = {*stop_ids, tokenizer.eos_token_id}
    known = frozenset(spelling for spelling, id_ in codec.added.items() if id_ in stops)
    last = _end_at_start(template, known, written.partition(REPLY)[2])
    earlier = _end_at_start(template, known, template.after(REPLY, [QUESTION, ANSWER, QUESTION]))
    template = replace(template, ends=Ends(last, earlier, "", known))
    with contextlib.suppress(InputError):
        return _with_tools(template)
    return replace(template, has_tools=False)


def _keeps(template: Template, marker: str, messages: Sequence[Message], *, open_reply: bool = True) -> bool:
    try:
        return marker in template.write(messages, open_reply=open_reply)
    except InputError:
        return False


def _end_at_start(template: Template, known: frozenset[str], marked: str) -> str:
    match = any_of(known | template.codec.special.keys()).match(template.channel.after_frames(marked))
    return match.group() if match else ""


def _with_reasoning(template: Template) -> Template:
    calling = _CALLING | {"reasoning_content": _MARKER}  # some templates keep only the reasoning before a call
    if _keeps(template, _MARKER, [QUESTION, THINKING], open_reply=False):
        written = template.after(USER, [QUESTION, THINKING], open_reply=False)
        before, _, after = written.partition(_MARKER)
        opening = _LAST_MARKER.search(before)
        closing = after.partition(REPLY)[0].strip()
        is_known = re.search(f"{template.channel.opening}|{TAGS.opening}", before)
        if not is_known and opening and closing:
            is_text = opening[1] not in template.codec.special
            template = replace(template, channel=Channel.between(opening[1], closing, is_text=is_text))
    elif template.channel.written == TAGS.written:
        has_field = _keeps(template, _MARKER, [QUESTION, calling], open_reply=False)
        template = replace(template, reasons_inline=not has_field)
    start = re.search(f"(?:{template.channel.opening}).*", template.after(USER, [QUESTION]), re.DOTALL)
    may_think = template.channel != TAGS or "think" in str(template.tokenizer.chat_template)
    return replace(template, may_think=may_think or bool(start), usual_start=start.group() if start else "")


def _with_tools(template: Template) -> Template:
    """A template has tools if it writes their schemas and results, and a call that reads back as it was."""
    ends = template.ends
    answered = template.after(USER, [QUESTION, _CALLING, _RESULT], _TOOLS)
    if _CALL.name in template.write([QUESTION], _TOOLS) and _MARKER in answered:
        turn = ends.split(template.turn(_CALLING, _TOOLS))[0]
        for call_format in (*FORMATS, *_json_formats(turn)):
            candidate = replace(template, call_format=call_format)
            if candidate.read("", turn, _TOOLS) == Reply("", tool_calls=(_CALL,)):
                following = ends.split(answered.partition(REPLY)[2])[1]
                end = _end_at_start(template, ends.known, call_format.after_calls(answered) or following)
                if end:
                    candidate = replace(candidate, ends=replace(ends, call=end))
                    return replace(candidate, has_parallel_calls=_has_parallel_calls(candidate))
    return replace(template, has_tools=False)


def _json_formats(turn: str) -> Iterator[CallFormat]:
    """For a family that is not listed: the markers around whatever reads as JSON."""
    for start in re.finditer(r"[\[{]", turn):
        opening = _LAST_MARKER.search(turn[: start.start()])
        with contextlib.suppress(ValueError):
            end = json.JSONDecoder().raw_decode(turn, start.start())[1]
            if opening:
                yield json_between(opening[1], turn[end:].strip())


def _has_parallel_calls(template: Template) -> bool:
    reply = Reply("", tool_calls=(_CALL, _CALL))
    try:
        turn = template.ends.split(template.turn(reply_message(reply), _TOOLS))[0]
    except InputError:
        return False
    return template.read("", turn, _TOOLS) == reply
