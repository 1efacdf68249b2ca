"""Whether two LaTeX formulas are equal. math-verify decides, with its rounding and its guesses at units turned off."""

from __future__ import annotations

import logging
import re
from typing import Any

from erl.envs.table.marks import Marked
from erl.envs.table.numbers import only_number
from erl.envs.table.words import is_equation_to_solve

_SECONDS = 5
_DECIMAL_PLACES = 1000  # math-verify takes a smaller difference between irrational numbers for none
_UNIT = re.compile(
    r"(?:(?<=\d)_\{?\d+\}?"  # a numeral's base
    r"|(?:\\[,;: ]|[\s~])*\\(?:text|mbox|mathrm)\s*\{[^{}]*\}(?:\^\{?[23]\}?)?"
    r"|(?<=[\d})])(?: [a-z]{2,})+)$"
)
_WHOLE = r"(?<![\d_^.])\d+"
# The parser adds whatever numbers stand side by side, as in a mixed number: it takes 2(3) for 5.
_CLOSED = r"\)|\\frac\{\d+\}\{\d+\}"
_PRODUCT = re.compile(rf"({_WHOLE}|{_CLOSED})(?:\s|\\[,;])*(?=[(\[]|\{{\d|\\[dt]?binom)|({_CLOSED})\s*(?=\d|\\frac)")
_MIXED = re.compile(rf"({_WHOLE})\s*(\\frac\{{(\d{{1,9}})\}}\{{(\d{{1,9}})\}})")
_SIDE_BY_SIDE = re.compile(rf"{_WHOLE}(?:\s|\\[,;:]|\\q?quad)+\d")


def same_formula(gold: str, given: str) -> bool:
    """Its time limits are alarms, which need a process's main thread."""
    import math_verify

    gold, gold_unit = _split_unit(gold)
    given, given_unit = _split_unit(given)
    if given_unit != gold_unit and given_unit and (gold_unit or given_unit.isdigit()):
        return False
    if gold.isalpha() and given.isalpha() and len(gold) > 1:  # as products, "no" and "on" are equal
        return gold.casefold() == given.casefold()
    if {_opening(gold), _opening(given)} == {"(", "{"}:  # math-verify takes a set for a pair
        return False
    if "=" not in gold and is_equation_to_solve(given):
        return False
    logging.getLogger("math_verify").setLevel(logging.CRITICAL)  # it would print each reply that it gives up on
    return bool(math_verify.verify(_readings(gold), _readings(given), numeric_precision=_DECIMAL_PLACES))


def _opening(formula: str) -> str:
    return formula.removeprefix("\\left").replace("\\{", "{", 1)[:1] if "," in formula else ""


def _split_unit(formula: str) -> tuple[str, str]:
    unit = _UNIT.search(formula, max(0, len(formula) - 100))
    if not unit or not unit.start():
        return formula, ""
    if not unit[0].startswith("_") and only_number(Marked(f"1 {unit[0]}", boxed=True)) != 1:
        return formula, ""
    return formula[: unit.start()], re.sub(r"\\[a-z]+|[\W_]|s\b", "", unit[0].lower())


def _readings(formula: str) -> list[Any]:
    """The formula as tidied text, and as a SymPy expression if all of it can be read as one."""
    from latex2sympy2_extended import NormalizationConfig, normalize_latex
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    formula = re.sub(r"(?<=\d)\\,(?=\d{3}(?!\d))", "", formula)  # 1\,000
    text = normalize_latex(formula, NormalizationConfig(malformed_operators=True, nits=True, boxed="none"))
    if _SIDE_BY_SIDE.search(text):
        return [text]
    try:
        return [text, timeout(_SECONDS)(_expression)(text)]
    except (Exception, TimeoutException):  # the parser raises a plain Exception for what is no formula
        return [text]


def _expression(text: str) -> Any:
    import sympy
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
    from math_verify.grader import should_treat_as_complex

    text = _PRODUCT.sub(r"\1\2 \\cdot ", text)
    text = _MIXED.sub(lambda mixed: mixed[0] if int(mixed[3]) < int(mixed[4]) else rf"{mixed[1]}\cdot{mixed[2]}", text)
    expression = latex2sympy(
        text,
        is_real=not should_treat_as_complex(text),
        normalization_config=None,
        conversion_config=ConversionConfig(lowercase_symbols=False),
    )
    # Decimals and unevaluated numbers are compared after rounding, and fractions exactly.
    decimals = {decimal: sympy.Rational(str(decimal)) for decimal in expression.atoms(sympy.Float)}
    with sympy.evaluate(False):
        expression = expression.xreplace(decimals)
    numbers = [part for part in expression.atoms(sympy.Expr) if part.is_number and not part.has(sympy.UnevaluatedExpr)]
    values = {number: value for number in numbers if (value := number.doit()).is_Rational and not number.is_Atom}
    with sympy.evaluate(False):
        return expression.xreplace(values)
