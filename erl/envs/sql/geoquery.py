"""GeoQuery as text2sql-data has it: each query with its wordings, and variables to fill in."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from erl.envs.sql.database import literal
from erl.errors import InputError
from erl.tasks.files import Row, stream_rows


def geoquery_rows(path: Path, split: str) -> Iterator[Row]:
    """The questions of one `question-split`, each with the first of its equivalent queries."""
    for entry in stream_rows(path):
        try:
            for sentence in entry.need("sentences"):
                if sentence["question-split"] == split:
                    variables = sentence["variables"]
                    question = _filled(sentence["text"], variables)
                    strings = {f'"{name}"': literal(value) for name, value in variables.items()}
                    query = _filled(entry.need("sql")[0], strings)
                    yield Row({"question": question, "query": query}, entry.where, entry.number)
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{entry.where}: this is not GeoQuery's layout. Run: erl-data download geoquery"
            ) from error


def _filled(text: str, values: Mapping[str, str]) -> str:
    return re.sub(r'"\w+"|\w+', lambda word: values.get(word.group(), word.group()), text)
