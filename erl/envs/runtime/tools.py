"""A plain function as a tool: its schema, from its signature and docstring, and the check of a call's arguments."""

from __future__ import annotations

import functools
import inspect
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from erl.envs.runtime.checks import WrongType
from erl.errors import suggest
from erl.types import ToolCall

_SECTION = re.compile(r"^(?:Args|Arguments|Parameters|Returns|Raises):$", re.MULTILINE)
_ARGUMENTS = re.compile(r"^(?:Args|Arguments|Parameters):$((?:\n(?:[ \t].*)?$)*)", re.MULTILINE)


class BadCall(Exception):
    """The model's mistake. The message is for the model."""


class Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        named = function.func if isinstance(function, functools.partial) else function
        self.name: str = getattr(named, "__name__", "")
        if not callable(function) or not self.name.isidentifier():
            raise WrongType("functions made with `def` as its tools", function)
        docstring = inspect.getdoc(named) or ""
        try:
            self._parameters = _open_parameters(function)
            properties = {name: _property(parameter, docstring) for name, parameter in self._parameters.items()}
        except (NameError, TypeError, ValueError, RuntimeError) as error:
            cause = str(error).partition("\n")[0].partition(". ")[0]
            raise WrongType(f"tools whose arguments are annotated with types of JSON ({cause})", function) from None
        self._required = [name for name, parameter in self._parameters.items() if parameter.default is parameter.empty]
        described = {
            "name": self.name,
            "description": _SECTION.split(docstring)[0].strip(),
            "parameters": {"type": "object", "properties": properties, "required": self._required},
        }
        self.schema = {"type": "function", "function": described}

    def bound_to(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        """The function with the model's arguments, each converted to its annotated type."""
        for name in arguments.keys() - self._parameters.keys():
            raise BadCall(f"{self.name} has no argument {name!r}. It takes: {', '.join(self._parameters) or 'none'}.")
        if missing := [name for name in self._required if name not in arguments]:
            raise BadCall(f"{self.name} needs: {', '.join(missing)}.")
        converted = {name: self._converted(name, value) for name, value in arguments.items()}
        return functools.partial(self._function, **converted)

    def _converted(self, name: str, value: Any) -> Any:
        import pydantic

        try:
            return _adapter(self._parameters[name].annotation).validate_python(value)
        except pydantic.ValidationError as error:
            raise BadCall(f"The argument {name} of {self.name} is wrong. {error.errors()[0]['msg']}.") from None


class Toolbox:
    """The tools of one attempt."""

    def __init__(self, functions: object = ()) -> None:
        if not isinstance(functions, list | tuple):
            raise WrongType("a list of functions as its tools", functions)
        tools = [Tool(function) for function in functions]
        self._by_name = {tool.name: tool for tool in tools}
        if len(self._by_name) < len(tools):
            raise WrongType("tools whose names differ", [tool.name for tool in tools])
        self.schemas = tuple(tool.schema for tool in tools)

    def bound(self, call: ToolCall) -> Callable[[], Any]:
        """What the call asks for, ready to run. Raises BadCall."""
        if isinstance(call.arguments, str):
            raise BadCall("The call could not be read. Name a tool, and give its arguments as a JSON object.")
        if call.name not in self._by_name:
            raise BadCall(f"There is no tool {call.name!r}. {suggest(call.name, self._by_name)}")
        return self._by_name[call.name].bound_to(call.arguments)


def result_text(result: object) -> str:
    if isinstance(result, str):
        return str(result)
    try:
        return json.dumps(result, ensure_ascii=False, default=str)
    except (TypeError, ValueError):  # keys that JSON lacks, or a value that holds itself
        return str(result)


def _open_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Those for the model to fill: not what a `functools.partial` has bound, and not `*args` or `**kwargs`."""
    bound = function.keywords if isinstance(function, functools.partial) else {}
    parameters = {}
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError(f"{name} cannot be given by name")
        if name not in bound and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            parameters[name] = parameter
    return parameters


def _property(parameter: inspect.Parameter, docstring: str) -> dict[str, Any]:
    schema = dict(_type_schema(parameter.annotation))
    section = _ARGUMENTS.search(docstring)
    entry = rf"^([ \t]+){parameter.name}(?: \(.*?\))?:(.*(?:\n\1[ \t].*)*)"  # with its further-indented lines
    found = re.search(entry, section[1], re.MULTILINE) if section else None
    if found:
        schema["description"] = " ".join(found[2].split())
    return schema


@functools.lru_cache(1024)
def _adapter(annotation: Any) -> Any:
    import pydantic

    return pydantic.TypeAdapter(Any if annotation is inspect.Parameter.empty else annotation)


@functools.lru_cache(1024)
def _type_schema(annotation: Any) -> dict[str, Any]:
    schema = _adapter(annotation).json_schema()
    definitions = schema.pop("$defs", {})
    return _simplified(schema, definitions)


def _simplified(schema: dict[str, Any], definitions: Mapping[str, Any]) -> dict[str, Any]:
    """In the form that chat templates know from transformers: no titles or references, and `nullable` for None."""
    schema = {key: value for key, value in schema.items() if key != "title"}
    if "$ref" in schema:
        referred = definitions[schema.pop("$ref").rpartition("/")[2]]
        return _simplified(referred | schema, definitions)
    if "anyOf" in schema:
        return _union([_simplified(choice, definitions) for choice in schema.pop("anyOf")]) | schema
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            schema[key] = _simplified(schema[key], definitions)
    if "prefixItems" in schema:
        schema["prefixItems"] = [_simplified(item, definitions) for item in schema["prefixItems"]]
    if "properties" in schema:
        schema["properties"] = {name: _simplified(each, definitions) for name, each in schema["properties"].items()}
    return dict(sorted(schema.items(), key=lambda item: item[0] != "type"))


def _union(choices: list[dict[str, Any]]) -> dict[str, Any]:
    if {"type": "null"} in choices:
        choices.remove({"type": "null"})
        return _union(choices) | {"nullable": True}
    if len(choices) == 1:
        return choices[0]
    if all(choice.keys() == {"type"} for choice in choices):
        return {"type": sorted(choice["type"] for choice in choices)}
    return {"anyOf": choices}
