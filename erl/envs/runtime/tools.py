"""A plain function as a tool: its schema, from its signature and docstring, and the check of a call's arguments."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

from erl.envs.runtime.checks import WrongType
from erl.errors import suggest
from erl.types import ToolCall


class BadCall(Exception):
    """The model's mistake. The message is for the model."""


class Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        from erl.envs.runtime.tool_types import tool_type

        self._function = function
        named = function.func if isinstance(function, functools.partial) else function
        self.name: str = getattr(named, "__name__", "")
        if not callable(function) or not self.name.isidentifier():
            raise WrongType("functions made with `def` as its tools", function)
        try:
            self._type = tool_type(_open_parameters(function), inspect.getdoc(named) or "")
        except (NameError, TypeError, ValueError, RuntimeError) as error:
            cause = str(error).partition("\n")[0].partition(". ")[0]
            raise WrongType(f"tools whose arguments are annotated with types of JSON ({cause})", function) from None
        described = {"name": self.name, "description": self._type.description, "parameters": self._type.parameters}
        self.schema = {"type": "function", "function": described}

    def bound_to(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        """The function with the model's arguments, each converted to its annotated type."""
        names = self._type.parameters["properties"]
        if unknown := [name for name in arguments if name not in names]:
            raise BadCall(f"{self.name} has no argument {unknown[0]!r}. It takes: {', '.join(names) or 'none'}.")
        if missing := [name for name in self._type.parameters["required"] if name not in arguments]:
            raise BadCall(f"{self.name} needs: {', '.join(missing)}.")
        try:
            return functools.partial(self._function, **self._type.converted(arguments))
        except ValueError as error:
            raise BadCall(f"The arguments of {self.name} are wrong. {error}") from None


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
    from erl.envs.runtime.tool_types import as_json

    if isinstance(result, str):
        return str.__str__(result)  # of an enum, its value
    try:
        return json.dumps(as_json(result), ensure_ascii=False)
    except (TypeError, ValueError):  # bytes that are no text, or a value that holds itself
        return str(result)


def _open_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Those for the model to fill: not what a `functools.partial` has bound, and not `*args` or `**kwargs`."""
    bound = function.keywords if isinstance(function, functools.partial) else {}
    parameters = []
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError(f"{name} cannot be given by name")
        if name not in bound and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            parameters.append(parameter)
    return parameters
