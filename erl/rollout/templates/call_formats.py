"""How the families of models write a tool call."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from erl.rollout.templates import arguments
from erl.rollout.templates.arguments import Schema, Tagged
from erl.rollout.templates.channels import NEVER
from erl.types import ToolCall

Tools = Sequence[Mapping[str, Any]]  # OpenAI's schemas: {"type": "function", "function": {...}}
BodyReader = Callable[[str, Tools], list[ToolCall]]


@dataclass(frozen=True)
class CallFormat:
    opening: str  # a pattern, as `closing` and `frame` are
    closing: str
    read_body: BodyReader  # of what stands between the two
    frame: str = NEVER  # what stands around all of a reply's calls

    def split(self, marked: str, tools: Tools, *, cut: bool) -> tuple[str, list[ToolCall]]:
        """The text beside the calls, and the calls. One that the length limit fell in is neither."""
        calls: list[ToolCall] = []

        def take(match: re.Match[str]) -> str:
            found = self.read_body(match["body"].strip(), tools)
            whole = match["closing"] or all(isinstance(call.arguments, Mapping) for call in found)
            if not cut or (match["closing"] is not None and whole):
                calls.extend(found)
            return ""

        text = re.sub(self._pattern, take, marked, flags=re.DOTALL)
        return re.sub(self.frame, "", text), calls

    def after_calls(self, marked: str) -> str:
        """What follows the first call and its frame."""
        match = re.search(self._pattern, marked, re.DOTALL)
        return re.sub(rf"\A\s*(?:{self.frame})", "", marked[match.end() :]) if match else ""

    @property
    def _pattern(self) -> str:
        return rf"(?:{self.opening})(?P<body>.*?)(?:(?P<closing>{self.closing})|\Z)"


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
    given: Any = next((call[key] for key in ("arguments", "parameters", "args") if call.get(key)), {})
    return ToolCall(call["name"], arguments.as_object(arguments.json_value(given) if isinstance(given, str) else given))


def _parameters(tools: Tools, name: str) -> Schema:
    functions = (tool["function"] for tool in tools)
    return next((function.get("parameters") or {} for function in functions if function["name"] == name), {})


_JSON = _Listed(arguments.json_value, r'"name"\s*:\s*"([^"]*)"')
_PYTHON = _Listed(arguments.python_calls, r"\A\[?([\w.-]+)\(")


def json_between(opening: str, closing: str) -> CallFormat:
    """Calls in JSON, after one marker and before another, or else the reply's end."""
    return CallFormat(re.escape(opening), re.escape(closing) or r"\Z", _JSON)


HERMES = json_between("<tool_call>", "</tool_call>")
FORMATS = (
    HERMES,  # Qwen up to 3, and many others
    CallFormat(  # Qwen3-Coder, Qwen3.5, Nemotron
        "<tool_call>",
        "</tool_call>",
        _Named(
            r"<function=(?P<name>[^>\n]*)>(?P<arguments>.*?)(?:</function>)?",
            Tagged(r"<parameter=(?P<key>[^>\n]*)>\n?(?P<value>.*?)\n?</parameter>"),
        ),
    ),
    CallFormat(  # GLM, Laguna
        "<tool_call>",
        "</tool_call>",
        _Named(
            r"(?P<name>[\w.-]+)(?P<arguments>.*)",
            Tagged(r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
        ),
    ),
    CallFormat(  # DeepSeek-V4, Muse
        r"<[^<>\n]{0,16}invoke (?=name=)",
        r"</[^<>\n]{0,16}invoke>",
        _Named(
            r'name="(?P<name>[^"\n]*)">(?P<arguments>.*)',
            Tagged(
                r'<[^<>\n]{0,16}parameter name="(?P<key>[^"\n]*)"(?: string="(?:(?P<string>true)|false)")?>'
                r"(?P<value>.*?)</[^<>\n]{0,16}parameter>"
            ),
        ),
        frame=r"</?[^<>\n]{0,16}[ _]calls?>",
    ),
    CallFormat(  # Gemma-4
        r"<\|tool_call>",
        r"<tool_call\|>",
        _Named(r"call:(?P<name>[^{]*)(?P<arguments>.*)", arguments.gemma_object),
    ),
    CallFormat(  # gpt-oss, which names the tool before its channel or after
        r"to=functions\.",
        r"(?=<\|(?:call|end)\|>)|\Z",
        _Named(r"(?P<name>[\w.-]+).*?<\|message\|>(?P<arguments>.*)", arguments.json_object),
    ),
    CallFormat(  # Mistral
        r"\[TOOL_CALLS\]",
        r"(?=\[TOOL_CALLS\])|\Z",
        _Named(r"(?P<name>[^\[]*)(?:\[CALL_ID\]\w*)?\[ARGS\](?P<arguments>.*)", arguments.json_object),
    ),
    CallFormat(r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*(?:"type": "function",\s*)?"name")', r"\Z", _JSON),  # Llama-3
    CallFormat(r"(?<![\w.-])[\w.-]*<\|content_invoke_tool_json\|>", r"<\|end_message\|>", _JSON),  # Inkling
    CallFormat("<function_calls>", "</function_calls>", _PYTHON),  # Olmo-3
    CallFormat(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", _PYTHON),  # LFM2
)
