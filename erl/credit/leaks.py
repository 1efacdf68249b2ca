"""Whether a text gives away a task's answer."""

import re
from collections.abc import Iterable


def holds_answer(text: str, answers: Iterable[str]) -> bool:
    """Whether the words of any answer occur in the text, whole and in order. Yes and no give nothing away."""
    phrases = [phrase for phrase in map(_words, answers) if phrase not in ("", "yes", "no")]
    padded = f" {_words(text)} " if phrases else ""
    return any(f" {phrase} " in padded for phrase in phrases)


def _words(text: str) -> str:
    return " ".join(word for word in re.findall(r"\w+", text.casefold()) if word not in ("a", "an", "the"))
