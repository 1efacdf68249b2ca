"""Keeps credentials out of what is stored, shown or sent on. docs/runs.md says how they are recognised."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

from erl.errors import InputError
from erl.system.nesting import map_text

HIDDEN = "(hidden)"

_FRAGMENT = 16  # characters from either end of a secret by which it is still known after a cut
_NAMES = r"api[_-]?key|(access|secret)_key|(?<!os_)token|secret|password|authorization"
_SECRET_SETTING = re.compile(rf"(^|[._-])({_NAMES})$", re.I)
_SECRET_VARIABLE = re.compile(rf"({_NAMES}|passwd|passphrase|_pass|_pwd)(_?\d+)?$", re.I)
_DOUBTFUL_NAME = re.compile(r"(^|_)(key|token|secret|auth|credential|pat)s?(_|$)", re.I)  # S3_KEY names a file
_GENERATED = re.compile(r"(?<![a-z\d])(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{12}", re.I)
_MARKER = re.compile(r"<.*>|\[.*\]|[A-Z_ ]+|.*:")  # what a setting such as stop_token holds
_PLACEHOLDERS = {"pass", "passwd", "password", "pwd", "secret"}

_AGENTS_KEY = re.compile(r"erl-[0-9a-f]{24,48}")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_URL_LOGIN = re.compile(r"(?<=://)[^/\s:]*:[^/\s]*@")
_URL_USER = re.compile(r"://(?P<user>[\w.~%+-]*)(:(?P<password>[\w.~%+=!*^&@:-]+))?@")
_URL_PARAMETER = re.compile(
    r"[?&;][\w-]{0,32}(key|token|secret|password|signature|sig)=(?P<value>(?=[a-z_.~%+/-]*\d)[\w.~%+/-]{8,}=*)", re.I
)

_noted: set[str] = set()


def redact(text: str) -> str:
    """The text with `HIDDEN` in place of each secret."""
    return _hide_in_urls(redact_known(text))


def redact_known(text: str) -> str:
    """Hides only this process's own secrets. For text that is graded, where a made-up password may be the answer."""
    return _hide(text, _known())


def redacted(data: Any) -> Any:
    """Plain data with `redact` applied to all of its text."""
    known = _known()
    return map_text(lambda text: _hide_in_urls(_hide(text, known)), data)


def note_secret(value: str) -> None:
    """Have `redact` hide a value from now on, unless it could be an ordinary word."""
    if _is_distinct(value):
        _noted.add(value)


def note_secrets_in(settings: Any, name: str = "") -> None:
    """Have `redact` hide the credentials of a config."""
    if isinstance(settings, Mapping):
        for key, item in settings.items():
            note_secrets_in(item, str(key))
    elif isinstance(settings, list | tuple):
        for before, item in zip([name, *settings], settings, strict=False):
            is_flag = isinstance(before, str) and before.startswith("--")  # of a command
            note_secrets_in(item, before if is_flag else name)
    elif isinstance(settings, str):
        if settings.startswith("--"):
            name, _, settings = settings.partition("=")
        _noted.update(_secrets_in(name, settings, _SECRET_SETTING))


def without_secrets(value: Any, name: str = "", *, marked: bool = False) -> Any:
    """Settings as they may be shown or compared. What stands under a telling name is hidden however short it is.

    A URL loses its user and password. With `marked`, for settings that are read back, it has `HIDDEN` in their place.
    """
    if isinstance(value, dict):
        return {key: without_secrets(item, str(key), marked=marked) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(item, name, marked=marked) for item in value]
    if not isinstance(value, str):
        return value
    if _SECRET_SETTING.search(name):
        return HIDDEN
    return redact(_URL_LOGIN.sub(f"{HIDDEN}@", value) if marked else _URL_CREDENTIALS.sub("", value))


def refuse_hidden(value: Any, key: str) -> None:
    """A stored config has a word in place of each credential, and nothing may be handed that word as if it were one."""
    if isinstance(value, dict):
        for name, item in value.items():
            refuse_hidden(item, f"{key}.{name}")
    elif isinstance(value, list | tuple):
        for item in value:
            refuse_hidden(item, key)
    elif isinstance(value, str) and HIDDEN in value:
        raise InputError(
            f"{key} holds {HIDDEN}, which a run folder stores in place of a credential. Give it again: {key}=..."
        )


