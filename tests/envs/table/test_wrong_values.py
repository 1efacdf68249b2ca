"""No built-in reward gives 1 to an expression whose value is not the gold's. Values are computed here, exactly."""

import math
import operator
import re
from fractions import Fraction
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from erl.envs.table.rewards import REWARDS
from tests import needs

EVERY_REWARD = ["exact", "f1", "number", pytest.param("math", marks=needs.package("math_verify"))]
# Stand-ins so unlike each other that two different expressions never agree by chance.
SYMBOLS = {name: Fraction(1009 + 37 * rank**3, 101 + 2 * rank) for rank, name in enumerate([*"abcxytRr", r"\pi "])}
FORMS = [r"\boxed{%s}", "answer: %s", "answer: $%s$", "<answer>%s</answer>", "So we get $%s$.", "%s", "#### %s"]


class Expression(NamedTuple):
    text: str
    value: Fraction
    is_atom: bool = False

    @property
    def factor(self):
        return self.text if self.is_atom else f"({self.text})"


def decimal(digits, places):
    padded = str(digits).rjust(places + 1, "0")
    return Expression(f"{padded[:-places]}.{padded[-places:]}", Fraction(digits, 10**places), True)


def term(coefficient, gap, names):
    return Expression(f"{coefficient}{gap}{''.join(names)}", coefficient * math.prod(map(SYMBOLS.get, names)))


def joined(left, sign, right):
    operation = {"+": operator.add, "-": operator.sub, "/": operator.truediv}.get(sign.strip(), operator.mul)
    return Expression(f"{left.factor}{sign}{right.factor}", operation(left.value, right.value))


def compounds(parts):
    divisors = parts.filter(lambda part: part.value)
    return st.one_of(
        st.builds(joined, parts, st.sampled_from(["+", " + ", "-", " - ", "*", r" \cdot ", r"\times ", "/"]), divisors),
        st.builds(lambda a, b: Expression(rf"\frac{{{a.text}}}{{{b.text}}}", a.value / b.value), parts, divisors),
        st.builds(lambda a, b: Expression(f"{a.factor}({b.text})", a.value * b.value), NUMBERS, parts),
        st.builds(lambda a: Expression(f"-{a.factor}", -a.value), parts),
        st.builds(lambda a, n: Expression(f"{a.factor}^{{{n}}}", a.value**n), divisors, st.sampled_from([2, 3, -1])),
    )


SMALL = st.integers(1, 12)
NUMBERS = st.one_of(
    SMALL.map(lambda n: Expression(str(n), Fraction(n), True)), st.builds(decimal, SMALL, st.sampled_from([1, 7, 20]))
)
LEAVES = st.one_of(
    NUMBERS,
    st.sampled_from("xyRr").map(lambda name: Expression(name, SYMBOLS[name], True)),
    st.builds(
        term, SMALL, st.sampled_from(["", " "]), st.lists(st.sampled_from(list(SYMBOLS)), min_size=1, max_size=3)
    ),
    st.integers(40, 99).map(lambda n: Expression(f"3^{{-{n}}}", Fraction(1, 3**n))),
    st.integers(3, 60).map(lambda n: Expression(rf"\frac{{1}}{{{n}!}}", Fraction(1, math.factorial(n)))),
    st.integers(1, 12).map(lambda n: Expression(rf"\sqrt{{{n * n}}}", Fraction(n))),
)
EXPRESSIONS = st.recursive(LEAVES, compounds, max_leaves=3)


def earned(name, reply, gold):
    return REWARDS[name](reply, {"answers": [gold]})[0]


def misreadings(text):
    """The numbers that a careless reader finds in it: each, their digits run together, their sum, and 0."""
    numbers = re.findall(r"\d+(?:\.\d+)?", text)
    return {*numbers, re.sub(r"\D", "", text) or "0", str(sum(map(Fraction, numbers))), "0"}


@pytest.mark.parametrize("name", EVERY_REWARD)
@settings(max_examples=120)
@given(EXPRESSIONS, EXPRESSIONS, st.sampled_from(FORMS))
def test_no_reward_gives_1_to_another_value(name, expression, other, form):
    golds = {gold: Fraction(gold) for gold in misreadings(expression.text)} | {other.text: other.value}
    for gold, value in golds.items():
        if value != expression.value and gold.lower() != expression.text.lower():  # text is compared without case
            assert earned(name, form % expression.text, gold) < 1, gold


@pytest.mark.parametrize("name", EVERY_REWARD)
@settings(max_examples=40)
@given(LEAVES, LEAVES, st.permutations(["+", " - ", "*", "/"]), st.sampled_from(FORMS))
def test_no_reward_gives_1_to_the_same_terms_joined_otherwise(name, left, right, signs, form):
    reply = joined(left, signs[0], right)
    for gold in (joined(left, signs[1], right), joined(right, signs[0], left)):
        if gold.value != reply.value and gold.text.lower() != reply.text.lower():
            assert earned(name, form % reply.text, gold.text) < 1, gold.text


@needs.package("math_verify")
@settings(max_examples=40)
@given(EXPRESSIONS.filter(lambda expression: expression.text not in SYMBOLS))  # a lone letter is compared as a name
def test_math_gives_1_to_the_same_value_in_another_form(expression):
    assert earned("math", rf"\boxed{{{expression.text}}}", rf"\frac{{2 \cdot ({expression.text})}}{{2}}") == 1
