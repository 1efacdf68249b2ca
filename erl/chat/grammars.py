"""The grammar of a reply that follows a schema, or calls a tool, as the model's own template would write it.

No format is described here. The template writes small replies, and the text around their markers becomes the grammar.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from llguidance import regex_to_lark

from erl.chat.arguments import Schema
from erl.chat.call_formats import Tools
from erl.chat.codec import any_of
from erl.chat.messages import reply_message
from erl.chat.template import REPLY, Template
from erl.models.matchers import Grammars
from erl.system.schemas import BadSchema, check_schemas
from erl.system.sequences import shared_start
from erl.types import Constraint, Reply, ToolCall

_NAME = "erl_tool"
_KEY = "erl_second"
_OTHER_KEY = "erl_first"  # written after `_KEY`, unless the template sorts them
_NUMBER = "7391"
_THOUGHT = "ErlThoughtMarker"
_JSON_ARGUMENTS = re.compile(rf'\{{\s*"{_KEY}"\s*:\s*{_NUMBER}\s*\}}')
_FIRST_TOKEN = 0xF0000  # of the private characters, which stand for special tokens so that no cut falls inside one
_ANY_TEXT = "/(?s:.*)/"
_NEWLINES = r"/\n{1,4}/?"
_ANY_VALUE = {"type": ["string", "number", "boolean", "null", "array", "object"]}


class _Thought(Enum):
    """What a prompt leaves of the reply's reasoning."""

    NEVER = auto()
    OPTIONAL = auto()
    OPEN = auto()
    CLOSED = auto()


class Constraints:
    """Those of one model's replies."""

    def __init__(self, template: Template, stop_ids: frozenset[int]) -> None:
        self._template = template
        self._stop_ids = stop_ids
        self._grammars = Grammars(lambda: template.tokenizer)
        self._made = functools.lru_cache(256)(self._make)

    def after(self, prompt: str, schema: Schema | None, tools: Tools) -> Constraint:
        """For a reply that calls the tools, or else is JSON of the schema, if there is one. May raise BadSchema."""
        parameters = {tool["function"]["name"]: _closed(tool["function"].get("parameters")) for tool in tools}
        check_schemas([*parameters.values(), *([] if schema is None else [schema])])
        return self._made(self._thought_after(prompt), json.dumps([schema, parameters]))

    def _thought_after(self, prompt: str) -> _Thought:
        if not self._template.may_think:
            return _Thought.NEVER
        start = self._template.thought_start(prompt)
        if not start:
            return _Thought.OPTIONAL
        return _Thought.OPEN if self._template.channel.split(start).unfinished else _Thought.CLOSED

    def _make(self, thought: _Thought, wanted: str) -> Constraint:
        schema, parameters = json.loads(wanted)
        lark = _Lark(self._writer.tokens)
        contents = [] if schema is None else [self._text(lark, schema)]
        if parameters:
            contents.append(_calls(lark, self._writer, parameters))
        end = ",".join(map(str, sorted(self._stop_ids)))
        constraint = Constraint(lark.grammar(f"{self._reasoning(lark, thought)} {_either(contents)} <[{end}]>"))
        self._grammars.start(constraint)
        return constraint

    @functools.cached_property
    def _writer(self) -> _Writer:
        is_special = self._grammars.vocabulary.is_special_token
        return _Writer(
            self._template, {text: id_ for text, id_ in self._template.codec.added.items() if is_special(id_)}
        )

    def _text(self, lark: _Lark, schema: Schema) -> str:
        before, _, after = self._writer.content(Reply(REPLY)).partition(REPLY)
        return f"{lark.literal(before)} {lark.json(schema)} {lark.literal(after)}"

    def _reasoning(self, lark: _Lark, thought: _Thought) -> str:
        if thought is _Thought.NEVER:
            return ""
        if thought is _Thought.CLOSED:
            return _NEWLINES
        opening, _, rest = self._writer.turn(Reply(REPLY, _THOUGHT)).partition(_THOUGHT)
        closing = rest.removesuffix(self._writer.content(Reply(REPLY))).strip()
        to_its_end = f"{lark.until(_ANY_TEXT, closing)} {_NEWLINES}"
        if thought is _Thought.OPEN:
            return to_its_end
        return f"{_NEWLINES} ({lark.literal(opening.strip(chr(10)))} {to_its_end})?"


