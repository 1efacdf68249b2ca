"""How the families of models fence their reasoning."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass

from erl.envs.replies import Thought, split_thought

NEVER = "(?!)"


@dataclass(frozen=True)
class Channel:
    sign: str  # by which the family's template is known
    opening: str  # a pattern, as `closing` and `frame` are
    closing: str
    written: tuple[str, str]  # what stands before and after a thought that the template does not write itself
    frame: str = NEVER  # the headers and ends of a reply's parts
    is_text: bool = False  # its markers are no special tokens, so they count only at a reply's start

    @classmethod
    def between(cls, opening: str, closing: str, *, is_text: bool = False) -> Channel:
        return cls(opening, re.escape(opening), re.escape(closing), (opening, closing), is_text=is_text)

    def split(self, marked: str) -> Thought:
        """The family's own thoughts, wherever they stand, and one in <think> tags, as any model may begin."""
        if self.is_text:
            return split_thought(marked, self.opening, self.closing)
        pattern = re.compile(rf"(?:{self.opening})(?P<thought>.*?)(?:(?P<closing>{self.closing})|\Z)", re.DOTALL)
        own = list(pattern.finditer(marked))
        tagged = split_thought(pattern.sub("", marked))
        thoughts = [*(match["thought"].strip() for match in own), tagged.reasoning]
        unfinished = tagged.unfinished or any(match["closing"] is None for match in own)
        return Thought("\n".join(filter(None, thoughts)), tagged.text, unfinished)

    def unframed(self, marked: str) -> str:
        return re.sub(self.frame, "", marked)

    def after_frames(self, marked: str) -> str:
        return re.sub(rf"\A(?:{self.frame}|\s)*", "", marked)

    @property
    def empty_thought(self) -> str:
        """A pattern for a thought with nothing in it, or for one of its two markers."""
        return rf"(?:(?:{self.opening})\s*(?:(?:{self.closing})\s*)?|(?:{self.closing})\s*)"


TAGS = Channel("<think>", "<think>", "</think>", ("<think>\n", "\n</think>\n\n"), is_text=True)
_FAMILIES = (
    Channel(  # gpt-oss
        "<|channel|>",
        r"<\|channel\|>analysis(?! to=functions)[^<]*<\|message\|>",
        r"<\|end\|>",
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        r"\A ?to=[^<]*|<\|(?:start|channel|constrain)\|>[^<]*|<\|(?:message|end)\|>",
    ),
    Channel(  # Muse
        "to=self<|message|>",
        r" ?to=self<\|message\|>",
        r"<\|eom\|>",
        (" to=self<|message|>", "<|eom|><|start|>assistant"),
        r"\A ?to=[^<]*|<\|start\|>[^<]*|<\|(?:message|eom)\|>",
    ),
    Channel(  # Inkling
        "<|content_thinking|>",
        r"<\|content_thinking\|>",
        r"<\|end_message\|>",
        ("<|content_thinking|>", "<|end_message|><|message_model|>"),
        r"<\|message_model\|>[^<]*|<\|(?:content_text|end_message)\|>",
    ),
    Channel(  # Cohere
        "<|START_RESPONSE|>",
        r"<\|START_THINKING\|>",
        r"<\|END_THINKING\|>",
        TAGS.written,
        r"<\|(?:START|END)_RESPONSE\|>",
    ),
    Channel("<|channel>", r"<\|channel>(?:thought)?", r"<channel\|>", ("<|channel>thought\n", "\n<channel|>")),  # Gemma
    Channel.between("[THINK]", "[/THINK]"),  # Mistral
)


def known_channel(source: str, tokens: Collection[str]) -> Channel:
    """For a template with this source. A model may think in tokens that its template never writes."""
    for channel in _FAMILIES:
        if channel.sign in source or (channel.frame == NEVER and channel.sign in tokens):
            return channel
    return TAGS
