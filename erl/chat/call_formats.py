"""How the families of models write a tool call."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from erl.chat import arguments
from erl.chat.arguments import Schema, Tagged
from erl.chat.channels import NEVER
from erl.envs.replies import BLANK, is_mention, without_quotations
from erl.types import ToolCall

Tools = Sequence[Mapping[str, Any]]  # OpenAI's schemas: {"type": "function", "function": {...}}
BodyReader = Callable[[str, Tools], list[ToolCall]]  # none, where the body turns out to be text

_ARGUMENTS = ("arguments", "parameters", "args")
_PYTHON_TAG = "<|python_tag|>"


@dataclass(frozen=True)
class CallFormat:
    opening: str  # a pattern, as `closing` and `frame` are
    closing: str
    read_body: BodyReader  # of what stands between the two
    string: str = arguments.JSON_STRING  # a value in the body, within which every marker is text
    frame: str = NEVER  # what stands around all of a reply's calls

    def split(self, marked: str, tools: Tools, *, cut: bool) -> tuple[str, list[ToolCall]]:
        """The text beside the calls, and the calls. One that the length limit fell in is neither."""
        unquoted = without_quotations(marked)
        texts = []
        calls: list[ToolCall] = []
        end = 0
        for opening in re.finditer(self.opening, marked):
            if opening.start() < end:
                continue
            body, found = self._read(marked, opening.end(), tools, cut=cut)
            is_example = not unquoted[opening.start() : body.end()].strip(BLANK)
            if not found or is_example or (is_mention(opening, unquoted) and not _are_meant(found, tools)):
                continue
            if not cut or body["closing"] or (body["closing"] is not None and _are_read(found)):
                calls += found
            texts.append(marked[end : opening.start()])
            end = body.end()
        text = "".join(texts) + marked[end:]
        return re.sub(self.frame, "", text) if texts or cut else text, calls

    def after_calls(self, marked: str) -> str:
        """What follows the first call and its frame."""
        opening = re.search(self.opening, marked)
        if opening is None:
            return ""
        return re.sub(rf"\A\s*(?:{self.frame})", "", marked[self._body(marked, opening.end(), NEVER).end() :])

    def _read(self, marked: str, start: int, tools: Tools, *, cut: bool) -> tuple[re.Match[str], list[ToolCall]]:
        """A malformed call may leave a string open, so it ends at the first closing marker, and spares the next."""
        for string in (self.string, NEVER):
            body = self._body(marked, start, string)
            found = self.read_body(body["body"].strip(), tools)
            if _are_read(found) or (cut and body["closing"] is None):
                break
        return body, found

    def _body(self, marked: str, start: int, string: str) -> re.Match[str]:
        pattern = re.compile(rf"(?P<body>(?>{string}|.)*?)(?:(?P<closing>{self.closing})|\Z)", re.DOTALL)
        return next(pattern.finditer(marked, start))


def _are_read(calls: Sequence[ToolCall]) -> bool:
    return all(isinstance(call.arguments, Mapping) for call in calls)


def _are_meant(calls: Sequence[ToolCall], tools: Tools) -> bool:
    """In some formats any word between the markers reads as a call, though it may be one of a sentence."""
    return _are_read(calls) and all(call.arguments or _is_offered(call.name, tools) for call in calls)


def _is_offered(name: str, tools: Tools) -> bool:
    return any(tool["function"]["name"] == name for tool in tools)


@dataclass(frozen=True)
class _Listed:
    """A body that gives one call or several, each as an object with its name and its arguments."""

    read: Callable[[str], Any]
    name: str  # a pattern that finds the name in a body that cannot be read

    def __call__(self, body: str, tools: Tools) -> list[ToolCall]:
        try:
            value = self.read(body)
            return [_call(each) for each in (value if isinstance(value, list) and value else [value])]
        except (ValueError, RecursionError):
            name = re.search(self.name, body)
            return [ToolCall(name[1] if name else "", body)]


@dataclass(frozen=True)
class _Named:
    """A body that gives a tool's name, and then its arguments."""

    pattern: str  # with the groups `name` and `arguments`
    read: Callable[[str, Schema], dict[str, Any]]

    def __call__(self, body: str, tools: Tools) -> list[ToolCall]:
        match = re.fullmatch(self.pattern, body, re.DOTALL)
        if match is None:
            return [ToolCall("", body)]
        name = match["name"].strip()
        text = match["arguments"].strip()
        try:
            return [ToolCall(name, self.read(text, _parameters(tools, name)))]
        except (ValueError, RecursionError):
            return [ToolCall(name, text)]


def _call(value: Any) -> ToolCall:
    call = arguments.as_object(value)
    if not isinstance(call.get("name"), str):
        raise ValueError("no name")
    given: Any = next((call[key] for key in _ARGUMENTS if call.get(key)), {})
    return ToolCall(call["name"], arguments.as_object(arguments.json_value(given) if isinstance(given, str) else given))


