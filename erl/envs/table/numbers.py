"""The number that an answer gives. A piece of a larger expression is none, and nor is one of several guesses."""

from __future__ import annotations

import math
import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

from erl.envs.replies import CutOff, without_thoughts
from erl.envs.table.marks import Marked, final_part, marked_answer, without_typesetting
from erl.envs.table.words import SCALES, is_equation_to_solve, leave_alone
from erl.errors import InputError, warn_once

_MAX_CHARACTERS = 2000  # of an answer, or of the end of a reply that marks none
_DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?|\d*\.\d+|\d+)(?:[eE][-+]?\d{1,3})?"
_NUMBER = rf"(?P<top>[-+]?{_DECIMAL})(?:/(?P<bottom>-?{_DECIMAL}))?"
_UNIT = r"(?:[-/]?[a-zA-Z]+(?:[-/][a-zA-Z]+)*)?"  # 5kg, 3/hour, 7-year-old
_QUANTITY = re.compile(rf"[(\['~]*{_NUMBER}(?:%|\u00b0[CF]?)?(?={_UNIT}[.,;:!?)\]']*$)")
_SCALED = re.compile(rf"(?i)(?<![\d.,/^])({_DECIMAL})((?:[ -]*(?:{'|'.join(SCALES)})\b){{1,3}})(?![ -]*\d)")
_UNIT_SYMBOL = re.compile(r"\\(?:text|mathrm|mbox)\s*\{[\s~]*[mgshlLNJVWACFK](?:/[a-z]+)?\s*\}")
_OPERATOR = r"[+*/^<>\u00b1\u00b7\u00d7\u00f7\u2260\u2264\u2265]|\\[a-zA-Z]+"


def _spelled_fraction(sign: re.Match[str]) -> str:
    return " " + unicodedata.normalize("NFKC", sign[0]).replace("\u2044", "/")


def _improper_fraction(mixed: re.Match[str]) -> str:
    whole, top, bottom = map(int, mixed.groups())
    return f"{whole * bottom + top}/{bottom}" if top < bottom else f"{whole}*{top}/{bottom}"


def _scaled(number: re.Match[str]) -> str:
    scale = math.prod(SCALES[word] for word in re.findall("[a-z]+", number[2].lower()))
    return str(Fraction(_decimal(number[1])) * scale)


# After these, each expression is one word, and a number in it is written plainly.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\d) *(?:[\u767e\u5343\u4e07\u842c\u4ebf\u5104]|\u5206\u4e4b)", "^"),  # Chinese scales and fractions
        (r"(?<!\w)\u2014(?=\d)", "-"),
        (r"(?<=\d)~(?!\d)", " "),
        (r"(?<=[(\[])(-?\d+),(?=\d+[)\]])", r"\1, "),  # a pair, and not thousands
        (r"</?[a-zA-Z]+>|[`\"\u201c\u201d\u2014\u3000-\ud7af\uff01-\uff0c\uff1a-\uff1f]|(?<=[a-zA-Z]):", " "),
        (r"[$\u00a3\u00a5\u20ac\u20b9]|(?<!\S)[*_]+(?=[^\s*_])|(?<=[^\s*_])[*_]+(?![\w(*])", ""),  # currency, emphasis
        (r"(?m)^[ \t]*(?:[*+] |> (?!-?\d))", ""),  # a bullet, or a quotation
        (r"\b([kcdm]?m|s|in|ft|yd|mi|[a-z]{4,})\s*(?:\^\{[23]\}|[\u00b2\u00b3])", r"\1"),  # a squared unit
        (r"(?<![\w^}\])])\{([-\d.,/ ]+)\}", r"\1"),
        (r"\s*(?:\\times|\\cdot|[x*\u00d7])\s*10\^\{(-?\d{1,3})\}", r"e\1"),
        (r"(?<![\d.,/])(\d{1,3})((?:[ \u00a0\u2009\u202f]\d{3})+)(?![\d/])", lambda groups: "".join(groups[0].split())),
        ("[\u00bc-\u00be\u2150-\u215e]", _spelled_fraction),
        (r"(?<![\d.,/])(\d{1,9}) +(\d{1,9})/(\d{1,9})\b", _improper_fraction),
        (r"(?i)\b(?:negative|minus) +(?=\d)|(?<!\w)\u2013(?=\d)", "-"),
        (_SCALED, _scaled),
        (r"[<>!/]=|=[<>]", "\u2260"),
        (r"\\approx|[=\u2248]", " = "),
        (rf"[ \t]*({_OPERATOR})[ \t]*", r"\1"),
        (r"([\d)}]|\b[b-z])[ \t]*([-\u2013]|x(?= ))[ \t]*(?=[\d(\\])", r"\1\2"),
        (r"(?:\u221a|\broot of) +", "\u221a"),
        (r"(?<=\d) (?:plus|times|over|divided by) (?=\d)", "*"),
        (r" +(?=\u03c0|pi\b|squared|cubed)", "*"),
        (r"[^\S\n]+", " "),
    ]
]
_REMARK = re.compile(r"(?<=[\w%.]) +\((?=[^()]*[a-zA-Z]{2})[^()]*\)")
_ASIDE = re.compile(r"[.;]\s|\n| \(|,? (?:which|because|since|as|so|but|not|leaving)\b| (?=[A-Z][a-z])")
_RESULT = re.compile(r" (?:=|is|are|makes?|equals?|gives?) ")
_SEVERAL_RESULTS = re.compile(rf"{_RESULT.pattern}\S*\d\S*(?: \w+)?(?:[,;]| or| and) (?:\w+ )?\S+{_RESULT.pattern}")
_SECOND_GUESS = re.compile(r"\W*(?:but )?(?:or|maybe|perhaps|possibly)\b|; -?[\d.]+$", re.IGNORECASE)
_ALTERNATIVE = re.compile(r"\d\S*(?: \w+)?,? or(?: \w+)?(?: =| is)? \(?$|(?:^|\d, )[-\d.]+, $")
_EXPRESSION = re.compile(r"\S*(?:\d|\\[a-zA-Z]|\u03c0)\S*")


