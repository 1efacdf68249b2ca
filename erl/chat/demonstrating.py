"""The text that a model would have to sample, after the prompt that it is served, to give a certain reply."""

from __future__ import annotations

import re

from erl.chat.call_formats import Tools
from erl.chat.codec import any_of
from erl.chat.messages import with_reasoning_apart
from erl.chat.probing import Ends
from erl.chat.template import Template
from erl.envs.replies import with_thought_opened
from erl.errors import InputError
from erl.types import Message


def written_turn(template: Template, ends: Ends, reply: Message, tools: Tools) -> str:
    """The reply between its header and its end, with its reasoning even if the template keeps none."""
    if spelled := any_of(ends.spellings).search(repr(template.codec.escaped(reply))):  # an end that is no special token
        raise InputError(f"A reply holds {spelled.group()}, at which this model stops. Take it out of the reply.")
    turn, rest = ends.split(template.turn(reply, tools))
    if not rest:
        turn = turn.rstrip()
    reasoning = template.codec.escaped(with_reasoning_apart(reply).get("reasoning_content", "").strip())
    if not reasoning or template.channel.split(with_thought_opened(turn)).reasoning:
        return turn
    opening, closing = template.channel.written
    return f"{opening}{reasoning}{closing}{_without_empty_thought(template, turn)}"


def after_prompt(template: Template, prompt: str, turn: str) -> tuple[str, str]:
    """The prompt and what the model adds to it, where the prompt may already hold the start of a thought."""
    channel = template.channel
    start = template.thought_start(prompt)
    if turn.startswith(start):
        return prompt, turn.removeprefix(start)
    if channel.split(start).unfinished:
        if re.search(channel.closing, turn):
            return prompt, re.sub(rf"\A\s*(?:{channel.opening})\s*", "", turn)
        return prompt, channel.written[1] + turn
    if channel.split(turn).reasoning:  # the prompt turns thinking off, but this reply is for when it is on
        return prompt.removesuffix(start), turn
    return prompt, _without_empty_thought(template, turn)


def _without_empty_thought(template: Template, turn: str) -> str:
    return re.sub(rf"\A\s*{template.channel.empty_thought}", "", turn)
