"""Stop strings. Samplers stop at ids only, so a reply is sampled whole and then cut."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import replace

from erl.chat.chat import Chat
from erl.types import Completion, Stop


def cut_at_stop(chat: Chat, completion: Completion, stops: Sequence[str]) -> tuple[Completion, str]:
    """The completion up to the token that completes the first stop string, and its text from that string on."""

    def text_from_stop(tokens: int) -> str:
        text = chat.tokenizer.decode(completion.ids[:tokens], skip_special_tokens=True)
        starts = [text.index(stop) for stop in stops if stop in text]
        return text[min(starts) :] if starts else ""

    sampled = len(completion.ids)
    if not stops or not text_from_stop(sampled):
        return completion, ""
    kept = bisect.bisect_left(range(sampled), True, key=lambda tokens: bool(text_from_stop(tokens)))
    cut = replace(completion, ids=completion.ids[:kept], logprobs=completion.logprobs[:kept], stop=Stop.EOS)
    return cut, text_from_stop(kept)


def without_ending(text: str, ending: str) -> str:
    """A reply's text may have been stripped, and some of the ending with it."""
    for form in (ending, ending.rstrip(), ending.strip()):
        if text.endswith(form):
            return text.removesuffix(form)
    return text