def _parameters(tools: Tools, name: str) -> Schema:
    functions = (tool["function"] for tool in tools)
    return next((function.get("parameters") or {} for function in functions if function["name"] == name), {})


_JSON = _Listed(arguments.json_value, r'"name"\s*:\s*"([^"]*)"')
_PYTHON = _Listed(arguments.python_calls, r"\A\[?([\w.-]+)\(")


def _bare_json(body: str, tools: Tools) -> list[ToolCall]:
    """With no marker before it, an object is an answer unless it has a call's keys alone, and a tool or arguments."""
    calls = _JSON(body.removeprefix(_PYTHON_TAG), tools)
    if body.startswith(_PYTHON_TAG):
        return calls
    try:
        value = arguments.json_value(body)
    except (ValueError, RecursionError):
        value = {}
    has_arguments = any(isinstance(value.get(key), dict) for key in _ARGUMENTS)
    is_call = value.keys() <= {"type", "name", *_ARGUMENTS} and (has_arguments or _is_offered(calls[0].name, tools))
    return calls if is_call else []


def _tagged(opening: str, closing: str, call: str, values: Tagged, frame: str = NEVER) -> CallFormat:
    return CallFormat(opening, closing, _Named(call, values), values.pattern, frame)


def json_between(opening: str, closing: str) -> CallFormat:
    """Calls in JSON, after one marker and before another, or else the reply's end."""
    return CallFormat(re.escape(opening), re.escape(closing) or r"\Z", _JSON)


HERMES = json_between("<tool_call>", "</tool_call>")
FORMATS = (
    HERMES,  # Qwen up to 3, and many others
    _tagged(  # Qwen3-Coder, Qwen3.5, Nemotron
        "<tool_call>",
        "</tool_call>",
        r"<function=(?P<name>[^>\n]*)>(?P<arguments>.*?)(?:</function>)?",
        Tagged(
            r"<parameter=(?P<key>[^>\n]*)>\n?",
            r"\n?</parameter>",
            r"<parameter=|(?:</function>\s*)?(?:</tool_call>|\Z)",
        ),
    ),
    _tagged(  # GLM, Laguna
        "<tool_call>",
        "</tool_call>",
        r"(?P<name>[\w.-]+)(?P<arguments>.*)",
        Tagged(r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>", "</arg_value>", "<arg_key>|</tool_call>"),
    ),
    _tagged(  # DeepSeek-V4, Muse
        r"<[^<>\n]{0,16}invoke (?=name=)",
        r"</[^<>\n]{0,16}invoke>",
        r'name="(?P<name>[^"\n]*)">(?P<arguments>.*)',
        Tagged(
            r'<[^<>\n]{0,16}parameter name="(?P<key>[^"\n]*)"(?: string="(?:(?P<string>true)|false)")?>',
            r"</[^<>\n]{0,16}parameter>",
            r"<[^<>\n]{0,16}parameter name=|</[^<>\n]{0,16}invoke>",
        ),
        frame=r"</?[^<>\n]{0,16}[ _]calls?>",
    ),
    CallFormat(  # Gemma-4
        r"<\|tool_call>",
        r"<tool_call\|>",
        _Named(r"call:(?P<name>[^{]*)(?P<arguments>.*)", arguments.gemma_object),
        arguments.GEMMA_STRING,
    ),
    CallFormat(  # gpt-oss, which names the tool before its channel or after
        r"to=functions\.(?=[^<]*<\|(?:channel|constrain|message)\|>)",
        r"(?=<\|(?:call|end)\|>)|\Z",
        _Named(r"(?P<name>[\w.-]+).*?<\|message\|>(?P<arguments>.*)", arguments.json_object),
    ),
    CallFormat(  # Mistral
        r"\[TOOL_CALLS\]",
        r"(?=\[TOOL_CALLS\])|\Z",
        _Named(r"(?P<name>[^\[]*)(?:\[CALL_ID\]\w*)?\[ARGS\](?P<arguments>.*)", arguments.json_object),
    ),
    CallFormat(  # Llama-3
        r'\A\s*(?=(?:<\|python_tag\|>)?\{\s*"(?:type|name|parameters)")',
        r"\Z",
        _bare_json,
    ),
    CallFormat(r"(?<![\w.-])[\w.-]*<\|content_invoke_tool_json\|>", r"<\|end_message\|>", _JSON),  # Inkling
    CallFormat("<function_calls>", "</function_calls>", _PYTHON, arguments.PYTHON_STRING),  # Olmo-3
    CallFormat(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", _PYTHON, arguments.PYTHON_STRING),  # LFM2
)
