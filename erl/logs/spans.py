"""OpenTelemetry's GenAI spans and events, in OTLP's JSON or as the SDK's console exporters write them."""

from __future__ import annotations

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from erl.agents.endpoint.requests import (
    Body,
    Refusal,
    function_call,
    function_tool,
    objects,
    optional,
    read_arguments,
    required,
    with_developer_as_system,
)
from erl.errors import InputError, warn_once
from erl.logs.joining import CUT_OFF, NOT_TEXT, SEVERAL_REPLIES, Joiner, LoggedCall, unusable_reply
from erl.logs.marks import is_word
from erl.tasks.chats import decoded
from erl.tasks.files import Row, column_name
from erl.types import Message

_INPUT = "gen_ai.input.messages"
_OUTPUT = "gen_ai.output.messages"
_MODEL_CALLS = ("chat", "generate_content", "text_completion")
_REPEATS = ("invoke_agent", "invoke_workflow", "execute_tool", "fetch_response")  # operations that repeat a call
_MARKS = ("reward", "label", "feedback")
_OTLP_LEVELS = ("resourceSpans", "resourceLogs", "scopeSpans", "scopeLogs")
_NESTED = {"context", "attributes", "events"}  # a table keeps these as JSON in a string
_TEMPLATE_TOKENS = 200  # more than a template adds to a prompt, whose own tokens are a byte or more each
_METRICS = ("resourceMetrics", "resource_metrics")

SpanId = tuple[str, str]  # the trace's id and the span's


@dataclass(frozen=True)
class _Record:
    """A span, or an event of the span with this id."""

    id: SpanId
    attributes: Body
    parent: str | None = None  # None for an event
    time: float | None = None


@dataclass(frozen=True)
class _Verdict:
    """What an evaluation, or a span's own `reward`, `label` and `feedback`, say of a reply."""

    where: str
    marks: Body
    span: SpanId
    response_id: str = ""
    name: str | None = None  # of the evaluation


class _Unusable(Exception):
    """The reason."""


def is_telemetry(row: Row) -> bool:
    keys = row.values.keys()
    is_console_form = "attributes" in keys and ("context" in keys or "span_id" in keys)
    return is_console_form or not keys.isdisjoint((*_OTLP_LEVELS, *_METRICS))


