"""Indexes in the cache: built once for the content of their files, then mapped into memory."""

from __future__ import annotations

import functools
import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from erl.envs.search.passages import Passage, PassageStore, Search
from erl.errors import InputError
from erl.system.files import build_once, cache_folder
from erl.system.progress import report_progress

log = logging.getLogger(__name__)

FORMAT = 1  # part of each folder's name: raise it when files, tokenising or encoding change


class Corpus:
    """The passages that `read` yields from `files`. `kind` tells apart two ways to read the same files."""

    def __init__(self, kind: str, files: Sequence[Path], read: Callable[[], Iterable[Passage]]) -> None:
        digest = hashlib.sha256(b"".join(map(_digest, files))).hexdigest()[:20]
        self.folder = cache_folder() / "indexes" / f"v{FORMAT}-{kind}-{digest}"
        origin = ", ".join(map(str, files))
        self.store = PassageStore(self._part("passages", lambda folder: PassageStore.write(folder, read(), origin)))

    def bm25(self) -> Search:
        from erl.envs.search.bm25 import Bm25Search, build_bm25

        return Bm25Search(self._index("bm25", lambda folder: build_bm25(folder, self.store)), self.store)

    def dense(self, encoder: str, probes: int) -> Search:
        from erl.envs.search.dense import DenseSearch, build_dense

        weights = sorted(Path(encoder).glob("*.safetensors"))  # a local encoder may be trained again in place
        identity = b"".join(map(_digest, weights)) or os.fsencode(encoder)
        name = f"dense-{hashlib.sha256(identity).hexdigest()[:12]}"
        folder = self._index(name, lambda folder: build_dense(folder, self.store, encoder))
        return DenseSearch(folder, self.store, encoder, probes)

    def _index(self, name: str, build: Callable[[Path], None]) -> Path:
        if not (self.folder / name).exists():
            log.info(f"Indexing {len(self.store):,} passages, once, in {self.folder / name}")
        return self._part(name, build)

    def _part(self, name: str, build: Callable[[Path], None]) -> Path:
        try:
            return build_once(self.folder / name, build)
        except OSError as error:
            raise InputError(
                f"Cannot write the search index in {self.folder}: {error.strerror}. Set ERL_CACHE to another folder."
            ) from error


def _digest(path: Path) -> bytes:
    try:
        status = path.stat()
        return _content_digest(path, status.st_size, status.st_mtime_ns)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error


@functools.cache
def _content_digest(path: Path, size: int, changed: int) -> bytes:
    report_progress(f"looking for an index of {path.name}")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
