"""HotpotQA's questions and paragraphs, in the layouts in which they are published, and the corpus to search."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from erl.envs.answers import gold_answers, nested
from erl.envs.hotpotqa.env import ENVS, HotpotOptions
from erl.envs.protocol import Env
from erl.envs.search.index import Corpus
from erl.envs.search.passages import Passage, Search, make_passage, read_corpus
from erl.envs.suite import Split, Suite
from erl.errors import InputError, require_extra, warn_once
from erl.system.addresses import check_url
from erl.system.progress import report_progress
from erl.tasks.downloads import DOWNLOADED, default_folder
from erl.tasks.files import Row, as_row, matching_files
from erl.tasks.hub import local_path
from erl.types import Task

_opening = threading.Lock()


class HotpotSuite(Suite[HotpotOptions]):
    options_type = HotpotOptions
    columns = ("question", "query")
    run_in = "thread"
    _search: Search | None = None

    def check(self) -> None:
        options = self.options
        key = f"{self.key}.options"
        if options.url is not None:
            check_url(options.url, f"{key}.url", "http://HOST:PORT/retrieve")
            if options.corpus is not None:
                raise InputError(f"The server at {key}.url has its own corpus: drop {key}.corpus.")
        elif options.search == "dense":
            require_extra("faiss", "dense", f"{key}.search=dense")
        if options.corpus is not None:
            matching_files(local_path(options.corpus))

    def path(self, split: Split) -> Path | None:
        """The downloaded file stands in for a missing one, but a user's training file is not paired with it."""
        given = super().path(split)
        return given if given or self.source.train else default_folder("hotpotqa") / DOWNLOADED[split]

    def tasks(self, split: Split) -> list[Task]:
        if (path := self.path(split)) is None:
            return []
        if super().path(split) is None and not path.exists():
            raise InputError(
                f"HotpotQA is not in {path.parent}. Run `erl-data download hotpotqa`, or set {self.key}.{split}."
            )
        pooled = self.options.corpus is None and self.options.url is None
        tasks: dict[str, Task] = {}
        bare = 0
        for row in self.rows(path):
            data = as_row(_question_data(row), row.where)
            name = str(row.find("_id", "id") or f"{split}-{row.number}")
            name = f"{name}#{row.number}" if name in tasks else name
            tasks[name] = Task(name, self.name, data, str(row.find("type") or ""))
            if pooled and not _paragraphs(row):
                bare += 1
            report_progress("reading the questions", len(tasks))
        if bare:
            warn_once(
                f"{bare} of the {len(tasks)} questions in {path} come without paragraphs, so a search may find nothing "
                f"on them. Set {self.key}.options.corpus or {self.key}.options.url."
            )
        return list(tasks.values())

    def rows(self, path: Path) -> Iterator[Row]:
        for row in super().rows(path):
            metadata = row.values.get("metadata")
            if isinstance(metadata, dict):  # FlashRAG
                row = Row(metadata | row.values, row.where, row.number)
            yield row

    def identity(self, data: Mapping[str, Any]) -> Any:
        return " ".join(data["question"].casefold().split())

    def prepare(self, tasks: Sequence[Task]) -> None:
        report_progress("opening the search index")
        self.search()

    def make(self) -> Env:
        return ENVS[self.options.actions](self.search(), self.options, self.source.max_turns)

    def close(self) -> None:
        self._search = None

    def search(self) -> Search:
        with _opening:
            if self._search is None:
                self._search = self._open_search()
            return self._search

    def corpus(self) -> Corpus | None:
        """What is searched, or None where there are no passages here. It is the same whichever split is played."""
        if self.options.url is not None:
            return None
        read_as = f"-{quote(self.source.encoding, safe='')}" if self.source.encoding else ""  # gets an index of its own
        if self.options.corpus is not None:
            path = local_path(self.options.corpus)
            return Corpus(f"corpus{read_as}", matching_files(path), lambda: read_corpus(path, self.encoding))
        files = []
        for split in ("train", "eval"):
            named = self.path(split)
            if named is not None and (super().path(split) or named.exists()):
                files += matching_files(named)
        if next(self._pooled_paragraphs(files), None) is None:
            return None
        return Corpus(f"pooled{read_as}", files, lambda: self._pooled_paragraphs(files))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_search": None}  # a worker maps the index itself

    def _pooled_paragraphs(self, files: Sequence[Path]) -> Iterator[Passage]:
        """Each distinct paragraph of the files."""
        seen = set()
        for file in files:
            for row in self.rows(file):
                for title, text in _paragraphs(row):
                    passage = make_passage(title, text)
                    # Copies of the data differ in the spaces between sentences.
                    digest = hashlib.blake2b("\t".join(passage).replace(" ", "").encode(), digest_size=12).digest()
                    if digest not in seen:
                        seen.add(digest)
                        yield passage

    def _open_search(self) -> Search:
        options = self.options
        if options.url is not None:
            from erl.envs.search.server import ServerSearch

            server = ServerSearch(options.url, options.timeout, options.retries)
            server.check()
            return server
        if (corpus := self.corpus()) is None:
            return _NothingToSearch()
        return corpus.dense(options.encoder, options.probes) if options.search == "dense" else corpus.bm25()


class _NothingToSearch(Search):
    def find(self, query: str, count: int) -> list[Passage]:
        return []


def _question_data(row: Row) -> dict[str, Any]:
    """What an attempt needs. The paragraphs stay on disk."""
    question = row.need("question", "query")
    if not isinstance(question, str):
        raise InputError(f"{row.where}: the question must be text, not {question!r:.60}.")
    return {"question": question.strip(), "answers": gold_answers(row), "supporting_facts": _supporting_titles(row)}


def _paragraphs(row: Row) -> list[Sequence[Any]]:
    """(title, text or sentences) for each paragraph of the row."""
    context = nested(row.find("context")) or []
    if isinstance(context, dict):  # Hugging Face: a list for each field
        titles = context.get("title")
        texts = context.get("sentences", context.get("content"))
        if isinstance(titles, list) and isinstance(texts, list) and len(titles) == len(texts):
            return list(zip(titles, texts, strict=True))
    elif isinstance(context, list):
        pairs: list[Any] = [
            [item.get("title"), item.get("sentences", item.get("text"))] if isinstance(item, dict) else item
            for item in context
        ]
        if all(isinstance(pair, list) and len(pair) == 2 and isinstance(pair[1], list | str) for pair in pairs):
            return pairs
    elif isinstance(context, str) and not context.startswith(("[", "{")):
        return [(row.find("title") or "", context)]
    raise InputError(f"{row.where}: context must be a JSON list of [title, sentences] pairs, not {context!r:.60}.")


def _supporting_titles(row: Row) -> list[str]:
    facts = nested(row.find("supporting_facts")) or []
    listed = facts.get("title") if isinstance(facts, dict) else facts
    if isinstance(listed, list):
        titles = [fact.get("title") if isinstance(fact, dict) else fact for fact in listed]
        titles = [title[0] if isinstance(title, list) and title else title for title in titles]
        if all(isinstance(title, str) for title in titles):
            return list(dict.fromkeys(map(str, titles)))
    raise InputError(f"{row.where}: supporting_facts must be a list of [title, sentence] pairs, not {facts!r:.60}.")
