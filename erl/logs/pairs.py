"""Rows that hold a request and its response, of Chat Completions, Responses or Anthropic's Messages."""

from __future__ import annotations

from dataclasses import replace
from types import ModuleType
from typing import Any

from erl.agents.endpoint import anthropic_messages, chat_completions, responses
from erl.agents.endpoint.requests import Body, Refusal, optional
from erl.errors import InputError, warn_once
from erl.logs.joining import (
    CONVERSATION_COLUMNS,
    CUT_OFF,
    NOT_TEXT,
    OF_A_REPLY,
    SEVERAL_REPLIES,
    Joiner,
    LoggedCall,
    unusable_reply,
)
from erl.tasks.chats import decoded
from erl.tasks.files import Row, column_name

REQUEST_COLUMNS = ("request", "request_body")

_RESPONSE_COLUMNS = ("response", "response_body")
_MARKS = OF_A_REPLY - {"success"}  # a proxy's says only that it answered
_BODIES = {*REQUEST_COLUMNS, *_RESPONSE_COLUMNS, "messages", "tools", "system"}
_APIS = {"choices": chat_completions, "output": responses, "content": anthropic_messages}  # by where the reply stands


def is_pair(row: Row) -> bool:
    """Some proxies put the request's fields in the row itself. A chat's `request` may be any text."""
    return any(isinstance(decoded(row.find(*names)), dict) for names in (REQUEST_COLUMNS, _RESPONSE_COLUMNS))


class Pairs:
    def __init__(self, joiner: Joiner) -> None:
        self._joiner = joiner
        self._latest: dict[str, str] = {}  # by conversation that a server keeps, its last response's id
        self._unanswered: list[str] = []  # where such requests stand

    def add(self, row: Row) -> None:
        request = _body(row, REQUEST_COLUMNS) or row.values
        response = _body(row, _RESPONSE_COLUMNS) or {}
        api = next((api for key, api in _APIS.items() if response.get(key) is not None), None)
        if api is None and response and not response.get("error"):
            raise InputError(
                f"{row.where}: `response` has none of {', '.join(_APIS)} and error, so it is no response of "
                "Chat Completions, Responses or Messages."
            )
        call = LoggedCall(row.where, conversation=str(row.find(*CONVERSATION_COLUMNS) or ""), time=_time(response))
        try:
            if api is None or response.get("error"):
                self._unanswered.append(row.where)
                call = self._failed(call, request)
            else:
                reply = dict(api.read_reply(response)) | _ending(response) | _own_columns(row)
                call = replace(self._asked(call, api, request), reply=reply, response_id=str(response.get("id") or ""))
        except Refusal as refusal:
            if not (refusal.param or "").endswith(".type"):
                raise InputError(f"{row.where}: {refusal.message}") from refusal
            call = replace(call, reply=unusable_reply(NOT_TEXT))
        if call.reply is not None and _continues_a_thread(request):
            call = replace(call, reply=unusable_reply("it continues a thread, whose prompt and tools the server kept"))
        if kept := _kept_conversation(request):
            call = replace(call, conversation=kept, previous_id=self._latest.get(kept, ""))
            if call.reply is not None:
                self._latest[kept] = str(response.get("id"))
        self._joiner.add(call)

    def finish(self) -> None:
        if places := self._unanswered:
            warn_once(f"{len(places):,} logged requests have no `response`, or an error (the first is {places[0]}).")

    def _asked(self, call: LoggedCall, api: ModuleType, request: Body) -> LoggedCall:
        if api is responses:
            instructions = optional(request, "instructions", str) or ""
            previous_id = optional(request, "previous_response_id", str) or ""
            call = replace(call, instructions=instructions, previous_id=previous_id)
        messages = api.read_messages(request | {"instructions": None})
        if not messages:
            raise Refusal("the request holds no message.")
        return replace(call, messages=messages, tools=api.read_tools(request))

    def _failed(self, call: LoggedCall, request: Body) -> LoggedCall:
        """It has no reply, but it still says what the user made of the one before."""
        if "input" in request:
            return self._asked(call, responses, request)
        for api in (chat_completions, anthropic_messages):
            try:
                return self._asked(call, api, request)
            except Refusal:
                continue  # it is the other API's, or it is why the request failed
        return call


def _body(row: Row, names: tuple[str, ...]) -> Body | None:
    """Batch files and HTTP logs wrap it, with the address or the status beside it."""
    value = decoded(row.find(*names))
    if isinstance(value, dict) and "body" in value:
        value = decoded(value["body"])
    if value is not None and not isinstance(value, dict):
        raise InputError(
            f"{row.where}: `{names[0]}` must be the API's JSON object, not {value!r:.60}. "
            "Of a stream, log the response that its events add up to."
        )
    return value


def _ending(response: Body) -> dict[str, str]:
    choices = response.get("choices") or [{}]
    if len(choices) > 1:
        return {"unusable": SEVERAL_REPLIES}
    reasons = (choices[0].get("finish_reason"), response.get("stop_reason"), response.get("status"))
    return {"finish_reason": "length"} if any(reason in CUT_OFF for reason in reasons) else {}


def _own_columns(row: Row) -> dict[str, Any]:
    """A row's marks are its reply's."""
    marks = {name: value for name, value in row.values.items() if column_name(name) in _MARKS}
    others = {name: value for name, value in row.values.items() if column_name(name) not in _MARKS | _BODIES}
    return marks | {"columns": others}


def _continues_a_thread(request: Body) -> bool:
    """Anthropic's, where the request holds only the newest message."""
    thread = request.get("thread")
    return isinstance(thread, dict) and thread.get("type") == "continue"


def _kept_conversation(request: Body) -> str:
    conversation = request.get("conversation") if "input" in request else None
    return str((conversation.get("id") if isinstance(conversation, dict) else conversation) or "")


def _time(response: Body) -> float | None:
    created = response.get("created", response.get("created_at"))
    return created if isinstance(created, int | float) else None
