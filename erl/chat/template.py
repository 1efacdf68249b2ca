"""A chat template, with what is known of its ways: messages in, marked text out, and back."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jinja2

from erl.chat import messages as fitting
from erl.chat.call_formats import FORMATS, HERMES, CallFormat, Tools, json_between
from erl.chat.channels import TAGS, Channel, known_channel
from erl.chat.codec import Codec, any_of, as_text
from erl.chat.messages import reply_message
from erl.envs.replies import with_thought_opened
from erl.errors import InputError
from erl.types import Cut, Message, Reply, ToolCall

USER = "ErlUserMarker"
REPLY = "ErlReplyMarker"
QUESTION = Message(role="user", content=USER)
ANSWER = Message(role="assistant", content=REPLY)
_LONGEST_OPENING = 200  # characters of a thought that a prompt may hold
_THINK_TAGS = re.compile("</?think>")

# Tools for a template that has none, in Jinja, so that a server can use the very same template. This rewrites
# `messages` into plain turns, with calls in Qwen's format, before the model's own template reads them.
_PLAIN_TOOLS = r"""
{%- set erl = namespace(turns=[], messages=[], text='', after_result=false) %}
{%- for each in messages %}
    {%- set given = each.content or '' %}
    {%- set erl.text = given if given is string else given | map(attribute='text') | join('\n') %}
    {%- for call in each.tool_calls or [] %}
        {%- set written = {'name': call.function.name, 'arguments': call.function.arguments} | tojson %}
        {%- set erl.text = erl.text ~ ('\n' if erl.text else '') ~ '<tool_call>\n' ~ written ~ '\n</tool_call>' %}
    {%- endfor %}
    {%- if each.role == 'tool' %}
        {%- set erl.text = '<tool_response>\n' ~ erl.text ~ '\n</tool_response>' %}
    {%- endif %}
    {%- set role = 'user' if each.role == 'tool' else each.role %}
    {%- if erl.after_result and role == 'user' %}
        {%- set erl.text = erl.turns[-1].content ~ '\n' ~ erl.text %}
        {%- set erl.turns = erl.turns[:-1] %}
    {%- endif %}
    {%- set kept = dict(each.items() | rejectattr(0, 'eq', 'tool_calls')) %}
    {%- set erl.turns = erl.turns + [dict(kept, role=role, content=erl.text)] %}
    {%- set erl.after_result = each.role == 'tool' %}
{%- endfor %}
{%- if tools %}
    {%- set erl.text = 'You may call these tools:\n<tools>\n' ~ tools | map('tojson') | join('\n') ~ '\n</tools>\n\n'
        ~ 'To call one, reply with its name and arguments as JSON:\n'
        ~ '<tool_call>\n{"name": <tool-name>, "arguments": <arguments-object>}\n</tool_call>' %}
    {%- set first = erl.turns[0] %}
    {%- if first.role == 'system' %}
        {%- set erl.turns = [dict(first, content=first.content ~ '\n\n' ~ erl.text)] + erl.turns[1:] %}
    {%- elif HAS_SYSTEM %}
        {%- set erl.turns = [{'role': 'system', 'content': erl.text}] + erl.turns %}
    {%- else %}
        {%- set erl.turns = [dict(first, content=erl.text ~ '\n\n' ~ first.content)] + erl.turns[1:] %}
    {%- endif %}
{%- endif %}
{%- for each in erl.turns %}
    {%- set parts = [{'type': 'text', 'text': each.content}] %}
    {%- set erl.messages = erl.messages + [dict(each, content=parts) if TAKES_PARTS else each] %}
{%- endfor %}
{%- set messages = erl.messages %}
{%- set tools = none %}
"""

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
_THINKING = reply_message(Reply(REPLY, _MARKER))
_LAST_MARKER = re.compile(r"(<[^<>]*>|\[[^\[\]]*\]|[^\s<>\[\]]+)\s*\Z")


@dataclass(frozen=True)
class Ends:
    """The tokens that end a reply, as they are spelled. Empty where the template has none."""

    last: str = ""  # the chat's last reply
    earlier: str = ""  # one that the user answers
    call: str = ""  # one that calls tools
    known: frozenset[str] = frozenset()  # those at which the checkpoint stops

    @property
    def spellings(self) -> frozenset[str]:
        return self.known | {self.last, self.earlier, self.call} - {""}

    def split(self, marked: str) -> tuple[str, str]:
        """What stands before the first of them, and the rest."""
        match = any_of(self.spellings).search(marked)
        return (marked[: match.start()], marked[match.start() :]) if match else (marked, "")


@dataclass(frozen=True)
class Template:
    tokenizer: Any
    codec: Codec
    options: Mapping[str, Any]
    channel: Channel = TAGS
    ends: Ends = Ends()
    call_format: CallFormat = HERMES
    has_tools: bool = True  # it writes schemas, calls and results, and we can read its calls
    has_parallel_calls: bool = True
    reasons_inline: bool = False  # in <think> tags in a message's content, for want of a field
    has_system: bool = True
    has_later_system: bool = True
    takes_parts: bool = False  # and no strings, as content
    may_think: bool = True  # its source holds the markers of a thought, so a prompt may open one
    usual_start: str = ""  # what the prompt of a plain chat holds of the reply's thought

    @functools.cached_property
    def with_plain_tools(self) -> str:
        """A template that writes schemas, calls and results as text, and any other chat as the model's own does."""
        preamble = _PLAIN_TOOLS.replace("HAS_SYSTEM", str(self.has_system))
        return preamble.replace("TAKES_PARTS", str(self.takes_parts)) + self.tokenizer.get_chat_template()

    def write(self, messages: Sequence[Message], tools: Tools = (), *, open_reply: bool = True) -> str:
        messages = [message for message in messages if message["role"] != "system" or message["content"]]
        messages = fitting.with_linked_calls(messages)
        if not self.has_later_system:
            messages = fitting.with_system_as_user(messages, start=1 if self.has_system else 0)
        options = dict(self.options)
        if tools:
            options["tools"] = self.codec.escaped(tools)
        if not self.has_tools and uses_tools(messages, tools):
            options["chat_template"] = self.with_plain_tools
        fitted = [self._fitted(message) for message in messages]
        try:
            return self.tokenizer.apply_chat_template(
                fitted, tokenize=False, add_generation_prompt=open_reply, **options
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"The chat template of {self.tokenizer.name_or_path} fails: {error}") from error

    def after(self, marker: str, messages: Sequence[Message], tools: Tools = (), *, open_reply: bool = True) -> str:
        """What is written after `marker`, which one of the messages holds."""
        return self.write(messages, tools, open_reply=open_reply).partition(marker)[2]

    def turn(self, reply: Message, tools: Tools = ()) -> str:
        """A chat's last reply as it is written, from its header on: the thought is all there, and so is the end."""
        opened = self.after(USER, [QUESTION], tools)
        header = opened.removesuffix(self.thought_start(opened))
        written = self.after(USER, [QUESTION, reply], tools, open_reply=False)
        if not written.startswith(header):  # a reply is opened in one way, and written in another
            opened = self.after(USER, [QUESTION, ANSWER], tools, open_reply=False).partition(REPLY)[0]
            header = opened.removesuffix(self.thought_start(opened))
        return written.removeprefix(header)

    def example_call(self) -> str:
        """A reply that calls a tool, with its header."""
        return self.after(USER, [QUESTION, _CALLING], _TOOLS, open_reply=False)

    def demonstrated_turn(self, reply: Message, tools: Tools) -> str:
        """The reply between its header and its end, with its reasoning even if the template keeps none."""
        spelled = any_of(self.ends.spellings).search(repr(self.codec.escaped(reply)))  # an end that is no special token
        if spelled:
            raise InputError(f"A reply holds {spelled.group()}, at which this model stops. Take it out of the reply.")
        turn, rest = self.ends.split(self.turn(reply, tools))
        if not rest:
            turn = turn.rstrip()
        reasoning = self.codec.escaped(fitting.with_reasoning_apart(reply).get("reasoning_content", "").strip())
        if not reasoning or self.channel.split(with_thought_opened(turn)).reasoning:
            return turn
        opening, closing = self.channel.written
        return f"{opening}{reasoning}{closing}{self.without_empty_thought(turn)}"

    def after_prompt(self, prompt: str, turn: str) -> tuple[str, str]:
        """The prompt and what the model adds to it, where the prompt may already hold the start of a thought."""
        channel = self.channel
        start = self.thought_start(prompt)
        if turn.startswith(start):
            return prompt, turn.removeprefix(start)
        if channel.split(start).unfinished:
            if re.search(channel.closing, turn):
                return prompt, re.sub(rf"\A\s*(?:{channel.opening})\s*", "", turn)
            return prompt, channel.written[1] + turn
        if channel.split(turn).reasoning:  # the prompt turns thinking off, but this reply is for when it is on
            return prompt.removesuffix(start), turn
        return prompt, self.without_empty_thought(turn)

    def thought_start(self, prompt: str) -> str:
        """What the end of a prompt holds of the reply's thought: its opening, an empty one, or nothing."""
        if self.usual_start and prompt.endswith(self.usual_start):
            return self.usual_start
        match = re.search(rf"{self.channel.empty_thought}\Z", prompt[-_LONGEST_OPENING:])
        return match.group() if match else ""

    def read(self, prompt: str, marked: str, tools: Tools, *, cut: bool = False) -> Reply:
        """The reply that `marked` gives after a prompt, of which the end is enough."""
        thought = self.channel.split(self._with_opening(prompt, marked))
        reasoning = self._plain(thought.reasoning)
        if thought.unfinished and cut:
            return Reply("", reasoning, cut=Cut.THOUGHT)
        text, calls = self.call_format.split(thought.text, tools, cut=cut) if tools else (thought.text, [])
        unescaped = self.codec.unescaped
        tool_calls = tuple(ToolCall(unescaped(call.name), unescaped(call.arguments)) for call in calls)
        return Reply(self._plain(text), reasoning, tool_calls, Cut.TEXT if cut else None)

    def _with_opening(self, prompt: str, marked: str) -> str:
        """With the opening of its thought, which the prompt may hold, and which a thinking model may leave out."""
        start = self.thought_start(prompt)
        if start or not self.may_think or self.channel is not TAGS:
            return start + marked if self.channel.split(start).unfinished else marked
        before_calls = re.split(self.call_format.opening, marked, maxsplit=1)[0]
        return with_thought_opened(before_calls) + marked.removeprefix(before_calls)

    def without_empty_thought(self, turn: str) -> str:
        return re.sub(rf"\A\s*{self.channel.empty_thought}", "", turn)

    def _plain(self, marked: str) -> str:
        return self.codec.plain(self.channel.unframed(marked)).strip()

    def _fitted(self, message: Message) -> dict[str, Any]:
        if len(message.get("tool_calls", ())) > 1 and not self.has_parallel_calls:
            name = self.tokenizer.name_or_path
            raise InputError(f"The chat template of {name} takes one tool call in a reply. Give each its own reply.")
        fitted = self._fitted_reply(message) if message["role"] == "assistant" else self.codec.escaped(message)
        if self.takes_parts:
            fitted["content"] = [{"type": "text", "text": fitted["content"]}]
        return fitted

    def _fitted_reply(self, reply: Message) -> dict[str, Any]:
        """Tags in its text and its calls are hidden, since many templates cut a reply at any that they find."""
        if not self.reasons_inline:
            return as_text(_THINK_TAGS, self.codec.escaped(fitting.with_reasoning_apart(reply)))
        thought, text = fitting.inline_reasoning(reply)
        fitted = as_text(_THINK_TAGS, self.codec.escaped(dict(reply, content=text)))
        fitted.pop("reasoning_content", None)
        thought = self.codec.escaped(thought)
        for tag in self.codec.special.keys() & {"<think>", "</think>"}:
            thought = thought.replace(self.codec.escaped(tag), tag)
        return fitted | {"content": thought + fitted["content"]}


def uses_tools(messages: Sequence[Message], tools: Tools) -> bool:
    return bool(tools) or any(message["role"] == "tool" or message.get("tool_calls") for message in messages)


def trial_chat(*, with_tools: bool, with_thoughts: bool) -> tuple[list[Message], Tools, list[tuple[Reply, Message]]]:
    """A chat with each kind of turn that a template may rewrite: its opening, its tools, and replies with answers."""
    thought = _MARKER if with_thoughts else ""
    turns = [(Reply(REPLY, thought), QUESTION)] * 2
    if with_tools:
        result = Message(role="tool", name=_CALL.name, content=_MARKER)
        turns = [(Reply("", thought, (_CALL,)), result), (Reply(REPLY, thought, (_CALL,)), result), *turns]
    return [_SYSTEM, QUESTION], _TOOLS if with_tools else (), turns


def probe(tokenizer: Any, options: Mapping[str, Any], stop_ids: Iterable[int]) -> Template:
    """Finds out a template's ways by having it write small chats, so that no model is known by its name."""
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
    if _keeps(template, _MARKER, [QUESTION, _THINKING], open_reply=False):
        written = template.after(USER, [QUESTION, _THINKING], open_reply=False)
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
