"""The one rule for how an attempt ends when a user's code does not return. docs/own-environment.md has its table.

What the model caused is a failure, and is trained: left out, the output that causes it would cost nothing.
What it could not help is a fault, and is not trained.
"""

from __future__ import annotations

import json
import re
import signal
import subprocess
import traceback
from collections.abc import Iterator

from erl.envs.runtime.checks import EnvFault, described, located, original
from erl.errors import InputError, RunError
from erl.system.processes.signal_use import SignalUse
from erl.system.secrets import redact
from erl.system.text import cut_middle
from erl.types import Crash

PASSED_ON = (SignalUse, EnvFault, InputError, RunError)  # by another process, for the trainer to raise

# The feedback on a reply that was to follow a schema or to call a tool. It fails, and no code is to blame.
UNFINISHED = "The length limit cut the reply off before it had the form that was asked for."

_TRACEBACK_CHARACTERS = 6000
_FEEDBACK_CHARACTERS = 800  # of a process's standard error
_READ_CHARACTERS = 1000  # of a message, for the signs of an outage

# An outage is known by names and words, since no client need be installed, and of another process there is only text.
_OUTAGE_CLASS = re.compile(
    r"(Connect|Connection(Refused|Reset|Aborted|Closed|Lost)?|Connector|Disconnected|BrokenPipe|Network|Proxy"
    r"|RemoteProtocol|Time[oO]ut|RateLimit|InternalServer|ServiceUnavailable|Overloaded|Memory)"
    r"(Error|Exception|Failure)$|^(ConnectionClosed|(Connect|Read|Write|Pool)Timeout|IncompleteRead|gaierror)$"
)
_OUTAGE_WORDS = re.compile(
    r"connection (refused|reset|aborted|timed out|(was |is )?(closed|lost))|(lost|closed the) connection"
    r"|(failed to|unable to|could not|couldn't|cannot|can't) (connect to|resolve host)"
    r"|network is unreachable|no route to host|failure in name resolution|socket hang up"
    r"|(operation|i/o|read) time(d )?out|deadline exceeded"
    r"|database is locked|no space left on device|too many open files"
    r"|\b(ECONN(REFUSED|RESET|ABORTED)|ETIMEDOUT|EAI_AGAIN)\b|StatusCode\.(UNAVAILABLE|DEADLINE_EXCEEDED)",
    re.IGNORECASE,
)
_STATUS = r"(401|402|408|429|5\d\d)\b"  # the key, the bill, or the server's load or health: no request can help them
_OUTAGE_STATUS = re.compile(
    rf"\b(HTTP( error)?|status([ _]code)?|error code|(client|server|returned) error|ClientResponseError)"
    rf"[:=]? ?'?{_STATUS}|\b{_STATUS} (client|server) error",
    re.IGNORECASE,
)
_QUOTED = re.compile(r"""(?<!\w)b?('.*?'|".*?")(?!\w)""", re.DOTALL)

# How Python, Java, Go, Rust and Node begin to report the error that ends them.
_REPORT = re.compile(
    r"(?<!exception:\n\n)(?<!exception occurred:\n\n)^(?! +\|).*Traceback \(most recent call last\):$"
    r"|^Exception in thread \"|^(?=panic: )|^thread .* panicked|^ *\^+\n\n",
    re.MULTILINE,
)
_ERROR_LINE = re.compile(r"^(?: +\| | +\[cause\]: |Caused by: |\tstatus = )?(?=[^\s|])(?:\w+\.)*(\w*).*", re.MULTILINE)
_ERROR_CLASS = re.compile(r"\w*(Error|Exception)")
_NO_NUMBER = re.compile(r"(?:invalid literal for int.*?|could not convert string to float): .(.*?)['\"]?")


def crash_of(error: BaseException) -> Crash:
    """For a tool or an agent, which act on the model's output: the failure that its exception amounts to.

    Raises EnvFault where the model could not help it, and InputError or RunError where the code asks to stop the run.
    """
    for each in _wrapped(error, contexts=False):
        if isinstance(each, InputError | RunError | EnvFault):
            raise each
    for each in _wrapped(error, contexts=True):
        if _is_outage(each):
            cause = "" if each is original(error) else f", from {described(each, _FEEDBACK_CHARACTERS)}"
            raise EnvFault(located(error) + cause) from error
    report = redact("".join(traceback.format_exception(original(error)))).strip()
    first = next(each for each in _wrapped(error, contexts=False) if not isinstance(each, BaseExceptionGroup))
    return Crash(type(first).__name__, located(first), _cut(report, _TRACEBACK_CHARACTERS))


