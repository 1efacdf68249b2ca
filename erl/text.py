"""Reading the text files that users supply, and showing text that nobody vouches for."""

import re
from pathlib import Path

from erl.errors import InputError

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def read_text(path: Path) -> str:
    """The file's text with newlines as line ends and no byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path}: {error}") from error


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that a terminal shows them and does not obey them."""
    return _CONTROL.sub(lambda match: match.group().encode("unicode_escape").decode(), text)
