"""Search by words, with bm25s."""

from __future__ import annotations

import collections
import re
import unicodedata
from pathlib import Path

import bm25s
import numpy as np
from bm25s.stopwords import STOPWORDS_EN

from erl.envs.search.passages import Passage, PassageStore, Search
from erl.system.progress import report_progress

_STOPWORDS = frozenset(STOPWORDS_EN)
_PASSAGES_PER_REPORT = 1000
_ACCENTS = re.compile("[\u0300-\u036f]")


def build_bm25(folder: Path, store: PassageStore) -> None:
    vocabulary: dict[str, int] = collections.defaultdict(lambda: len(vocabulary))
    vocabulary[""] = 0  # bm25s wants it, and cannot add it to an empty vocabulary
    documents = []
    for title, text in store:
        # The title counts twice: it says what a passage is about, where the text also mentions other things.
        documents.append([vocabulary[word] for word in _words(f"{title} {title} {text}")] or [0])
        if len(documents) % _PASSAGES_PER_REPORT == 0:
            report_progress("splitting passages into words", len(documents), len(store))
    report_progress("indexing the passages")
    index = bm25s.BM25()
    index.index(bm25s.tokenization.Tokenized(ids=documents, vocab=dict(vocabulary)), show_progress=False)
    index.save(folder, show_progress=False)


class Bm25Search(Search):
    def __init__(self, folder: Path, store: PassageStore) -> None:
        self._index = bm25s.BM25.load(folder, mmap=True, show_progress=False)
        self._store = store

    def find(self, query: str, count: int) -> list[Passage]:
        if not (words := _words(query)):
            return []
        scores = self._index.get_scores(words)
        found = np.flatnonzero(scores > 0)
        if len(found) > count:
            found = found[scores[found] >= np.partition(scores[found], -count)[-count]]
        best = found[np.argsort(-scores[found], kind="stable")[:count]]  # ties go by corpus order on every machine
        return [self._store[number] for number in best]


def _words(text: str) -> list[str]:
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", text)).casefold()
    return [word for word in re.findall(r"\w+", plain) if word not in _STOPWORDS]