def given_number(reply: str) -> Fraction | None:
    """The one number of the marked answer, or else the last in the reply."""
    marked = marked_answer(reply)
    if marked is not None:
        return only_number(marked)
    text = _plain(without_thoughts(reply)[-_MAX_CHARACTERS:])
    if isinstance(reply, CutOff):  # more was to come
        return _value(_EXPRESSION.fullmatch(text))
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


def only_number(marked: Marked) -> Fraction | None:
    if len(marked.text) > _MAX_CHARACTERS and marked.boxed:
        return None
    text = _plain(marked.text[:_MAX_CHARACTERS])
    if text.lower().startswith("not ") or (marked.boxed and "!" in text):  # in LaTeX, 6! is a factorial
        return None
    if marked.boxed:
        text = re.sub(r"^- +", "-", text)
    claim = text if marked.boxed else _without_aside(text)
    if is_equation_to_solve(claim) or _SEVERAL_RESULTS.search(claim):
        return None
    start = max((result.end() for result in _RESULT.finditer(claim)), default=0)
    expressions = list(_EXPRESSION.finditer(claim, start))
    if len(expressions) != 1:
        return None
    return _value(_EXPRESSION.match(text[start:], expressions[0].start() - start), formula=marked.boxed)


def _without_aside(text: str) -> str:
    first = _EXPRESSION.search(text)
    aside = _ASIDE.search(text, first.start()) if first else None
    if aside is None or _SECOND_GUESS.match(text, aside.start()):
        return text
    return text[: aside.start()]


def _last_number(text: str) -> Fraction | None:
    text = re.sub(r"(?m)^- ", "", text)  # bullets
    remarks = [remark.span() for remark in _REMARK.finditer(text)]
    expressions = list(_EXPRESSION.finditer(text))
    outside = [each for each in expressions if not any(start < each.start() < end for start, end in remarks)]
    if not expressions:
        return None
    last = (outside or expressions)[-1]
    before = text[: last.start()][-60:]
    if _ALTERNATIVE.search(before) or is_equation_to_solve("".join(re.findall(r"\S+ = $", before))):
        return None
    return _value(last)


def _plain(text: str) -> str:
    text = without_typesetting(_UNIT_SYMBOL.sub(" units", text))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()


def _value(word: re.Match[str] | None, *, formula: bool = False) -> Fraction | None:
    """Of the expression that was found in a text, if it is a number that the rest of its line does not change."""
    quantity = word and _QUANTITY.match(word.string, *word.span())
    if not quantity:
        return None
    before = quantity.string[: quantity.start()].rpartition("\n")[2]
    after = quantity.string[quantity.end() :].partition("\n")[0]
    return _fraction(quantity) if leave_alone(before, after, formula=formula) else None


def _fraction(number: re.Match[str]) -> Fraction | None:
    bottom = Fraction(_decimal(number["bottom"] or "1"))
    return Fraction(_decimal(number["top"])) / bottom if bottom else None


def _decimal(text: str) -> Decimal:
    return Decimal(text.replace(",", ""))
