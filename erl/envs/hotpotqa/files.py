"""HotpotQA's questions and paragraphs, in the layouts in which they are published."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from erl.envs.answers import gold_answers, nested
from erl.envs.search.passages import Passage, make_passage
from erl.errors import InputError
from erl.system.text import NamedEncoding
from erl.tasks.files import Row, stream_rows


def question_rows(path: Path, encoding: NamedEncoding) -> Iterator[Row]:
    for row in stream_rows(path, ("question", "query"), encoding):
        metadata = row.values.get("metadata")
        if isinstance(metadata, dict):  # FlashRAG
            row = Row(metadata | row.values, row.where, row.number)
        yield row


def question_data(row: Row) -> dict[str, Any]:
    """What an attempt needs. The paragraphs stay on disk."""
    question = row.need("question", "query")
    if not isinstance(question, str):
        raise InputError(f"{row.where}: the question must be text, not {question!r:.60}.")
    return {"question": question.strip(), "answers": gold_answers(row), "supporting_facts": _supporting_titles(row)}


def paragraphs(row: Row) -> list[Sequence[Any]]:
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


def pooled_paragraphs(files: Sequence[Path], encoding: NamedEncoding) -> Iterator[Passage]:
    """Each distinct paragraph of the files."""
    seen = set()
    for file in files:
        for row in question_rows(file, encoding):
            for title, text in paragraphs(row):
                passage = make_passage(title, text)
                # Copies of the data differ in the spaces between sentences.
                digest = hashlib.blake2b("\t".join(passage).replace(" ", "").encode(), digest_size=12).digest()
                if digest not in seen:
                    seen.add(digest)
                    yield passage


def _supporting_titles(row: Row) -> list[str]:
    facts = nested(row.find("supporting_facts")) or []
    listed = facts.get("title") if isinstance(facts, dict) else facts
    if isinstance(listed, list):
        titles = [fact.get("title") if isinstance(fact, dict) else fact for fact in listed]
        titles = [title[0] if isinstance(title, list) and title else title for title in titles]
        if all(isinstance(title, str) for title in titles):
            return list(dict.fromkeys(map(str, titles)))
    raise InputError(f"{row.where}: supporting_facts must be a list of [title, sentence] pairs, not {facts!r:.60}.")