@contextlib.contextmanager
def redacting() -> Iterator[None]:
    """Redacts all that Python prints meanwhile, erl's log for any handler, and the exception that leaves."""
    make_record = logging.getLogRecordFactory()

    def make_redacted(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        if str(record.name).partition(".")[0] == "erl":
            record.msg, record.args = redact(record.getMessage()), ()
        return record

    logging.setLogRecordFactory(make_redacted)
    try:
        with _redacting_stream(sys.stdout), _redacting_stream(sys.stderr):
            yield
    except Exception as error:
        _redact_chain(error, seen=set())
        raise
    finally:
        logging.setLogRecordFactory(make_record)


@contextlib.contextmanager
def _redacting_stream(stream: Any) -> Iterator[None]:
    """The stream itself is changed, and not replaced, since libraries' log handlers already hold it."""
    if stream is None:  # the program was started with it closed
        yield
        return
    write = stream.write
    stream.write = lambda text: write(redact(text) if isinstance(text, str) else text)
    try:
        yield
    finally:
        stream.write = write


def _redact_chain(error: BaseException | None, seen: set[int]) -> None:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    error.args = tuple(redact(each) if isinstance(each, str) else each for each in error.args)
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for linked in (error.__cause__, error.__context__, *members):
        _redact_chain(linked, seen)


def _known() -> tuple[str, ...]:
    """The variables are read every time, since a user's code may load a .env file at any moment."""
    return _spellings(tuple(os.environ.items()), frozenset(_noted))


@functools.lru_cache(1)
def _spellings(variables: Iterable[tuple[str, str]], noted: Iterable[str]) -> tuple[str, ...]:
    """Of every secret: as it is, in a URL and in JSON. The longest come first, as one may hold another."""
    secrets = {*noted, *(each for name, value in variables for each in _secrets_in(name, value, _SECRET_VARIABLE))}
    spellings = {
        spelling
        for secret in secrets
        for spelling in (secret, quote(secret, safe="", errors="replace"), json.dumps(secret)[1:-1])
    }
    return tuple(sorted(spellings, key=lambda spelling: (-len(spelling), spelling)))


def _secrets_in(name: str, value: str, telling: re.Pattern[str]) -> list[str]:
    """Those that a variable or a setting holds, and that can be told from ordinary text."""
    found = [unquote(value[start:end]) for start, end in _credentials_in_urls(value)]
    may_be_key = telling is _SECRET_VARIABLE and _DOUBTFUL_NAME.search(name) and not os.path.exists(value)
    if telling.search(name) or (may_be_key and _GENERATED.search(value)):
        whole = re.sub(r"^(Bearer|Basic|Token) ", "", value.strip())
        found += [whole, *(part.strip() for part in whole.split(",") if _GENERATED.search(part))]
    return list(filter(_is_distinct, found))


def _is_distinct(value: str) -> bool:
    """Not so `EMPTY`, `postgres` or `<|end_of_turn|>`, whose hiding would damage other text."""
    if HIDDEN in value or _MARKER.fullmatch(value):
        return False
    is_mixed = any(map(str.isdigit, value)) and any(map(str.isalpha, value))
    return len(value) >= (8 if is_mixed else 12)


def _hide(text: str, secrets: Iterable[str]) -> str:
    present = [secret for secret in secrets if secret[:_FRAGMENT] in text or secret[-_FRAGMENT:] in text]
    for secret in present:  # before any fragment, since two keys may begin alike
        text = text.replace(secret, HIDDEN)
    for secret in present:
        for length in reversed(range(_FRAGMENT, len(secret))):
            text = text.replace(secret[:length], HIDDEN).replace(secret[-length:], HIDDEN)
    return _AGENTS_KEY.sub(HIDDEN, text) if "erl-" in text else text


def _hide_in_urls(text: str) -> str:
    pieces = []
    position = 0
    for start, end in _credentials_in_urls(text):
        if start >= position:
            pieces += [text[position:start], HIDDEN]
        position = max(position, end)
    return "".join([*pieces, text[position:]]) if pieces else text


def _credentials_in_urls(text: str) -> list[tuple[int, int]]:
    """Their spans, in order."""
    spans = [match.span("value") for match in _URL_PARAMETER.finditer(text)] if "=" in text else []
    for match in _URL_USER.finditer(text):
        if _GENERATED.search(match["user"]):  # a token in a user's place
            spans.append(match.span("user"))
        if match["password"] and match["password"].lower() not in _PLACEHOLDERS:
            spans.append(match.span("password"))
    return sorted(spans)
