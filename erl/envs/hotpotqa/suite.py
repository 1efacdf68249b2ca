"""HotpotQA: search a corpus over several turns, then answer."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from erl.envs.hotpotqa.env import ENVS
from erl.envs.hotpotqa.files import paragraphs, pooled_paragraphs, question_data, question_rows
from erl.envs.hotpotqa.options import HotpotOptions
from erl.envs.protocol import Env
from erl.envs.search.index import Corpus
from erl.envs.search.passages import Passage, Search, read_corpus
from erl.envs.suite import Split, Suite
from erl.errors import InputError, require_extra, warn_once
from erl.system.addresses import check_url
from erl.system.files import cache_folder
from erl.system.progress import report_progress
from erl.tasks.downloads import DOWNLOADED
from erl.tasks.files import as_row, matching_files
from erl.tasks.hub import local_path
from erl.types import Task

_opening = threading.Lock()


class HotpotSuite(Suite[HotpotOptions]):
    options_type = HotpotOptions
    run_in = "thread"
    _search: Search | None = None

    def read_options(self) -> HotpotOptions:
        options: HotpotOptions = super().read_options()
        key = f"{self.key}.options"
        if options.url is not None:
            check_url(options.url, f"{key}.url", "http://HOST:PORT/retrieve")
            if options.corpus is not None:
                raise InputError(f"The server at {key}.url has its own corpus: drop {key}.corpus.")
        elif options.search == "dense":
            require_extra("faiss", "dense", f"{key}.search=dense")
        if options.corpus is not None:
            matching_files(local_path(options.corpus))
        return options

    def path(self, split: Split) -> Path | None:
        """The downloaded file stands in for a missing one, but a user's training file is not paired with it."""
        given = super().path(split)
        return given if given or self.source.train else cache_folder() / "hotpotqa" / DOWNLOADED[split]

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
        for row in question_rows(path, self.encoding):
            data = as_row(question_data(row), row.where)
            name = str(row.find("_id", "id") or f"{split}-{row.number}")
            name = f"{name}#{row.number}" if name in tasks else name
            tasks[name] = Task(name, self.name, data, str(row.find("type") or ""))
            if pooled and not paragraphs(row):
                bare += 1
            report_progress("reading the questions", len(tasks))
        if bare:
            warn_once(
                f"{bare} of the {len(tasks)} questions in {path} come without paragraphs, so a search may find nothing "
                f"on them. Set {self.key}.options.corpus or {self.key}.options.url."
            )
        return list(tasks.values())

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
        if next(pooled_paragraphs(files, self.encoding), None) is None:
            return None
        return Corpus(f"pooled{read_as}", files, lambda: pooled_paragraphs(files, self.encoding))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_search": None}  # a worker maps the index itself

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
