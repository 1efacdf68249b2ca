"""The built-in reward functions of `table`. Their feedback says what kind of miss it was, never the answer."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from erl.envs.answers import answer_reward
from erl.envs.replies import final_answer
from erl.errors import InputError
from erl.system.text import warn_once

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d*\.\d+|\d+)(?:[eE][-+]?\d{1,3}\b)?")
_RIGHT = "The answer is correct."


def exact(reply: str, task: Mapping[str, Any]) -> tuple[float, str]:
    """Signs and inner punctuation count: -1.5 is not 15."""
    if _plain(final_answer(reply)) in map(_plain, task["answers"]) or _plain(reply) in map(_plain, task["answers"]):
        return 1.0, _RIGHT
    return 0.0, "The answer is wrong, or has words beside the expected ones."


def f1(reply: str, task: Mapping[str, Any]) -> tuple[float, str]:
    answer = final_answer(reply)
    reward = answer_reward(answer, task["answers"]) if answer else 0.0
    miss = f"The answer is partly right (word overlap {reward:.2f})." if reward else "The answer is wrong."
    return reward, _RIGHT if reward == 1 else miss


def number(reply: str, task: Mapping[str, Any]) -> tuple[float, str]:
    if not (found := _NUMBER.findall(final_answer(reply).replace("\u2212", "-"))):
        return 0.0, "The answer must be a number, written in digits."
    if _value(found[-1]) in map(Decimal, task["answers"]):
        return 1.0, _RIGHT
    return 0.0, "The last number in the answer is wrong."


def gold_number(answer: str, where: str) -> str:
    """The number that a gold answer spells, after GSM8K's #### if there is one."""
    text = answer.rpartition("####")[2].strip().replace("\u2212", "-").removeprefix("+")
    if not _NUMBER.fullmatch(text) or re.match(r"-?0\d*,", text):
        raise InputError(f"{where}: the answer {text!r:.60} is not a number written like -1234.5.")
    if re.fullmatch(r"-?\d+,\d{3}", text) and "####" not in answer:
        warn_once("A comma in an answer such as 1,234 is read as a thousands separator. Write decimals with a point.")
    return format(_value(text), "f")


def _value(text: str) -> Decimal:
    return Decimal(re.sub("[$,]", "", text))


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).removesuffix(".").strip('"*`')


REWARDS = {"exact": exact, "f1": f1, "number": number}
