"""The settings under `env.options`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from erl.config.fields import setting


@dataclass(frozen=True)
class HotpotOptions:
    search: Literal["bm25", "dense"] = setting("bm25", "Match words, or meaning. `dense` needs the `dense` extra.")
    corpus: str | None = setting(None, "A file of passages to search; null pools the paragraphs of the task files.")
    passages: int = setting(5, "Passages that a search returns.", at_least=1, at_most=100)
    passage_words: int = setting(200, "A longer passage is shown up to this many words.", at_least=1)
    encoder: str = setting("intfloat/e5-base-v2", "The E5 model of dense search: a hub id or a folder.")
    probes: int = setting(128, "Clusters that dense search reads, in a corpus of over 200,000 passages.", at_least=1)
    url: str | None = setting(None, "A Search-R1 `/retrieve` server, to use in place of `search` and `corpus`.")
    timeout: float = setting(30.0, "Seconds to wait for that server.", above=0)
    retries: int = setting(4, "Further tries of a failed call to it.", at_least=0)
    actions: Literal["text", "tools"] = setting("text", "Search by a line `search: words`, or by native tool call.")
    system: str | None = setting(None, "A system prompt to use in place of the built-in one.")
