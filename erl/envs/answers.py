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
_ARITHMETIC = re.compile(r"[+^<>=\\]|\d!|[\d)] ?[-/*:]|(?:[/*]| -) ?[\d(]|(?<!\w)-\S|-\(|\b\d*[a-z] ?[-/*] ?\d*[a-z]\b")


def normalize(text: str) -> str:
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split())


def exact_match(answer: str, gold: str) -> bool:
    return normalize(answer) == normalize(gold) and _lost(answer) == _lost(gold)


def _lost(text: str) -> list[str]:
    """What `normalize` and a bag of words lose of a value: -1.5 is not 15, 3 - 5 is not 5 - 3, and A is not "the"."""
    text = re.sub(r"(?<=\d),(?=\d{3})|(?<=[a-z]{2}),|\bthe\b(?=.)|[\"'`]", "", text.lower()).strip(" .")
    if _ARITHMETIC.search(text) or not normalize(text):
        return ["".join(text.split())]
    return re.findall(r"\d*\.?\d+", text)


def f1_score(answer: str, gold: str) -> float:
    answer = normalize(answer)
    gold = normalize(gold)
    if answer != gold and {answer, gold} & {"yes", "no", "noanswer"}:
        return 0.0
    shared = (Counter(answer.split()) & Counter(gold.split())).total()
    return 2 * shared / (len(answer.split()) + len(gold.split())) if shared else 0.0


def answer_reward(answer: str, golds: Sequence[str]) -> float:
    """1 for an exact match with any gold answer; otherwise the best F1, if that reaches MIN_F1."""
    scores = [(1.0 if exact_match(answer, gold) else f1_score(answer, gold), gold) for gold in golds]
    best = max((score for score, gold in scores if score < 1 or _lost(answer) == _lost(gold)), default=0.0)
    return best if best >= MIN_F1 else 0.0


def gold_answers(row: Row, *, required: bool = True) -> list[str]:
    """Every answer that the row accepts."""
    value = row.need(*_COLUMNS) if required else row.find(*_COLUMNS)
    answers = _texts(value)
    groups = [item for item in value if isinstance(item, list)] if isinstance(value, list) else []
    if required and any(isinstance(item, str) for group in groups for item in group):
        raise InputError(
            f"{row.where}: the answer {value!r:.60} may be one grid, or groups of accepted answers. "
            "Write a grid as text, and accepted answers as one flat list."
        )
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
    """A flat list holds alternatives. A list of lists is one answer, such as a grid."""
    items = nested(value)
    if isinstance(items, list) and not any(isinstance(item, list) for item in items):
        texts = [text for item in items for text in (_texts(item) if isinstance(item, dict) else _text(item))]
        if texts or not items or items is value:
            return texts
    if isinstance(value, list):
        return [json.dumps(value, ensure_ascii=False, default=str)]
    if isinstance(value, dict):  # SQuAD's {"text": [...]}, and verl's {"ground_truth": {"target": [...]}}
        return next((_texts(value[key]) for key in ("text", "ground_truth", "target") if key in value), [])
    return _text(value)


def _text(value: Any) -> list[str]:
    if isinstance(value, float) and value.is_integer():  # pandas turns whole numbers into floats
        return [str(int(decimal.Decimal(str(value))))]
    if isinstance(value, str | int | float | decimal.Decimal | datetime.date) and str(value).strip():
        return [str(value).strip()]
    return []
