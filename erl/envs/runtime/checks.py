"""Turns what a user's code returns or raises into plain values of bounded size."""

from __future__ import annotations

import copy
import dataclasses
import json
import math
import numbers
import os
import reprlib
import traceback
from collections.abc import Mapping
from typing import Any

from erl.envs.protocol import Start, Step
from erl.errors import InputError
from erl.system.loops import Aborted
from erl.system.schemas import BadSchema, check_schemas
from erl.system.secrets import redact
from erl.system.text import cut_middle
from erl.types import Message, ToolCall

LONGEST_TOKEN = 256  # characters; a text with more than this many for each token of the context cannot fit it

_IMMUTABLE = (str, int, float, type(None))
_LARGEST_NUMBER = 3.4e38  # the loss is computed in float32
_ERROR_CHARACTERS = 2000
_LONGEST_METRIC_NAME = 200
_LONGEST_ANSWER = 20_000  # characters; a reflection does not leak a longer one word for word


class EnvFault(Exception):
    """The machinery failed in one attempt: an outage, a kill, a time-out, or a grader that gave no verdict."""


class WrongType(Exception):
    """What a method must return, and what it did."""

    def __init__(self, wanted: str, got: object) -> None:
        super().__init__(f"must return {wanted}, not {type(got).__name__} ({reprlib.repr(got)[:60]})")


def described(error: BaseException, max_characters: int | None) -> str:
    """A model may read this, and what it reads it may repeat and be trained on."""
    error = original(error)
    return shortened(redact(f"{type(error).__name__}: {error}".removesuffix(": ")), max_characters)


def located(error: BaseException) -> str:
    """The exception, with the place where it was raised."""
    frames = traceback.extract_tb(original(error).__traceback__)
    place = f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})" if frames else ""
    return described(error, _ERROR_CHARACTERS) + place


def original(error: BaseException) -> BaseException:
    return error.__cause__ if isinstance(error, Aborted) and error.__cause__ else error


def shortened(text: str, max_characters: int | None) -> str:
    return text if max_characters is None else cut_middle(text, max_characters, " [{count:,} characters left out] ")


def copied_task(data: Mapping[str, Any]) -> dict[str, Any]:
    copied = copy.copy(data) if isinstance(data, dict) else dict(data)  # a row keeps its file and line
    copied.update((key, copy.deepcopy(value)) for key, value in data.items() if not isinstance(value, _IMMUTABLE))
    return copied


@dataclasses.dataclass(frozen=True)
class CheckedStart:
    """An `erl.Start` that can leave the process in which its tools live."""

    system: str
    observation: str
    gold: tuple[str, ...] = ()
    messages: tuple[Message, ...] = ()
    tools: tuple[dict[str, Any], ...] = ()  # their schemas
    schema: dict[str, Any] | None = None


def checked_start(start: object, max_characters: int | None = None) -> CheckedStart:
    """All but its tools. Where `messages` is a whole chat, its system prompt and its last question are taken out."""
    if not isinstance(start, Start):
        raise WrongType("an erl.Start", start)
    if not isinstance(start.messages, list | tuple):
        raise WrongType("a list as its messages", start.messages)
    system = _text(start.system, "system", max_characters)
    observation = _text(start.observation, "observation", max_characters)
    messages = [_message(message, max_characters) for message in start.messages]
    if messages and messages[0]["role"] == "system":
        system = "\n\n".join(filter(None, [system, messages.pop(0)["content"]]))
    if any(message["role"] == "system" for message in messages):
        raise WrongType("messages of which only the first is a system message", [each["role"] for each in messages])
    if messages and messages[-1]["role"] == "user" and not observation:
        observation = messages.pop()["content"]
    gold = tuple(shortened(str(answer), _LONGEST_ANSWER) for answer in _answers(start.gold))
    return CheckedStart(system, observation, gold, tuple(messages), schema=_schema(start.schema))


def checked_step(step: object, max_characters: int | None = None) -> Step:
    if not isinstance(step, Step):
        raise WrongType("an erl.Step", step)
    reward = _number(step.reward, "reward")
    if not abs(reward) <= _LARGEST_NUMBER:
        raise EnvFault(f"The reward is {reward}, and must be a number of at most {_LARGEST_NUMBER} in size.")
    return Step(
        _text(step.observation, "observation", max_characters),
        reward,
        _flag(step.done, "done"),
        None if step.success is None else _flag(step.success, "success"),
        _text(step.feedback, "feedback", max_characters),
        _metrics(step.metrics),
        None if step.mistake is None else _turn(step.mistake),
    )


