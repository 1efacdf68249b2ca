"""Search by meaning, with an E5 encoder and FAISS."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import faiss
import numpy as np
import torch
import transformers

from erl.envs.search.passages import Passage, PassageStore, Search
from erl.errors import InputError
from erl.system.progress import report_progress

log = logging.getLogger(__name__)

EXACT_UP_TO = 200_000  # passages; a larger corpus is clustered, so that a query reads a part of it
_MAX_TOKENS = 256
_CHUNK = 2048
_BATCH = 32
_PARALLEL_QUERIES = 4  # hundreds of attempts search at once, and each query starts threads of its own


class Encoder:
    """Unit vectors by E5's recipe: the mean of the last hidden states."""

    def __init__(self, name: str, *, use_gpu: bool) -> None:
        report_progress("loading the search encoder")
        transformers.logging.disable_progress_bar()
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot load the search encoder {name}: {str(error).splitlines()[0]}") from error
        self._model = (model.half().cuda() if use_gpu and torch.cuda.is_available() else model).eval()
        self._tokenizing = threading.Lock()  # a fast tokenizer fails when two threads set its padding
        self.width: int = model.config.hidden_size

    def encode(self, texts: Sequence[str]) -> np.ndarray:
        """float32, [texts, width]."""
        vectors = np.empty((len(texts), self.width), dtype=np.float32)
        by_length = sorted(range(len(texts)), key=lambda number: len(texts[number]))  # so batches hold little padding
        for start in range(0, len(texts), _BATCH):
            numbers = by_length[start : start + _BATCH]
            batch = [texts[number] for number in numbers]
            with self._tokenizing:
                ids = self._tokenizer(batch, padding=True, truncation=True, max_length=_MAX_TOKENS, return_tensors="pt")
            with torch.inference_mode():
                ids = ids.to(self._model.device)
                total = (self._model(**ids).last_hidden_state.float() * ids["attention_mask"][..., None]).sum(1)
                vectors[numbers] = torch.nn.functional.normalize(total, dim=-1).cpu().numpy()
        return vectors


def build_dense(folder: Path, store: PassageStore, encoder_name: str) -> None:
    encoder = Encoder(encoder_name, use_gpu=True)

    def embed(numbers: Sequence[int]) -> np.ndarray:
        return encoder.encode([f"passage: {title}\n{text}" for title, text in map(store.__getitem__, numbers)])

    if len(store) <= EXACT_UP_TO:
        index: faiss.Index = faiss.IndexFlatIP(encoder.width)
    else:
        clusters = math.isqrt(len(store))
        index = faiss.index_factory(encoder.width, f"IVF{clusters},SQ8", faiss.METRIC_INNER_PRODUCT)
        sample = np.random.default_rng(0).choice(len(store), min(len(store), 50 * clusters), replace=False)
        report_progress("clustering the passages")
        index.train(embed(sample.tolist()))
    reported = time.monotonic()
    for start in range(0, len(store), _CHUNK):
        report_progress("encoding the passages", start, len(store))
        index.add(embed(range(start, min(start + _CHUNK, len(store)))))
        if time.monotonic() - reported > 30:
            log.info(f"Encoded {index.ntotal:,} of {len(store):,} passages.")
            reported = time.monotonic()
    faiss.write_index(index, str(folder / ("exact.faiss" if len(store) <= EXACT_UP_TO else "clustered.faiss")))


class DenseSearch(Search):
    """The vectors are mapped from their file, so the ranks of a node share one copy. Queries are encoded on the CPU."""

    def __init__(self, folder: Path, store: PassageStore, encoder_name: str, probes: int) -> None:
        if (folder / "exact.faiss").exists():
            self._index = faiss.read_index(str(folder / "exact.faiss"), faiss.IO_FLAG_MMAP_IFC)
        else:
            self._index = faiss.read_index(str(folder / "clustered.faiss"), faiss.IO_FLAG_MMAP)
            faiss.extract_index_ivf(self._index).nprobe = probes
        self._encoder = Encoder(encoder_name, use_gpu=False)
        self._store = store
        self._searching = threading.Semaphore(_PARALLEL_QUERIES)

    def find(self, query: str, count: int) -> list[Passage]:
        with self._searching:
            _, numbers = self._index.search(self._encoder.encode([f"query: {query}"]), count)
        return [self._store[number] for number in numbers[0] if number >= 0]
