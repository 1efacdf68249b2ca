"""A tool's schema, arguments and results, through pydantic. Only an environment that has tools pays for the import."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Mapping, Sequence
from typing import Any

import docstring_parser
import pydantic
import pydantic_core
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, NoDefault

_LEFT_OUT = object()  # in place of a function's own default, of which pydantic would pass a copy


class ToolType:
    """What a signature and a docstring say of a tool."""

    def __init__(self, parameters: Sequence[inspect.Parameter], docstring: str) -> None:
        def keywords(**converted: Any) -> dict[str, Any]:
            return {name: value for name, value in converted.items() if value is not _LEFT_OUT}

        keywords.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        keywords.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        self._adapter: Any = pydantic.TypeAdapter(keywords)  # type: ignore[arg-type]
        schema = self._adapter.json_schema(schema_generator=_ForTemplates, union_format="primitive_type_array")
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

    def converted(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The function's keywords. ValueError names each argument that is wrong."""
        try:
            return self._adapter.validate_json(json.dumps(dict(arguments)))
        except pydantic.ValidationError as error:
            mistakes = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}." for each in error.errors())
            raise ValueError(" ".join(mistakes)) from None


def tool_type(parameters: Sequence[inspect.Parameter], docstring: str) -> ToolType:
    """Every attempt makes its tools anew, and those that are declared alike share one."""
    return _shared(tuple(map(_declared, parameters)), docstring)


_shared = functools.lru_cache(1024)(ToolType)


def as_json(result: object) -> Any:
    return pydantic_core.to_jsonable_python(result, fallback=_unknown_as_json)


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
