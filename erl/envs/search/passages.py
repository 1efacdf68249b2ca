"""Passages: how corpora spell them, and a store that every process of a node maps into memory."""

from __future__ import annotations

import array
import mmap
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from erl.errors import InputError
from erl.system.text import NamedEncoding
from erl.tasks.files import Row, stream_rows

MAX_CORPUS_BYTES = 64 << 30
MAX_CORPUS_PASSAGES = 50_000_000
_TEXT_COLUMNS = ("text", "contents", "passage", "sentences")


class Passage(NamedTuple):
    title: str
    text: str


class Search:
    """Safe to call from many threads."""

    def find(self, query: str, count: int) -> list[Passage]:
        """Up to `count` passages, best first."""
        raise NotImplementedError


def tidy(text: str) -> str:
    """One line that UTF-8 can hold."""
    return " ".join(text.encode(errors="replace").decode().split())


def make_passage(title: object, text: object) -> Passage:
    """`text` is a string or a list of sentences."""
    return Passage(tidy(str(title)), tidy(" ".join(map(str, text)) if isinstance(text, list) else str(text)))


def row_passage(row: Row) -> Passage:
    """From `title` and `text`, or from Search-R1's `contents`, whose first line is the title."""
    title = row.find("title")
    text = row.find("text", "passage", "sentences")
    contents = row.find("contents") if text is None else None
    if isinstance(contents, str):
        text = contents
        if "\n" in contents:
            first_line, _, text = contents.partition("\n")
            title = re.sub(r'^"(.*)"$', r"\1", first_line)
    if text is None and not set(_TEXT_COLUMNS) & row.values.keys():  # real dumps hold a few empty pages
        row.need(*_TEXT_COLUMNS)
    return make_passage("" if title is None else title, "" if text is None else text)


def read_corpus(path: Path, encoding: NamedEncoding | None = None) -> Iterator[Passage]:
    rows = stream_rows(path, _TEXT_COLUMNS, encoding, max_bytes=MAX_CORPUS_BYTES, max_rows=MAX_CORPUS_PASSAGES)
    return map(row_passage, rows)


class PassageStore:
    """passages.tsv holds a title, a tab and a text on each line; offsets.bin the lines' starts, as 64-bit numbers."""

    def __init__(self, folder: Path) -> None:
        self._lines = _mapped(folder / "passages.tsv")
        self._offsets = memoryview(_mapped(folder / "offsets.bin")).cast("Q")

    @staticmethod
    def write(folder: Path, passages: Iterable[Passage], origin: str) -> None:
        offsets = array.array("Q", [0])
        with (folder / "passages.tsv").open("wb") as file:
            for title, text in passages:
                if text:
                    offsets.append(offsets[-1] + file.write(f"{title}\t{text}\n".encode()))
        if len(offsets) == 1:
            raise InputError(f"{origin}: there is no passage with any text to search.")
        (folder / "offsets.bin").write_bytes(offsets.tobytes())

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, number: int) -> Passage:
        title, _, text = self._lines[self._offsets[number] : self._offsets[number + 1] - 1].decode().partition("\t")
        return Passage(title, text)

    def __iter__(self) -> Iterator[Passage]:
        return (self[number] for number in range(len(self)))


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