class Spans:
    """An evaluation may come long after its span, so replies get their marks in `finish`."""

    def __init__(self, joiner: Joiner, key: str, evaluation: str | None) -> None:
        self._joiner = joiner
        self._key = key
        self._evaluation = evaluation
        self._replies: dict[SpanId, LoggedCall] = {}  # of the calls that have their messages, but without those
        self._without_messages: dict[SpanId, LoggedCall] = {}
        self._parents: dict[SpanId, str] = {}
        self._verdicts: list[_Verdict] = []
        self._conversations: set[str] = set()
        self._first_place = ""
        self._first_without_history = ""  # of the Responses API
        self._shows_history = False

    def add(self, row: Row) -> None:
        self._first_place = self._first_place or row.where
        nested = {name: decoded(value) for name, value in row.values.items() if name in _NESTED}
        try:
            for record in _records(row.values | nested):
                self._add(record, row.where)
        except Refusal as refusal:
            raise InputError(f"{row.where}: {refusal.message}") from refusal

    def finish(self) -> None:
        if self._first_place and not self._replies:
            raise InputError(
                f"{self._first_place}: no span here or after has {_INPUT}. Record them by running the agent with "
                "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY and "
                "OTEL_SEMCONV_STABILITY_OPT_IN=gen_ai_latest_experimental."
            )
        if self._first_without_history and not self._shows_history:
            warn_once(
                f"No span of the Responses API holds a history (the first is {self._first_without_history}), so each "
                "is read as a first turn. If the agent sends previous_response_id, log its requests and responses."
            )
        for span, call in self._without_messages.items():
            if span not in self._replies:
                self._add_call(span, replace(call, reply=unusable_reply("its messages were not recorded")))
        self._mark()

    def _add(self, record: _Record, where: str) -> None:
        attributes = record.attributes
        if record.parent:
            self._parents[record.id] = record.parent
        if marks := {name: attributes[name] for name in _MARKS if name in attributes}:
            self._verdicts.append(_Verdict(where, marks, record.id, _text(attributes, "gen_ai.response.id")))
        if "gen_ai.evaluation.name" in attributes:
            self._verdicts.append(_evaluation(record, where))
        has_messages = bool(attributes.get(_INPUT))
        operation = column_name(_text(attributes, "gen_ai.operation.name")) or ("chat" if has_messages else "")
        if has_messages and operation not in (*_MODEL_CALLS, *_REPEATS):
            problem = f"spans of the operation {operation!r:.60} are left out, as it is none of {_MODEL_CALLS}"
            warn_once(f"{where}: {problem}.", topic=problem)
        span = record.id if record.id[1].strip("0") else (where, str(len(self._replies)))  # events need no span
        if operation not in _MODEL_CALLS or span in self._replies:  # as an event too, or exported twice
            return
        call = LoggedCall(
            f"{where}, span {record.id[1]:.16}",
            conversation=_text(attributes, "gen_ai.conversation.id") or _text(attributes, "session.id"),
            response_id=_text(attributes, "gen_ai.response.id"),
            previous_id=_text(attributes, "gen_ai.request.previous_response.id"),
            time=record.time,
        )
        if has_messages:
            self._add_call(span, self._with_messages(call, attributes))
        elif record.parent is not None and "error.type" not in attributes:
            self._without_messages[span] = call

    def _add_call(self, span: SpanId, call: LoggedCall) -> None:
        self._joiner.add(call)
        self._replies[span] = replace(call, messages=(), instructions="", tools=())
        self._conversations.add(call.conversation)

    def _with_messages(self, call: LoggedCall, attributes: Body) -> LoggedCall:
        try:
            messages = with_developer_as_system(_messages(attributes, _INPUT))
            instructions = _message(_attribute(attributes, "gen_ai.system_instructions"), "system")["content"]
            call = replace(call, messages=messages, instructions=instructions, tools=_tools(attributes))
            if attributes.get("openai.api.type") == "responses":
                self._check_history(call, attributes.get("gen_ai.usage.input_tokens"))
            return replace(call, reply=_reply(attributes))
        except _Unusable as reason:
            return replace(call, messages=(), reply=unusable_reply(str(reason)))

    def _check_history(self, call: LoggedCall, input_tokens: Any) -> None:
        """The Responses API can keep the history, and OpenTelemetry's own instrumentation does not say when it did."""
        roles = {message["role"] for message in call.messages}
        most_tokens = len(json.dumps([call.instructions, call.messages, call.tools])) + _TEMPLATE_TOKENS
        read_more = isinstance(input_tokens, int) and input_tokens > most_tokens
        if call.previous_id or "assistant" in roles:
            self._shows_history = True
        elif read_more or "tool" in roles or (call.conversation and call.conversation in self._conversations):
            raise _Unusable("the server kept its history, which the span does not hold")
        else:
            self._first_without_history = self._first_without_history or call.where

    def _mark(self) -> None:
        """A verdict on a span that holds several calls goes to the last, as one on a chat goes to its last reply."""
        answered = sorted(
            ((span, call) for span, call in self._replies.items() if call.reply is not None),
            key=lambda pair: pair[1].time or 0,
        )
        last_within = {each: call for span, call in answered for each in self._enclosing(span)}
        by_response = defaultdict(list)
        for _, call in answered:
            by_response[call.response_id].append(call)
        lost = []
        for verdict in self._chosen_verdicts():
            named = by_response[verdict.response_id] if verdict.response_id else []
            judged = named[0] if len(named) == 1 else last_within.get(verdict.span)
            if judged is None or judged.reply is None or (verdict.response_id and not named):
                lost.append(verdict.where)
                continue
            if verdict.marks.keys() - {"feedback"}:  # a later vote takes the place of an earlier one
                judged.reply.pop("reward", None)
                judged.reply.pop("label", None)
            judged.reply.update(verdict.marks, where=verdict.where)
        if lost:
            warn_once(f"{len(lost):,} evaluations are of no one reply in the logs (the first is {lost[0]}).")

    def _enclosing(self, span: SpanId) -> set[SpanId]:
        spans = set()
        while span not in spans:
            spans.add(span)
            span = (span[0], self._parents.get(span, span[1]))
        return spans

    def _chosen_verdicts(self) -> list[_Verdict]:
        """Evaluations differ in what they measure, and in whether more is better."""
        names = sorted({verdict.name for verdict in self._verdicts if verdict.name is not None})
        listed = f"{', '.join(map(repr, names)):.200}" or "none"
        if self._evaluation is not None and self._evaluation not in names:
            raise InputError(f"{self._key}.evaluation: the logs have no {self._evaluation!r}. They have {listed}.")
        if self._evaluation is None and len(names) > 1:
            raise InputError(
                f"{self._first_place}: the logs have the evaluations {listed}. "
                f"Name the one that says whether a reply was good in {self._key}.evaluation."
            )
        if self._evaluation is None and names:
            warn_once(
                f"The evaluation {listed} is taken to say whether a reply was good, with more as better. "
                f"Confirm it in {self._key}.evaluation."
            )
        chosen = (None, self._evaluation) if self._evaluation else (None, *names)
        return [verdict for verdict in self._verdicts if verdict.name in chosen]


