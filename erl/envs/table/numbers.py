"""The number that an answer gives. A piece of a larger expression is none, and nor is one of several guesses."""

from __future__ import annotations

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

from erl.envs.replies import CutOff, without_thoughts
from erl.envs.table.latex import without_typesetting
from erl.envs.table.marks import Marked, final_part, marked_answer
from erl.errors import InputError
from erl.system.text import warn_once

_MAX_CHARACTERS = 2000  # of an answer, or of the end of a reply that marks none
_DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?|\d*\.\d+|\d+)(?:[eE][-+]?\d{1,3})?"
_NUMBER = rf"(?P<top>[-+]?{_DECIMAL})(?:/(?P<bottom>-?{_DECIMAL}))?"
_UNIT = r"%|\u00b0[CF]?|[mgshlL]|(?!pi|sqrt|log|ln|sin|cos|tan)[a-zA-Z]{2,}"
_QUANTITY = re.compile(rf"{_NUMBER}(?:{_UNIT})?(?:[-/][a-zA-Z]{{2,}})*")  # 12, 5kg, 3/hour, 7-year-old
_OPERATOR = r"[+*/^<>\u00b1\u00b7\u00d7\u00f7\u2260\u2264\u2265]|\\[a-zA-Z]+"


def _spelled_fraction(sign: re.Match[str]) -> str:
    return " " + unicodedata.normalize("NFKC", sign[0]).replace("\u2044", "/")


def _improper_fraction(mixed: re.Match[str]) -> str:
    whole, top, bottom = map(int, mixed.groups())
    return f"{whole * bottom + top}/{bottom}"


# After these, each expression is one word, and a number in it is written plainly.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"</?[a-zA-Z]+>|[`\"\u201c\u201d\u2014\u3000-\ud7af\uff01-\uff0c\uff1a-\uff1f]|(?<=[a-zA-Z]):", " "),
        (r"[$\u00a3\u00a5\u20ac\u20b9]|(?<!\S)[*_]+(?=[^\s*_])|(?<=[^\s*_])[*_]+(?![\w(*])", ""),  # currency, emphasis
        (r"(?m)^[ \t]*[*>+] ", ""),  # a bullet
        (r"\b([kcdm]?m|s|in|ft|yd|mi|[a-z]{4,})\s*(?:\^\{[23]\}|[\u00b2\u00b3])", r"\1"),  # a squared unit
        (r"(?<![\w^}\])])\{([-\d.,/ ]+)\}", r"\1"),
        (r"\s*(?:\\times|\\cdot|[x*\u00d7])\s*10\^\{(-?\d{1,3})\}", r"e\1"),
        (r"(?<![\d.,/])(\d{1,3})((?:[ \u00a0\u2009\u202f]\d{3})+)(?![\d/])", lambda groups: "".join(groups[0].split())),
        ("[\u00bc-\u00be\u2150-\u215e]", _spelled_fraction),
        (r"(?<![\d.,/])(\d{1,9}) +(\d{1,9})/(\d{1,9})\b", _improper_fraction),
        (r"(?i)\b(?:negative|minus) +(?=\d)|(?<!\w)\u2013(?=\d)", "-"),
        (r"\\approx|[=\u2248]", " = "),
        (rf"[ \t]*({_OPERATOR})[ \t]*", r"\1"),
        (r"([\d)}]|\b[b-z])[ \t]*([-\u2013]|x(?= ))[ \t]*(?=[\d(\\])", r"\1\2"),
        (r"(?:\u221a|\broot of) +", "\u221a"),
        (r"(?<=\d) (?:plus|times|over|divided by) (?=\d)", "*"),
        (r" +(?=\u03c0|pi\b|squared|cubed)", "*"),
    ]
]
_REMARK = re.compile(r"(?<=[\w%.]) +\((?=[^()]*[a-zA-Z]{2})[^()]*\)")
_ASIDE = re.compile(r"[.;]\s|\n| \(|,? (?:which|because|since|as|so|but|not|leaving)\b| (?=[A-Z][a-z])")
_RESULT = re.compile(r" (?:=|is|are|makes?|equals?|gives?) ")
_ALTERNATIVE = re.compile(r"\d\S*(?: \w+)?,? or(?: \w+)? \(?$|(?:^|\d, )[-\d.]+, $")
_ALGEBRA = re.compile(r"\d!|\d +[a-fi-kn-rt-z]\b")  # in LaTeX, 6! is a factorial and 6 x a product
_EXPRESSION = re.compile(r"\S*(?:\d|\\[a-zA-Z]|\u03c0)\S*")


def given_number(reply: str) -> Fraction | None:
    """The one number of the marked answer, or else the last in the reply."""
    marked = marked_answer(reply)
    if marked is not None:
        return _only_number(marked)
    text = _plain(without_thoughts(reply)[-_MAX_CHARACTERS:])
    if isinstance(reply, CutOff):  # more was to come
        return _value(text)
    return _last_number(text)


def gold_number(answer: str, where: str) -> str:
    """The number that a gold answer spells, as a decimal or a fraction."""
    text = _gold_text(answer)
    if gold_value(answer) is None:
        raise InputError(f"{where}: the answer {text!r:.60} is not a number written like -1234.5 or 5/6.")
    if re.fullmatch(r"-?\d+,\d{3}", text) and "####" not in answer:
        warn_once("A comma in an answer such as 1,234 is read as a thousands separator. Write decimals with a point.")
    return text if "/" in text else format(_decimal(text), "f")


def gold_value(answer: str) -> Fraction | None:
    spelled = re.fullmatch(_NUMBER, _gold_text(answer))
    return _fraction(spelled) if spelled else None


def _gold_text(answer: str) -> str:
    return without_typesetting(final_part(answer)).replace("$", "").removeprefix("+")


def _only_number(marked: Marked) -> Fraction | None:
    if len(marked.text) > _MAX_CHARACTERS and marked.boxed:
        return None
    text = _plain(marked.text[:_MAX_CHARACTERS])
    if text.lower().startswith("not "):
        return None
    if marked.boxed:
        if _ALGEBRA.search(text):
            return None
        text = re.sub(r"^- +", "-", text)
    else:
        text = _without_aside(text)
    text = _RESULT.split(text)[-1]
    values = set(map(_value, _EXPRESSION.findall(text)))
    return values.pop() if len(values) == 1 else None


def _without_aside(text: str) -> str:
    first = _EXPRESSION.search(text)
    aside = _ASIDE.search(text, first.start()) if first else None
    if aside is None or re.match(r"\W*or\b", text[aside.start() :], re.IGNORECASE):
        return text
    return text[: aside.start()]


def _last_number(text: str) -> Fraction | None:
    expressions = list(_EXPRESSION.finditer(_REMARK.sub("", text))) or list(_EXPRESSION.finditer(text))
    if not expressions:
        return None
    last = expressions[-1]
    before = last.string[: last.start()]
    return None if _ALTERNATIVE.search(before[-60:]) else _value(last[0])


def _plain(text: str) -> str:
    text = without_typesetting(text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)  # type: ignore[call-overload]
    return text.strip()


def _value(word: str) -> Fraction | None:
    quantity = _QUANTITY.fullmatch(word.lstrip("(['~").rstrip(".,;:!?)]'"))
    return _fraction(quantity) if quantity else None


def _fraction(number: re.Match[str]) -> Fraction | None:
    bottom = Fraction(_decimal(number["bottom"] or "1"))
    return Fraction(_decimal(number["top"])) / bottom if bottom else None


def _decimal(text: str) -> Decimal:
    return Decimal(text.replace(",", ""))