class _Writer:
    """Has the template write replies, with one character for each special token."""

    def __init__(self, template: Template, special: Mapping[str, int]) -> None:
        self.template = template
        self._characters = {text: chr(_FIRST_TOKEN + number) for number, text in enumerate(special)}
        self._special = any_of(special)
        self.tokens = {character: special[text] for text, character in self._characters.items()}

    def turn(self, reply: Reply) -> str:
        return self._shortened(self._marked(reply))

    def content(self, reply: Reply) -> str:
        """What follows the place of a thought."""
        return self._shortened(self.template.without_empty_thought(self._marked(reply)))

    def calls(self, *arguments: Mapping[str, Any]) -> str:
        return self.content(Reply("", tool_calls=tuple(ToolCall(_NAME, each) for each in arguments)))

    def _marked(self, reply: Reply) -> str:
        function = {"name": _NAME, "description": "A tool.", "parameters": {"type": "object", "properties": {}}}
        tools = [{"type": "function", "function": function}] if reply.tool_calls else []
        return self.template.demonstrated_turn(reply_message(reply), tools)

    def _shortened(self, marked: str) -> str:
        return self._special.sub(lambda match: self._characters[match.group()], marked)


class _Lark:
    """A grammar in the making. Its methods give expressions."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens
        self._names: dict[Any, str] = {}
        self._rules: list[str] = []

    def grammar(self, start: str) -> str:
        # Only llguidance reads the first line, so a vLLM server that chooses its own library chooses that.
        return "\n".join(["%llguidance {}", f"start: {start}", *self._rules, ""])

    def rule(self, key: Any, body: Callable[[], str], options: str = "") -> str:
        """It is named before it is written, so it may refer to itself."""
        if key not in self._names:
            name = self._names[key] = f"rule_{len(self._names)}"
            self._rules.append(f"{name}{options}: {body()}")
        return self._names[key]

    def literal(self, written: str, marker: str = "", text: str = "") -> str:
        """What the template wrote, with the user's `text` in place of a marker.

        A character at a time, since the lexer is greedy, and never turns back from the start of a longer word.
        """
        pieces = written.split(marker) if marker else [written]
        spelled = [" ".join(map(self._symbol, piece)) for piece in pieces]
        return f" {' '.join(map(_quoted, text))} ".join(spelled).strip() or '""'

    def json(self, schema: Schema) -> str:
        text = json.dumps(schema)
        return self.rule(text, lambda: f"%json {text}")

    def until(self, pattern: str, closing: str) -> str:
        """Text that matches a pattern, and then `closing`."""
        place = next((place for place, character in enumerate(closing) if character in self._tokens), len(closing))
        lexeme = f"({pattern}) {_quoted(closing[:place])}"
        if place == len(closing):
            return self.rule(("lazy", lexeme), lambda: lexeme, "[lazy]")
        name = f"TEXT_{len(self._rules)}"
        self._rules.append(f"{name}: {lexeme}")
        return f"{name} {self.literal(closing[place:])}"

    def _symbol(self, character: str) -> str:
        return f"<[{self._tokens[character]}]>" if character in self._tokens else _quoted(character)


def _calls(lark: _Lark, writer: _Writer, parameters: Mapping[str, Schema]) -> str:
    """One call. Where there is a choice of tools, and the template takes them, one or more."""
    probe = {_KEY: int(_NUMBER)}
    written = writer.calls(probe)
    if written.startswith("{"):  # with no marker before it, it must be told from a schema's JSON within one grammar
        return _either([lark.json(_bare_call(json.loads(written), *each)) for each in parameters.items()])
    arguments: Callable[[Schema], str]
    if found := _JSON_ARGUMENTS.search(written):
        start, stop = found.span()
        arguments = lark.json
    else:
        start, stop = _added(writer.calls({}), written)
        arguments = functools.partial(_Arguments.of, lark, _Syntax.probed(writer, start, len(written) - stop))
    first = min(start, written.index(_NAME))
    last = max(stop, written.rindex(_NAME) + len(_NAME))
    choices = [
        f"{lark.literal(written[first:start], _NAME, name)} {arguments(schema)} "
        f"{lark.literal(written[stop:last], _NAME, name)}"
        for name, schema in parameters.items()
    ]
    calls = call = lark.rule("call", lambda: _either(choices))
    if len(parameters) > 1 and writer.template.has_parallel_calls:
        between = writer.calls(probe, probe)[last : first - len(written)]
        calls = f"{call} ({lark.literal(between)} {call})*"
    return f"{lark.literal(written[:first])} {calls} {lark.literal(written[last:])}"


def _bare_call(example: Mapping[str, Any], name: str, parameters: Schema) -> Schema:
    own = {**parameters, "$id": "urn:erl:arguments"}  # so that its references still begin at its own root
    properties = {
        key: own if isinstance(value, dict) else {"const": name if value == _NAME else value}
        for key, value in example.items()
    }
    return _closed({"properties": properties, "required": list(properties)})


def _added(short: str, long: str) -> tuple[int, int]:
    """Where `long` has what `short` lacks."""
    start = shared_start(short, long)
    return start, len(long) - shared_start(short[start:][::-1], long[::-1])


@dataclass(frozen=True)
class _Syntax:
    """How a format that is not JSON writes arguments. Each opening holds `_KEY`."""

    opening: str
    closing: str
    string_opening: str
    string_closing: str
    separator: str
    sorts_keys: bool

    @classmethod
    def probed(cls, writer: _Writer, before: int, after: int) -> _Syntax:
        def written(arguments: Mapping[str, Any]) -> str:
            call = writer.calls(arguments)
            return call[before : len(call) - after]

        opening, _, closing = written({_KEY: int(_NUMBER)}).partition(_NUMBER)
        string_opening, _, string_closing = written({_KEY: REPLY}).partition(REPLY)
        both = written({_KEY: int(_NUMBER), _OTHER_KEY: int(_NUMBER)})
        separator = both.split(_NUMBER)[1].replace(_OTHER_KEY, _KEY).removeprefix(closing).removesuffix(opening)
        sorts_keys = both.index(_OTHER_KEY) < both.index(_KEY)
        return cls(opening, closing, string_opening, string_closing, separator, sorts_keys)

    @property
    def quote(self) -> str:
        """Empty where values stand between tags."""
        return self.string_closing.removesuffix(self.closing)


@dataclass(frozen=True)
class _Arguments:
    """A tool's, one by one. Values are JSON, except strings that stand bare, and Gemma's lists and objects."""

    lark: _Lark
    syntax: _Syntax
    root: Schema

    @classmethod
    def of(cls, lark: _Lark, syntax: _Syntax, parameters: Schema) -> str:
        arguments = cls(lark, syntax, parameters)
        try:
            return _either([arguments._members(each) for each in arguments._alternatives(parameters)])
        except (LookupError, TypeError, RecursionError) as error:
            raise BadSchema("in this model's calls, a $ref must be a plain path that leads to a type") from error

    def _members(self, schema: Schema) -> str:
        separator = self.lark.literal(self.syntax.separator)
        required = schema.get("required", ())
        properties = dict.fromkeys(required, True) | schema.get("properties", {})
        if not properties:
            values = schema.get("additionalProperties", True)
            return '""' if values is False else _listed(self._member(None, values), separator)
        keys = sorted(properties) if self.syntax.sorts_keys else list(schema.get("properties", {}) | properties)
        from_here = after_one = '""'  # the members from a key on: as the first that are written, and after another
        for key in reversed(keys):
            member = self._member(key, properties[key])
            from_here = self._named(f"{member} {after_one}" + ("" if key in required else f" | {from_here}"))
            after_one = self._named(f"({separator} {member}){'' if key in required else '?'} {after_one}")
        return from_here

    def _member(self, key: str | None, schema: Any) -> str:
        """With no key, any word is one."""
        lark = self.lark
        syntax = self.syntax

        def opened(opening: str) -> str:
            if key is None:
                return " /[A-Za-z_][A-Za-z0-9_]*/ ".join(map(lark.literal, opening.split(_KEY)))
            return lark.literal(opening, _KEY, key)

        if syntax.quote:
            return self._named(f"{opened(syntax.opening)} {self._quoted_value(schema)} {lark.literal(syntax.closing)}")
        choices = [
            f"{opened(syntax.string_opening)} {lark.until(_bare_string(each), syntax.closing)}"
            if each["type"] == "string"
            else f"{opened(syntax.opening)} {self._json(each)} {lark.literal(syntax.closing)}"
            for each in self._alternatives(schema)
        ]
        return self._named(_either(choices))

    def _quoted_value(self, schema: Any) -> str:
        if self.syntax.quote in "'\"":  # Python's calls, which take JSON's strings too
            return self._json(schema if isinstance(schema, Mapping) else {})
        key = (id(self.root), json.dumps(schema))
        return self.lark.rule(key, lambda: _either([self._gemma_value(each) for each in self._alternatives(schema)]))

    def _gemma_value(self, schema: Schema) -> str:
        quote = self.syntax.quote
        if schema["type"] == "string":
            return f"{self.lark.literal(quote)} {self.lark.until(_bare_string(schema), quote)}"
        if schema["type"] == "object":
            return f'"{{" {self._members(schema)} "}}"'
        if schema["type"] == "array":
            item = self._quoted_value(schema.get("items", True))
            return f""""[" {_listed(item, '","', schema.get("minItems", 0), schema.get("maxItems"))} "]\""""
        return self._json(schema)

    def _alternatives(self, schema: Any) -> Iterator[Schema]:
        """Schemas of one type each, which together allow what this one does."""
        if not isinstance(schema, Mapping):
            schema = {}
        rest = {key: value for key, value in schema.items() if key not in ("$ref", "anyOf", "oneOf", "allOf")}
        if "$ref" in schema:
            target = functools.reduce(lambda holder, key: holder[key], schema["$ref"].split("/")[1:], self.root)
            yield from self._alternatives({**target, **rest})
        elif parts := schema.get("anyOf") or schema.get("oneOf"):
            for part in parts:
                yield from self._alternatives({**rest, **part})
        elif "allOf" in schema:
            if len(schema["allOf"]) > 1:
                raise BadSchema("in this model's calls, allOf may hold only one schema")
            yield from self._alternatives({**rest, **schema["allOf"][0]})
        elif "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            strings = [value for value in values if isinstance(value, str)]
            if strings:
                yield {"type": "string", "enum": strings}
            if len(strings) < len(values):
                others = [value for value in values if not isinstance(value, str)]
                yield {"type": _ANY_VALUE["type"], "enum": others}
        else:
            types = schema.get("type", _ANY_VALUE["type"])
            yield from ({**schema, "type": name} for name in ([types] if isinstance(types, str) else types))

    def _json(self, schema: Schema) -> str:
        refers = "$ref" in json.dumps(schema)
        definitions = {key: self.root[key] for key in ("$defs", "definitions") if refers and key in self.root}
        return self.lark.json({**schema, **definitions})

    def _named(self, expression: str) -> str:
        return self.lark.rule(expression, lambda: expression)


