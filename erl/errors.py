"""What a user is told: the two failures, in one message without a traceback, and warnings that are said once."""

import difflib
import importlib.util
import logging
from collections.abc import Hashable, Iterable

log = logging.getLogger(__name__)

_warned: set[Hashable] = set()


class InputError(Exception):
    """The user's input is wrong. The message names the file, line or key, and the way out. Commands exit with 2."""


class RunError(Exception):
    """The run cannot go on, for a reason that the message gives. Commands exit with 1."""


def warn_once(message: str, topic: Hashable = None) -> None:
    """Once a job for each topic. Without one, the message is its own topic."""
    topic = message if topic is None else topic
    if topic not in _warned:
        _warned.add(topic)
        log.warning(message)


def forget_warnings() -> None:
    """At the start of a job, since a program may run several."""
    _warned.clear()


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or lists them all when none is near."""
    known = list(known)
    if nearest := difflib.get_close_matches(word, known, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(known)}." if known else "None is taken here."


def require_extra(module: str, extra: str, needed_by: str) -> None:
    """Refuse, with the command that installs it, when an optional package is missing. Imports nothing."""
    if importlib.util.find_spec(module) is None:
        raise InputError(
            f'{needed_by} needs {module}, which is not installed. In the erl checkout, run: pip install ".[{extra}]"'
        )
