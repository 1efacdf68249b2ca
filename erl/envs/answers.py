"""Gold answers: reading them from a row, and HotpotQA's official way to compare a reply with them."""

from __future__ import annotations

import contextlib
import datetime
import decimal
import json
import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

from erl.errors import InputError
from erl.system.nesting import deeper_than
from erl.tasks.files import Row
from erl.tasks.json_rows import MAX_DEPTH

_COLUMNS = ("answer", "answers", "golden_answers", "ground_truth", "target", "reward_model")
MIN_F1 = 0.3
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def normalize(text: str) -> str:
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split())


def exact_match(answer: str, gold: str) -> bool:
    return normalize(answer) == normalize(gold)


def f1_score(answer: str, gold: str) -> float:
    answer = normalize(answer)
    gold = normalize(gold)
    if answer != gold and {answer, gold} & {"yes", "no", "noanswer"}:
        return 0.0
    shared = (Counter(answer.split()) & Counter(gold.split())).total()
    return 2 * shared / (len(answer.split()) + len(gold.split())) if shared else 0.0


def answer_reward(answer: str, golds: Sequence[str]) -> float:
    """1 for an exact match with any gold answer; otherwise the best F1, if that reaches MIN_F1."""
    best = max(1.0 if exact_match(answer, gold) else f1_score(answer, gold) for gold in golds)
    return best if best >= MIN_F1 else 0.0


def gold_answers(row: Row, *, required: bool = True) -> list[str]:
    """Every answer that the row accepts."""
    value = row.need(*_COLUMNS) if required else row.find(*_COLUMNS)
    answers = _texts(value)
    if required and not answers:
        raise InputError(f"{row.where}: the answer must be text, a number or a list of them, not {value!r:.60}.")
    return answers


def nested(value: Any) -> Any:
    """The list or mapping that a CSV cell spells as JSON; any other value as it is."""
    if isinstance(value, str) and re.match(r'\[\s*[\[{"\]]|\{\s*"', value):
        with contextlib.suppress(ValueError, RecursionError):
            spelled = json.loads(value)
            if not deeper_than(spelled, MAX_DEPTH):
                return spelled
    return value


def _texts(value: Any) -> list[str]:
    inner = nested(value)
    if isinstance(inner, list):
        return [text for item in inner for text in _texts(item)]
    if isinstance(value, dict):  # SQuAD's {"text": [...]}, and verl's {"ground_truth": {"target": [...]}}
        return next((_texts(value[key]) for key in ("text", "ground_truth", "target") if key in value), [])
    if isinstance(value, float) and value.is_integer():  # pandas turns whole numbers into floats
        return [str(int(value))]
    if isinstance(value, str | int | float | decimal.Decimal | datetime.date) and str(value).strip():
        return [str(value).strip()]
    return []
