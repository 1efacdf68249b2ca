"""A plain function as a tool: its schema, from its signature and docstring, and its arguments and results."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import docstring_parser
import pydantic
import pydantic_core
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, NoDefault

from erl.envs.runtime.checks import WrongType
from erl.errors import suggest
from erl.types import ToolCall

_LEFT_OUT = object()  # in place of a function's own default, of which pydantic would pass a copy


class BadCall(Exception):
    """The model's mistake. The message is for the model."""


class Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        named = function.func if isinstance(function, functools.partial) else function
        self.name: str = getattr(named, "__name__", "")
        if not callable(function) or not self.name.isidentifier():
            raise WrongType("functions made with `def` as its tools", function)
        try:
            self._type = _shared_type(_open_parameters(function), inspect.getdoc(named) or "")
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
            return functools.partial(self._function, **self._type.adapter.validate_json(json.dumps(dict(arguments))))
        except pydantic.ValidationError as error:
            mistakes = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}." for each in error.errors())
            raise BadCall(f"The arguments of {self.name} are wrong. {' '.join(mistakes)}") from None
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
    if isinstance(result, str):
        return str.__str__(result)  # of an enum, its value
    try:
        return json.dumps(pydantic_core.to_jsonable_python(result, fallback=_unknown_as_json), ensure_ascii=False)
    except (TypeError, ValueError):  # bytes that are no text, or a value that holds itself
        return str(result)


def _open_parameters(function: Callable[..., Any]) -> tuple[inspect.Parameter, ...]:
    """Those for the model to fill: not what a `functools.partial` has bound, and not `*args` or `**kwargs`."""
    bound = function.keywords if isinstance(function, functools.partial) else {}
    parameters = []
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError(f"{name} cannot be given by name")
        if name not in bound and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            parameters.append(_declared(parameter))
    return tuple(parameters)


class _ToolType:
    """What a signature and a docstring say of a tool."""

    def __init__(self, parameters: Sequence[inspect.Parameter], docstring: str) -> None:
        def keywords(**converted: Any) -> dict[str, Any]:
            return {name: value for name, value in converted.items() if value is not _LEFT_OUT}

        keywords.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        keywords.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        self.adapter: Any = pydantic.TypeAdapter(keywords)  # type: ignore[arg-type]
        schema = self.adapter.json_schema(schema_generator=_ForTemplates, union_format="primitive_type_array")
        del schema["additionalProperties"]
        self.parameters = schema | {"required": schema.get("required", [])}

        parsed = docstring_parser.parse(docstring)
        self.description = (parsed.description or "").strip()
        examples = [text for each in parsed.examples for text in (each.snippet, each.description) if text]
        if examples:
            self.description += "\n\nExamples:\n" + "\n".join(examples)
        for argument in parsed.params:
            if argument.description and argument.arg_name in schema["properties"]:
                schema["properties"][argument.arg_name]["description"] = " ".join(argument.description.split())


# Every attempt makes its tools anew, and those that are declared alike share one.
_shared_type = functools.lru_cache(1024)(_ToolType)


def _unknown_as_json(value: Any) -> Any:
    if hasattr(value, "keys"):  # a database's row, or a mapping that is no dict
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _declared(parameter: inspect.Parameter) -> inspect.Parameter:
    annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
    for_pydantic = parameter.default is parameter.empty or isinstance(parameter.default, FieldInfo)
    default = parameter.default if for_pydantic else _LEFT_OUT
    return parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=annotation, default=default)


class _ForTemplates(GenerateJsonSchema):
    """The form that chat templates know from transformers: no titles, `nullable` for None, and the type first.

    Few templates follow a reference, so only a type that holds itself keeps one.
    """

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        written = dict(super().generate_inner(schema))
        if "$ref" in written and (referred := self.get_schema_from_definitions(written["$ref"])):
            del written["$ref"]
            written = referred | written
        written.pop("title", None)
        return dict(sorted(written.items(), key=lambda item: item[0] != "type"))

    def definitions_schema(self, schema: Any) -> JsonSchemaValue:
        self._unwritten = {definition["ref"]: definition for definition in schema["definitions"]}
        return self.generate_inner(schema["schema"])

    def definition_ref_schema(self, schema: Any) -> JsonSchemaValue:
        """A definition is written where it is first needed, since pydantic lists them in no useful order."""
        if definition := self._unwritten.pop(schema["schema_ref"], None):
            self.generate_inner(definition)
        return super().definition_ref_schema(schema)

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def get_default_value(self, schema: Any) -> Any:
        default = super().get_default_value(schema)
        return NoDefault if default is _LEFT_OUT else default

    def nullable_schema(self, schema: Any) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"]) | {"nullable": True}

    def tagged_union_schema(self, schema: Any) -> JsonSchemaValue:
        return {"oneOf": super().tagged_union_schema(schema)["oneOf"]}  # its discriminator would repeat each choice

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        return value
