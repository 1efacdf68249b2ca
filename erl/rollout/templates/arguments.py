"""Readers of a tool call's arguments. Each raises ValueError on what it cannot read, and none evaluates anything."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Schema = Mapping[str, Any]  # JSON Schema

_STRING = r'"(?:[^"\\]|\\.)*"' + r"|'(?:[^'\\]|\\.)*'"
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_MAX_DEPTH = 64  # so that whatever copies or stores a call can recurse
_GEMMA_QUOTE = '<|"|>'


def json_value(text: str) -> Any:
    """Strings may hold line breaks, as models write them."""
    value = json.loads(text, strict=False, parse_constant=_finite, parse_float=_finite)
    _check_depth(value, _MAX_DEPTH)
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

    pattern: str  # with the groups `key` and `value`, and `string` if the format can mark a value as one

    def __call__(self, text: str, parameters: Schema) -> dict[str, Any]:
        if re.sub(self.pattern, "", text, flags=re.DOTALL).strip():
            raise ValueError("text outside the tags")
        properties = parameters.get("properties")
        arguments = {}
        for match in re.finditer(self.pattern, text, re.DOTALL):
            key = match["key"].strip()
            if match.groupdict().get("string"):
                arguments[key] = match["value"]
            else:
                schema = properties.get(key) if isinstance(properties, Mapping) else None
                arguments[key] = _typed(match["value"], _types(schema))
        return arguments


def _typed(text: str, types: list[Any]) -> Any:
    if "string" in types:
        return None if "null" in types and text in ("null", "None") else text
    try:
        return literal(text)
    except ValueError:
        return text


def _types(schema: Any) -> list[Any]:
    if not isinstance(schema, Mapping):
        return []
    declared = schema.get("type")
    types = list(declared) if isinstance(declared, list) else [declared]
    for choice in schema.get("anyOf") or schema.get("oneOf") or ():
        types += _types(choice)
    if any(isinstance(value, str) for value in schema.get("enum") or ()):
        types.append("string")
    if schema.get("nullable"):
        types.append("null")
    return types


def _as_json(match: re.Match[str]) -> str:
    token = match.group()
    if token in _CONSTANTS:
        return _CONSTANTS[token]

    def requoted(inner: re.Match[str]) -> str:
        if inner.group() == '"':
            return '\\"'
        if inner.group() == "\\'":
            return "'"
        return inner.group() if inner[1] in '"\\/bfnrtu' else "\\" + inner.group()

    return '"' + re.sub(r'\\(.)|"', requoted, token[1:-1], flags=re.DOTALL) + '"'


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text} is not a number of JSON's")
    return number


def _check_depth(value: Any, levels: int) -> None:
    if not isinstance(value, dict | list):
        return
    if not levels:
        raise ValueError("nested too deeply")
    for each in value.values() if isinstance(value, dict) else value:
        _check_depth(each, levels - 1)