def _bare_string(schema: Schema) -> str:
    """The pattern of a string that stands as it is, with no escapes."""
    if "enum" in schema:
        return " | ".join(map(_quoted, schema["enum"]))
    length = f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
    if "pattern" not in schema:
        return length
    pattern = schema["pattern"]
    inner = regex_to_lark(pattern.removeprefix("^").removesuffix("$"), "dw")
    before = "" if pattern.startswith("^") else _ANY_TEXT
    after = "" if pattern.endswith("$") else _ANY_TEXT
    return f"{length} & ({before} /(?:{inner})/ {after})"


def _closed(parameters: Schema | None) -> Schema:
    """A function takes no arguments but those that it names, unless it says so."""
    if not parameters:
        return {"type": "object", "additionalProperties": False}
    names_all = "properties" in parameters and parameters.keys().isdisjoint({"$ref", "allOf", "anyOf", "oneOf"})
    return {"type": "object", **({"additionalProperties": False} if names_all else {}), **parameters}


def _listed(item: str, separator: str, least: int = 0, most: int | None = None) -> str:
    if most == 0:
        return '""'
    others = f"{max(least - 1, 0)},{'' if most is None else most - 1}"
    items = item if most == 1 else f"{item} ({separator} {item}){{{others}}}"
    return f"({items})" if least else f"({items})?"


def _either(expressions: Sequence[str]) -> str:
    return f"({' | '.join(expressions)})"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