def checked_reward(result: Any, scorer: str, max_characters: int | None = None) -> Step:
    """From what a user's function that scores returns: a reward, a reward and feedback, or a Step.

    Anything else is an InputError that begins with `scorer`.
    """
    try:
        return checked_step(result if isinstance(result, Step) else _as_step(result), max_characters)
    except WrongType as error:
        raise InputError(f"{scorer} {error}.") from None


def _as_step(result: Any) -> Step:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    reward, feedback = result if is_pair else (result, None)
    if not hasattr(reward, "__float__") or not isinstance(feedback, str | None):
        raise WrongType("a number, (number, text) or an erl.Step", result)
    if getattr(reward, "shape", ()) and math.prod(reward.shape) == 1:  # as a reward model gives it
        reward = reward.item()
    return Step(reward=reward, feedback=feedback or "")


def checked_plan(plan: object, max_characters: int | None = None) -> list[str | ToolCall] | None:
    if plan is None:
        return None
    if not isinstance(plan, list | tuple) or not all(isinstance(reply, str | Mapping) for reply in plan):
        raise WrongType("a list of replies, or None", plan)
    return [_text(reply, "reply", max_characters) if isinstance(reply, str) else _call(reply) for reply in plan]


def _schema(schema: object) -> dict[str, Any] | None:
    if schema is None:
        return None
    if not isinstance(schema, dict):
        raise WrongType("a dict as its schema, such as a pydantic model's model_json_schema()", schema)
    try:
        check_schemas([schema])
    except BadSchema as error:
        raise InputError(f"The schema of an erl.Start cannot be enforced: {error}.") from None
    return json.loads(json.dumps(schema))


def _answers(gold: object) -> list[object]:
    if gold is None:
        return []
    return list(gold) if isinstance(gold, list | tuple | set) else [gold]


def _message(given: object, max_characters: int | None) -> Message:
    if not isinstance(given, Mapping) or given.get("role") not in ("system", "user", "assistant", "tool"):
        raise WrongType("messages whose role is system, user, assistant or tool", given)
    content = "" if given.get("content") is None else given["content"]
    message: Any = {"role": given["role"], "content": _text(content, "message's content", max_characters)}
    for key in ("reasoning_content", "tool_call_id", "name"):
        if given.get(key):
            message[key] = _text(given[key], f"message's {key}", max_characters)
    calls = given.get("tool_calls") or ()
    for number, given_call in enumerate(calls):
        function = dataclasses.asdict(_call(given_call))
        call_id = str(given_call.get("id") or f"call{number:05}")
        message.setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})
    return message


def _call(given: Any) -> ToolCall:
    """From `{"name": ..., "arguments": ...}`, bare or under `function` as OpenAI has it."""
    try:
        function = given.get("function", given)
        arguments = function.get("arguments") or {}
        arguments = json.loads(arguments if isinstance(arguments, str) else json.dumps(arguments))
        return ToolCall(str(function["name"]), {**arguments})
    except (AttributeError, KeyError, TypeError, ValueError):
        raise WrongType("tool calls that have a `name`, and a JSON object as `arguments`", given) from None


def _metrics(metrics: object) -> dict[str, float]:
    """A value that is None, NaN or infinite was not measured."""
    if not isinstance(metrics, Mapping):
        raise WrongType("a dict of numbers as its metrics", metrics)
    measured = {}
    for name, value in metrics.items():
        if not isinstance(name, str) or not 0 < len(name) <= _LONGEST_METRIC_NAME or not name.isprintable():
            raise WrongType("a short line of text as a metric's name", name)
        if value is not None and abs(_number(value, f"metric {name}")) <= _LARGEST_NUMBER:
            measured[str(name)] = float(value)
    return measured


def _text(value: object, field: str, max_characters: int | None) -> str:
    if not isinstance(value, str):
        raise WrongType(f"text as its {field}", value)
    return shortened(str(value), max_characters)


def _number(value: Any, field: str) -> float:
    if isinstance(value, str) or not hasattr(value, "__float__") or getattr(value, "ndim", 0) != 0:
        raise WrongType(f"a number as its {field}", value)
    return float(value)


def _turn(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise WrongType("a turn's number, counted from 1, or None as its mistake", value)
    return int(value)


def _flag(value: Any, field: str) -> bool:
    dimensions = getattr(value, "ndim", 0)
    if dimensions or value not in (True, False):
        raise WrongType(f"True or False as its {field}", value)
    return bool(value)