def _records(holder: Body) -> Iterator[_Record]:
    for level in _OTLP_LEVELS:
        for inner, _ in _listed(holder, level):
            yield from _records(inner)
    for given, _ in _listed(holder, "spans") + _listed(holder, "logRecords"):
        span = (_text(given, "traceId"), _text(given, "spanId"))
        is_span = "spans" in holder
        nanoseconds = _text(given, "startTimeUnixNano" if is_span else "timeUnixNano")
        time = int(nanoseconds) / 1e9 if nanoseconds.isdecimal() else None
        parent = _text(given, "parentSpanId") if is_span else None
        yield _Record(span, _key_values(given, "attributes"), parent, time)
        for event, _ in _listed(given, "events"):
            yield _Record(span, _key_values(event, "attributes"), time=time)
    if "attributes" in holder:
        context = optional(holder, "context", dict) or holder
        span = (_text(context, "trace_id").removeprefix("0x"), _text(context, "span_id").removeprefix("0x"))
        parent = _text(holder, "parent_id").removeprefix("0x") if "context" in holder else None
        time = _seconds(_text(holder, "start_time") or _text(holder, "timestamp"))
        yield _Record(span, optional(holder, "attributes", dict) or {}, parent, time)
        for event, place in _listed(holder, "events"):
            yield _Record(span, optional(event, "attributes", dict, place) or {}, time=time)


def _key_values(holder: Body, name: str) -> Body:
    pairs = _listed(holder, name)
    return {required(pair, "key", str, at): _any_value(optional(pair, "value", dict, at) or {}) for pair, at in pairs}


def _any_value(value: Body) -> Any:
    """OTLP wraps each value in an object that names its type, and writes a 64-bit integer as text."""
    if (array := optional(value, "arrayValue", dict)) is not None:
        return [_any_value(item) for item, _ in _listed(array, "values")]
    if (mapping := optional(value, "kvlistValue", dict)) is not None:
        return _key_values(mapping, "values")
    if _text(value, "intValue").removeprefix("-").isdecimal():
        return int(value["intValue"])
    return next(iter(value.values()), None)


def _seconds(timestamp: str) -> float | None:
    try:
        return datetime.fromisoformat(timestamp).timestamp()
    except ValueError:
        return None


def _evaluation(record: _Record, where: str) -> _Verdict:
    """A label such as "relevant" says nothing to us, so the score counts in its place."""
    attributes = record.attributes
    label = attributes.get("gen_ai.evaluation.score.label")
    score = attributes.get("gen_ai.evaluation.score.value")
    marks = {"label": label} if score is None or is_word(label) else {"reward": score}
    marks["feedback"] = attributes.get("gen_ai.evaluation.explanation")
    given = {name: value for name, value in marks.items() if value is not None}
    span = (record.id[0], record.parent) if record.parent else record.id  # some libraries write an event as a span
    response_id = _text(attributes, "gen_ai.response.id")
    return _Verdict(where, given, span, response_id, _text(attributes, "gen_ai.evaluation.name"))


