"""Readers of a tool call's arguments. Each raises ValueError on what it cannot read, and none evaluates anything."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from erl.system.nesting import deeper_than

Schema = Mapping[str, Any]  # JSON Schema

_STRING = r'"(?:[^"\\]|\\.)*"' + r"|'(?:[^'\\]|\\.)*'"
# These run to the end of a text that leaves them open, so that no search for a call's end has to turn back.
JSON_STRING = r'"(?:[^"\\]|\\.)*+"?'
PYTHON_STRING = JSON_STRING + r"|'(?:[^'\\]|\\.)*+'?"
GEMMA_STRING = r'<\|"\|>.*?(?:<\|"\|>|\Z)'
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_MAX_DEPTH = 64  # so that whatever copies or stores a call can recurse
_GEMMA_QUOTE = '<|"|>'


def json_value(text: str) -> Any:
    """Strings may hold line breaks, as models write them."""
    value = json.loads(text, strict=False, parse_constant=_finite, parse_float=_finite)
    if deeper_than(value, _MAX_DEPTH):
        raise ValueError("nested too deeply")
    return value


def literal(text: str) -> Any:
    """JSON, or the same as Python prints it. Templates write either, and some mix the two."""
    return json_value(re.sub(rf"{_STRING}|\b(?:True|False|None)\b", _as_json, text, flags=re.DOTALL))


def json_object(text: str, parameters: Schema) -> dict[str, Any]:
    return as_object(json_value(text))


def as_object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("not an object")
    return value


def gemma_object(text: str, parameters: Schema) -> dict[str, Any]:
    """`{city:<|"|>Cork<|"|>,days:3}`"""
    pieces = text.split(_GEMMA_QUOTE)
    pieces[0::2] = [re.sub(r"([{,])\s*([^\s{}\[\],:][^{}\[\],:]*):", r'\1"\2":', piece) for piece in pieces[0::2]]
    pieces[1::2] = map(json.dumps, pieces[1::2])
    return as_object(literal("".join(pieces)))


def python_calls(text: str) -> list[dict[str, Any]]:
    """`tide(port='Cork', days=3)`, several in a list or on lines of their own. Names need not be Python's."""

    def rewritten(match: re.Match[str]) -> str:
        if match["name"]:
            return f'{{"name": "{match["name"]}", "arguments": {{'
        if match["key"]:
            return f'"{match["key"]}":'
        return "}}," if match["end"] else match.group()

    pattern = rf"{_STRING}|(?<![\w.-])(?:(?P<name>[\w.-]+)\(|(?P<key>[\w.-]+)\s*=)|(?P<end>\)\s*,?)"
    listed = text.strip().removeprefix("[").removesuffix("]")
    return literal(f"[{re.sub(pattern, rewritten, listed, flags=re.DOTALL).strip().removesuffix(',')}]")


@dataclass(frozen=True)
class Tagged:
    """Arguments that each stand between tags. Only the tool's schema tells the number 7 from the string."""

    opening: str  # a pattern with the group `key`, and `string` if the format can mark a value as one
    closing: str
    following: str  # the next argument or the call's end; before anything else, a closing tag is part of the value

    @property
    def pattern(self) -> str:
        return rf"{self.opening}(?P<value>.*?)(?:(?P<closed>{self.closing})(?=\s*(?:{self.following}|\Z))\s*|\Z)"

    def __call__(self, text: str, parameters: Schema) -> dict[str, Any]:
        arguments = {}
        end = 0
        while end < len(text):
            match = re.compile(self.pattern, re.DOTALL).match(text, end)
            if match is None or match["closed"] is None:
                raise ValueError("text outside the tags")
            key = match["key"].strip()
            is_string = match.groupdict().get("string")
            arguments[key] = match["value"] if is_string else _typed(match["value"], _schemas_of(key, parameters))
            end = match.end()
        return arguments


def _typed(text: str, schemas: list[Schema]) -> Any:
    """Where the schemas allow a string and more, text is another value only if that is spelled in just this way."""
    try:
        value = literal(text)
    except (ValueError, RecursionError):
        return text
    listed = [each for schema in schemas for each in _listed_values(schema)]
    types = {name for schema in schemas for name in _declared_types(schema)}
    if text in listed:
        return text
    if types and "string" not in types:
        return value
    kind = _TYPES.get(type(value), "null")
    allowed = not types or kind in types or (kind == "integer" and "number" in types)
    exact = isinstance(value, list | dict) or text in (str(value), json.dumps(value))
    return value if allowed and exact and kind != "string" else text


def _schemas_of(key: str, parameters: Schema) -> list[Schema]:
    """Each that an argument may follow. An agent's schema may be malformed anywhere."""
    schemas: list[Schema] = []
    for choice in _choices(parameters, parameters, set()):
        properties = choice.get("properties")
        declared = properties.get(key) if isinstance(properties, Mapping) else None
        schemas += _choices(choice.get("additionalProperties") if declared is None else declared, parameters, set())
    return schemas


def _choices(schema: Any, root: Schema, seen: set[int]) -> Iterator[Schema]:
    """A schema, and all that it refers to or is made of."""
    if not isinstance(schema, Mapping) or id(schema) in seen:
        return
    seen.add(id(schema))
    yield schema
    parts = [part for key in ("anyOf", "oneOf", "allOf") for part in _as_list(schema.get(key))]
    with contextlib.suppress(LookupError, TypeError, AttributeError):
        parts.append(functools.reduce(lambda holder, key: holder[key], schema["$ref"].split("/")[1:], root))
    for part in parts:
        yield from _choices(part, root, seen)


def _declared_types(schema: Schema) -> list[str]:
    types = [name.lower() for name in _as_list(schema.get("type")) if isinstance(name, str)]
    types += [_TYPES.get(type(value), "null") for value in _listed_values(schema)]
    return [*types, "null"] if schema.get("nullable") else types


def _listed_values(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _as_json(match: re.Match[str]) -> str:
    token = match.group()
    if token in _CONSTANTS:
        return _CONSTANTS[token]

    def requoted(inner: re.Match[str]) -> str:
        if inner.group() == '"':
            return '\\"'
        if inner.group() == "\\'":
            return "'"
        if len(inner[1]) > 1:
            return json.dumps(chr(min(int(inner[1][1:], 16), sys.maxunicode)))[1:-1]
        return inner.group() if inner[1] in '"\\/bfnrtu' else "\\" + inner.group()

    return '"' + re.sub(r'\\(x[\da-f]{2}|U[\da-f]{8}|.)|"', requoted, token[1:-1], flags=re.DOTALL) + '"'


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text} is not a number of JSON's")
    return number
