"""Between ids and *marked text*, in which a special token stands as it is spelled.

Ordinary text that spells one has `_ESCAPE` put inside the spelling, so it can neither end a turn nor open a channel.
Where text holds that character itself, it is doubled.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from erl.types import Ids

_ESCAPE = "\U00012470"  # rare, and printable, so that a template which prints a list leaves it as it is
_CONTEXT = 4  # characters before a text that may bear on how it is split
_LONGEST_SPECIAL = 64


class Codec:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.added = {token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items()}
        self.special = {token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._spellings = {id_: spelling for spelling, id_ in self.special.items()}
        self.any_special = any_of(self.special)
        self.text = functools.lru_cache(1024)(functools.partial(tokenizer.decode, skip_special_tokens=True))
        self._encode_after = functools.lru_cache(1024)(self._encode_in_context)

    def escaped(self, value: Any) -> Any:
        """With every string in it turned into marked text."""
        return _map_strings(self._escape, value)

    def unescaped(self, value: Any) -> Any:
        return _map_strings(lambda marked: re.sub(f"{_ESCAPE}({_ESCAPE}?)", r"\1", _encodable(marked)), value)

    def plain(self, marked: str) -> str:
        """Without its special tokens."""
        return self.unescaped(self.any_special.sub("", marked))

    def encode(self, marked: str) -> Ids:
        if _ESCAPE not in marked:
            return tuple(self._tokenizer.encode(marked, add_special_tokens=False, verbose=False))
        ids: list[int] = []
        for piece in self.any_special.split(marked):
            if piece in self.special:
                ids.append(self.special[piece])
            else:
                text = self.unescaped(piece)
                ids += self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return tuple(ids)

    def encode_after(self, before: str, marked: str) -> Ids:
        """The ids of `marked` where it follows `before`. Alone, some tokenizers would put a space in front of it."""
        *earlier, last = self.any_special.split(before[-_LONGEST_SPECIAL:])
        context = last[-_CONTEXT:] if last else "".join(earlier[-1:])
        return self._encode_after(context, marked)

    def decode(self, ids: Ids) -> str:
        pieces = []
        for special, run in itertools.groupby(ids, self._spellings.__contains__):
            if special:
                pieces += [self._spellings[id_] for id_ in run]
            else:
                pieces.append(self._escape(self.text(tuple(run))))
        return "".join(pieces)

    def _encode_in_context(self, before: str, marked: str) -> Ids:
        head = self.encode(before)
        both = self.encode(before + marked)
        return both[len(head) :] if both[: len(head)] == head else self.encode(marked)

    def _escape(self, text: str) -> str:
        return as_text(self.any_special, _encodable(text).replace(_ESCAPE, _ESCAPE * 2))


def as_text(markers: re.Pattern[str], marked: Any) -> Any:
    """With an escape inside each of the markers, which hides it from a template and from a reader of replies."""
    return _map_strings(functools.partial(markers.sub, lambda match: match[0][0] + _ESCAPE + match[0][1:]), marked)


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _encodable(text: str) -> str:
    """Without lone surrogates, which tokenizers and files refuse."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def _map_strings(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(change, key): _map_strings(change, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(change, each) for each in value]
    return value