def _reply(attributes: Body) -> Body | None:
    if "error.type" in attributes:
        return None
    if attributes.get("gen_ai.request.choice.count") not in (None, 1):
        raise _Unusable(SEVERAL_REPLIES)
    outputs = _attribute(attributes, _OUTPUT)
    reply: Body = dict(_message(_parts(outputs), "assistant"))
    reasons = [output.get("finish_reason") for output, _ in outputs]
    if any(reason in CUT_OFF for reason in reasons):
        reply["finish_reason"] = "length"
    own = {name: value for name, value in attributes.items() if "." not in name and name not in _MARKS}
    return reply | {"columns": own}


def _messages(attributes: Body, name: str) -> list[Message]:
    """A reply's thought, text and calls may each stand as a message, and a user's message may hold tools' results."""
    messages = []
    with_roles = [(required(given, "role", str, at), (given, at)) for given, at in _attribute(attributes, name)]
    for role, stretch in itertools.groupby(with_roles, lambda pair: pair[0]):
        listed = [message for _, message in stretch]
        for parts in map(_parts, [listed] if role == "assistant" else ([message] for message in listed)):
            results = [_result(part) for part, _ in parts if part.get("type") == "tool_call_response"]
            others = [(part, at) for part, at in parts if part.get("type") != "tool_call_response"]
            messages += results
            if others or not results:
                messages.append(_message(others, role))
    return messages


def _parts(messages: list[tuple[Body, str]]) -> list[tuple[Body, str]]:
    return [part for message, at in messages for part in objects(message.get("parts"), f"{at}.parts")]


def _message(parts: list[tuple[Body, str]], role: str) -> Message:
    by_type = defaultdict(list)
    for part, at in parts:
        by_type[required(part, "type", str, at)].append((part, at))
    if by_type.keys() - {"text", "reasoning", "tool_call"}:
        raise _Unusable(NOT_TEXT)
    text = [required(part, "content", str, at) for part, at in by_type["text"]]
    reasoning = [required(part, "content", str, at) for part, at in by_type["reasoning"]]
    message = Message(role=role, content="\n".join(filter(None, text)))
    if any(reasoning):
        message["reasoning_content"] = "\n".join(reasoning)
    if by_type["tool_call"]:
        message["tool_calls"] = [_call(part, at) for part, at in by_type["tool_call"]]
    return message


def _call(part: Body, where: str) -> Body:
    arguments = part.get("arguments")
    if not isinstance(arguments, dict):
        arguments = read_arguments(arguments if isinstance(arguments, str) else json.dumps(arguments or {}))
    return function_call(_text(part, "id"), required(part, "name", str, where), arguments)


def _result(part: Body) -> Message:
    result = part.get("response", part.get("result"))
    if result and isinstance(result, list) and all(map(_is_text_part, result)):
        result = "\n".join(str(each["text"]) for each in result)  # the API's own parts
    text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    return Message(role="tool", content=text, tool_call_id=_text(part, "id"))


def _is_text_part(given: Any) -> bool:
    return isinstance(given, dict) and given.get("type") in ("text", "input_text") and "text" in given


def _tools(attributes: Body) -> list[Body]:
    tools = []
    for given, at in _attribute(attributes, "gen_ai.tool.definitions"):
        if given.get("type", "function") != "function":
            raise _Unusable(NOT_TEXT)
        function = optional(given, "function", dict, at) or given
        parameters = optional(function, "parameters", dict, at) or optional(function, "input_schema", dict, at)
        tools.append(function_tool(required(function, "name", str, at), parameters, function, at))
    return tools


def _attribute(attributes: Body, name: str) -> list[tuple[Body, str]]:
    """An event holds the objects themselves, and a span holds them as JSON in a string."""
    value = attributes.get(name) or []
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            if value.startswith("[{") and not value.endswith("}]"):
                raise _Unusable("its messages were cut short, as OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT does") from error
            raise Refusal(f"{name} is not valid JSON: {error}.") from error
    return objects(value, name)


def _listed(holder: Body, name: str) -> list[tuple[Body, str]]:
    return objects(holder.get(name) or [], name)


def _text(holder: Body, name: str) -> str:
    return "" if holder.get(name) is None else str(holder[name])