def crash_of_grader(error: BaseException, reply: str | None) -> Crash:
    """As `crash_of`, for an `Env` or a reward. These judge the model, and without their verdict no reward is made up.

    So it is a fault, unless the exception itself shows that `reply` could not be read.
    """
    crash = crash_of(error)
    if reply is None or not _rejects(original(error), reply):
        raise EnvFault(crash.reason) from error
    return crash


def crash_of_process(status: int, errors: str) -> Crash:
    """As `crash_of`, for an agent's process that ended with no reward. `errors` is its standard error."""
    errors = redact(errors).strip()
    said = _cut(errors[-4 * _FEEDBACK_CHARACTERS :], _FEEDBACK_CHARACTERS)
    if number := killing_signal(status):
        hint = ", as happens when memory runs out" if number == signal.SIGKILL else ""
        raise EnvFault(f"The agent's process was killed by signal {number}{hint}. {said}".strip())
    reason = f"The agent exited with status {status}. {said}".strip()
    if _reports_outage(errors):
        raise EnvFault(reason)
    classes = [name for name, _ in _reported(errors) if _ERROR_CLASS.fullmatch(name)]
    return Crash(classes[-1] if classes else f"status {status}", reason, errors[-_TRACEBACK_CHARACTERS:])


def picklable(error: Exception) -> Exception:
    """One of PASSED_ON as its base class, since the trainer may not be able to rebuild a subclass."""
    return next(kind for kind in PASSED_ON if isinstance(error, kind))(str(error))


def killing_signal(status: int) -> int:
    """0 if the process ended by itself. A shell, and our keeper, pass on their child's signal as 128 and its number."""
    number = -status if status < 0 else status - 128
    return number if 0 < number < signal.NSIG else 0


def _wrapped(error: BaseException, contexts: bool) -> Iterator[BaseException]:
    """The exception and all that it holds, outermost first."""
    waiting: list[BaseException | None] = [original(error)]
    seen = set()
    while waiting:
        each = waiting.pop(0)
        if each is not None and id(each) not in seen:
            seen.add(id(each))
            yield each
            waiting += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
            waiting += [each.__cause__, each.__context__ if contexts else None]


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, KeyboardInterrupt) or any(_OUTAGE_CLASS.search(kind.__name__) for kind in type(error).__mro__):
        return True
    if isinstance(error, subprocess.CalledProcessError):
        errors = error.stderr or error.output or ""
        text = errors.decode(errors="replace") if isinstance(errors, bytes) else errors
        return bool(killing_signal(error.returncode)) or _reports_outage(text)
    holders = [error, vars(error).get("response")]
    statuses = [getattr(holder, name, None) for holder in holders for name in ("status_code", "status")]
    if status := next((each for each in statuses if isinstance(each, int)), None):
        return bool(re.fullmatch(_STATUS, str(int(status))))
    if _REPORT.search(str(error)):  # a child's traceback, whose source lines say nothing of what happened
        return _reports_outage(str(error))
    return _says_outage(str(error))


def _says_outage(message: str) -> bool:
    """What a message quotes may be the model's own words."""
    message = message[:_READ_CHARACTERS]
    quoted = [match.span() for match in _QUOTED.finditer(message)]
    signs = [*_OUTAGE_WORDS.finditer(message), *_OUTAGE_STATUS.finditer(message)]
    return any(not any(start < sign.start() < end for start, end in quoted) for sign in signs)


def _reports_outage(errors: str) -> bool:
    return any(_OUTAGE_CLASS.search(name) or _says_outage(line) for name, line in _reported(errors))


def _reported(errors: str) -> list[tuple[str, str]]:
    """The first word, and the whole, of each line that says what ended a process.

    Those are the lines of its last report that show no source or frame, or else its last line. What it logged
    before, it lived through.
    """
    errors = errors.rstrip()
    start = max((match.end() for match in _REPORT.finditer(errors)), default=errors.rfind("\n") + 1)
    return [(match[1], match[0]) for match in _ERROR_LINE.finditer(errors[start:])]


def _rejects(error: BaseException, reply: str) -> bool:
    """Whether it quotes the whole reply as a wrong value, or a part of it that is no number or no JSON."""
    reply = reply.strip().casefold()
    message = str(error).casefold()
    if isinstance(error, json.JSONDecodeError):
        return error.doc.strip().casefold() in reply if error.doc.strip() else not reply
    if isinstance(error, ValueError) and (number := _NO_NUMBER.fullmatch(message)):
        return number[1].strip() in repr(reply) if number[1].strip() else not reply
    return isinstance(error, ValueError | KeyError) and repr(reply) in message


def _cut(text: str, characters: int) -> str:
    return cut_middle(text, characters, " [...] ")
