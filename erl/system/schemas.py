"""Whether a JSON Schema can be enforced, found quickly and without a model."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from llguidance import LLMatcher

from erl.system.nesting import deeper_than

MAX_CHARACTERS = 200_000
MAX_DEPTH = 64
# llguidance has no limit of its own on these two. It recurses along references, and makes a rule for every item.
MAX_OBJECTS = 1000
MAX_ITEMS = 20_000
_ERROR_CHARACTERS = 300


class BadSchema(Exception):
    """Why it cannot be enforced, as the end of a sentence."""


def check_schemas(schemas: Sequence[Mapping[str, Any]]) -> None:
    """Those that bear on one reply."""
    if deeper_than(schemas, MAX_DEPTH + 1):
        raise BadSchema(f"it is nested more than {MAX_DEPTH} deep")
    try:
        texts = [json.dumps(schema, allow_nan=False) for schema in schemas]
    except (TypeError, ValueError) as error:
        raise BadSchema(f"it is not JSON ({error})") from error
    if sum(map(len, texts)) > MAX_CHARACTERS:
        raise BadSchema(f"it has more than {MAX_CHARACTERS:,} characters")
    if any(len(list(_objects(schema))) > MAX_OBJECTS for schema in schemas):
        raise BadSchema(f"it holds more than {MAX_OBJECTS:,} objects")
    if sum(map(_counted_items, _objects(schemas))) > MAX_ITEMS:
        raise BadSchema(f"its minItems and maxItems add up to more than {MAX_ITEMS:,}")
    for text in texts:
        if reason := _compiler_error(text):
            raise BadSchema(reason)


def first_sentence(error: str) -> str:
    """Of llguidance's error, which goes on to quote the grammar."""
    reason = error.partition("\n   1 | ")[0].rpartition("failed to compile JSON schema: ")[2]
    return " ".join(reason.split())[:_ERROR_CHARACTERS]


@functools.lru_cache(256)
def _compiler_error(schema: str) -> str:
    return first_sentence(LLMatcher.validate_grammar(f"start: %json {schema}"))


def _objects(value: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for each in value:
            yield from _objects(each)


def _counted_items(schema: Mapping[str, Any]) -> float:
    counts = (schema.get("minItems"), schema.get("maxItems"))
    return sum(abs(count) for count in counts if isinstance(count, int | float))
