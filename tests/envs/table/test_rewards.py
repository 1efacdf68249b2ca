from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from erl.envs.replies import CutOff
from erl.envs.table.numbers import given_number, gold_number
from erl.envs.table.rewards import exact, f1, math, number
from tests import needs

NUMBERS = {
    r"\boxed{-9}": -9,
    r"\boxed{- 9}": -9,
    r"\boxed{-\$9}": -9,
    "answer: \u22129": -9,
    "answer: negative 9": -9,
    r"\boxed{4,300}": 4300,
    r"\boxed{4{,}300}": 4300,
    r"\boxed{4\,300}": 4300,
    r"\boxed{4,\!300}": 4300,
    "answer: 4 300": 4300,
    r"\boxed{4.3 \times 10^{3}}": 4300,
    r"\boxed{4.3 \times 10^3}": 4300,
    "4.3e3": 4300,
    r"\boxed{\frac{1}{6}}": Fraction(1, 6),
    r"\boxed{-\dfrac16}": Fraction(-1, 6),
    r"\boxed{\frac{12}{2}}": 6,
    r"\boxed{2\frac{1}{2}}": Fraction(5, 2),
    r"\boxed{-2\frac{1}{2}}": Fraction(-5, 2),
    "It takes 2\u00bd hours.": Fraction(5, 2),
    "answer: 5/6": Fraction(5, 6),
    "answer: 5 / 6": Fraction(5, 6),
    r"\boxed{48 \text{ cm}^2}": 48,
    r"\boxed{48\,\mathrm{m}^{2}}": 48,
    "The area is 48 m\u00b2.": 48,
    r"\boxed{48^\circ}": 48,
    r"\boxed{48\%}": 48,
    r"\boxed{\textbf{\text{48}}}": 48,
    r"\boxed{{48}}": 48,
    r"\boxed{\boxed{48}}": 48,
    r"\boxed{x = 48}": 48,
    r"<answer>\boxed{48}</answer>": 48,
    r"First \boxed{3}, but no: $\boxed{48}$. That took 2 steps.": 48,
    "It is **48**!": 48,
    "**Answer:** $48.00": 48,
    r"So \(x=48\).": 48,
    "She earns $48/hour": 48,
    "48kg": 48,
    "In 2020, 48 came.": 48,
    "It leaves a -9 balance.": -9,
    "\u7b54\u6848\u662f48\u4e2a": 48,
    "#### 31 That leaves 2 spare.": 31,
    "3 + 28 = 31\n#### 31\nThat leaves 2 spare.": 31,
    "#### 1. Add them\nThe sum is 31": 31,
    "#### Step 1\nThe sum is 31": 31,
    "answer: 31, which leaves 2": 31,
    "answer: 31 (3 more than 28)": 31,
    "answer: 3 + 28 = 31": 31,
    "The answer is 31. I checked it 2 times.": 31,
    "She has 31 pens (in 3 boxes).": 31,
    "With 3 boxes she has 31 pens.": 31,
    "- 3 red\n- 28 blue\n* 31 in all": 31,
    "answer: 1.5 Million people": 1_500_000,
    r"\boxed{4 \text{ hundred thousand}}": 400_000,
    "He buys 2 dozen.": 24,
    "answer: about 31 pens a day": 31,
    "answer: 31 a day": 31,
    "answer: 31 men": 31,
    "answer: 31 times": 31,
    "answer: 31 years old": 31,
    "answer: 31% of them": 31,
    "answer: $31 (dollars)": 31,
    "answer: 31 m/s": 31,
    "answer: 31 \u044f\u0431\u043b\u043e\u043a\u043e": 31,
    "She is a 31-year-old.": 31,
    "She has 31 pens, half of them red.": 31,
    "He has 31 more pens than she has.": 31,
    "The number who did not pass is 31.": 31,
    "Sum:\n- 31": 31,
    "She pays 2 x $15.5 = $31 for it.": 31,
    "answer: 31 kgs": 31,
    "It's 31 DVDs": 31,
    "answer: 31 \u2705": 31,
    r"\boxed{31\,\mathrm{N}}": 31,
    r"\boxed{31 \text{ m/s}^2}": 31,
    r"\boxed{31 \text{ miles per hour}}": 31,
    r"\boxed{31 cm}": 31,
    r"\boxed{a + b = 31}": 31,
    r"\boxed{f(2) = 31}": 31,
    r"\boxed{31} or \boxed{31}": 31,
}
NOT_NUMBERS = [
    "",
    "<think>It is 6",
    r"\boxed{\sqrt{6}}",
    r"\boxed{\sqrt 6}",
    r"\boxed{\frac{\sqrt{\frac{1}{2}}}{6}}",
    r"\boxed{6} No: \boxed{\frac{\sqrt{\frac{1}{2}}}{6}}",
    r"\boxed{2^6}",
    r"\boxed{2^{6}}",
    r"\boxed{6\pi}",
    r"\boxed{6 \pi}",
    r"\boxed{6x}",
    r"\boxed{6 x}",
    r"\boxed{6!}",
    r"\boxed{x + 6}",
    r"\boxed{x \le 6}",
    r"\boxed{\pm 6}",
    r"\boxed{(5, 6)}",
    r"\boxed{0.\overline{6}}",
    r"\boxed{\frac{6}{0}}",
    "answer: 5 or 6",
    "answer: 6, or maybe 5",
    "answer: 6 (or 5)",
    "answer: 1,6",
    "answer: 5:6",
    "answer: 5-6",
    "answer: 6\u00b2",
    "answer: 2 ** 6",
    "It is 5 + 6",
    "It is 10 - 6",
    "It is 5 x 6",
    "It is sqrt(6)",
    "It is \u221a6",
    "It is 5 or 6.",
    "4, 5, 6",
    "It is 5 plus 6",
    "answer: the square root of 6",
    "answer: not 6",
    "1e99999999999",
    *(rf"\boxed{{{text}}}" for text in ["6pq", "6 mn", "6m", "6 h", "6 - x", "A - 6", "6(x)", "6 (x + y)", "6/ab"]),
    *(rf"\boxed{{{text}}}" for text in ["6, 6", "x >= 6", "> 6", "2x = 6", "x^2 = 6", "6 \u03b1", r"6\mathrm{e}"]),
    r"\boxed{6 \text{ cm} + x}",
    r"\boxed{6\frac{4}{2}}",
    r"\boxed{\frac{1}{2}6}",
    r"\boxed{5} or \boxed{6}",
    *(f"answer: {text}" for text in ["6k", "6 bn", "6 M", "6 (million)", "6 Millionen", "6\u4e07", "6 tenths"]),
    *(f"answer: {text}" for text in ["6 hours and a half", "half of 6", "twice 6", "twenty 6", "6 plus one", "log 6"]),
    *(f"answer: {text}" for text in ["at least 6", "under 6", "6 or more", "x != 6", "- 6", "6 below zero", "6 (3)"]),
    "It is fewer than 6.",
    "It isn't 6.",
    "It is between 5 and 6.",
    "It is 5 to 6 days.",
    "It is 50% of 6.",
    "It is 2 million 600 thousand.",
    "So 2x = 6.",
    "So x = 5 or x = 6.",
    r"\boxed{x=5, y=6}",
    r"\boxed{(6,500)}",
    "answer: 6, but maybe 5",
    "answer: 6 theta",
]


def earned(function, reply, gold):
    return function(reply, {"answers": [gold]})[0]


@pytest.mark.parametrize("reply", NUMBERS)
def test_a_number_is_read_as_a_person_would(reply):
    assert given_number(reply) == NUMBERS[reply]


@pytest.mark.parametrize("reply", NOT_NUMBERS)
def test_a_piece_of_an_expression_or_one_of_several_guesses_is_no_number(reply):
    assert given_number(reply) is None


@pytest.mark.parametrize(("reply", "value"), [("12", 12), (r"\boxed{12} since 3", 12), ("it is 12, or maybe", None)])
def test_a_reply_that_was_cut_off_counts_only_for_what_it_finished(reply, value):
    assert given_number(CutOff(reply)) == value


@given(st.integers(-(10**9), 10**9), st.sampled_from(["{}", "{:,}", "{}.0"]), st.sampled_from(list("abcde")))
def test_any_whole_number_earns_1_and_its_neighbours_0(value, spelling, form):
    text = spelling.format(value)
    reply = {"a": text, "b": f"answer: {text}", "c": f"\\boxed{{{text}}}", "d": f"#### {text}", "e": f"I get {text}."}
    assert [earned(number, reply[form], str(value + offset)) for offset in (-1, 0, 1)] == [0, 1, 0]


@given(
    st.lists(st.sampled_from([*"{}$^/-,. \n(", "0", "12", "\\boxed{", "\\frac", "answer: ", "####", "e", "\ue0009"]))
)
def test_no_reply_makes_a_reward_raise(pieces):
    assert {earned(function, "".join(pieces), "777") for function in (exact, f1, number)} == {0}


@pytest.mark.parametrize(
    ("gold", "stored"), [("+1,080.50", "1080.50"), ("a\n#### -$3", "-3"), (r"\frac{5}{6}", "5/6"), ("1e3", "1000")]
)
def test_a_gold_number_is_stored_plainly(gold, stored):
    assert gold_number(gold, "here") == stored


@pytest.mark.parametrize(
    ("gold", "reply", "reward"),
    [
        (r"\frac{\sqrt{3}}{2}", r"So \boxed{\frac{\sqrt{3}}{2}}.", 1),
        (r"\frac{\sqrt{3}}{2}", r"answer: $\dfrac{ \sqrt3 }{2}$", 1),
        ("7", r"\boxed{7}, or rather \boxed{\frac{\sqrt{3}}{2}}", 0),
        ("1/2", r"\boxed{\frac{1}{2}}", 1),
        ("1/2", r"\boxed{\frac{2}{1}}", 0),
        ("21/2", r"\boxed{2\frac{1}{2}}", 0),
        (r"\left( 1, 2 \right)", r"\boxed{(1,2)}", 1),
        (r"\{1, 2\}", r"\boxed{\{1, 2\}}", 1),
        ("4,300", r"\boxed{4{,}300}", 1),
        ("Paris", r"\boxed{\text{Paris}}", 1),
        ("3*4=<<3*4=12>>12 pens.\n#### 12", "answer: 12", 1),
        ("3*4=<<3*4=12>>12 pens.\n#### 12", "answer: 4", 0),
        ("6 x 180\n#### 1,080", "So.\n#### 1080", 1),
        (r"We get $\boxed{\frac{1}{2}}$.", "answer: 1/2", 1),
        (".", "", 0),
        ("1/23", r"\boxed{\frac{1}{2}3}", 0),
        (r"$\boxed{1}$ and $\boxed{2}$", "answer: 2", 0),
        ("[[0, 1], [1, 1]]", "answer: [[0,1],[1,1]]", 1),
        ("0 1\n1 1", "I turn it.\nanswer:\n0 1\n1 1", 1),
        ("0 1\n1 1", "answer:\n0 1\n1 0", 0),
    ],
)
def test_exact_reads_latex_and_worked_solutions(gold, reply, reward):
    assert earned(exact, reply, gold) == reward


@needs.package("math_verify")
@pytest.mark.parametrize(
    ("gold", "reply", "reward"),
    [
        (r"\frac{\sqrt{2}}{2}", r"Thus \boxed{\frac{1}{\sqrt{2}}}.", 1),
        (r"$x^2+2x+1$", r"The answer is $(x+1)^2$.", 1),
        (r"So $\boxed{\{1, 2\}}$.", r"\boxed{\{2, 1\}}", 1),
        (r"2\pi", r"With $r=1$ it comes to $\pi \cdot 2$", 1),
        ("0.5", "answer: 1/2 of the cake", 1),
        ("(1, 2)", r"\boxed{(2, 1)}", 0),
        ("6", r"\boxed{\sqrt{6}}", 0),
        ("1", "answer: 2x+1", 0),
        ("6", "answer: $5$ or $6$", 0),
        ("6", r"\boxed{\frac{6}{}}", 0),
        ("6", "", 0),
        (r"2\pi", CutOff(r"It may be $2\pi$, but"), 0),
        (r"\sqrt{8}", r"\boxed{2\sqrt{2} \text{ cm}^2}", 1),
        (r"5\text{ cm}", r"\boxed{5}", 1),
        (r"5\text{ cm}", r"\boxed{5\text{ km}}", 0),
        (r"\sqrt{2}", r"\boxed{\sqrt{2} \text{ million}}", 0),
        (r"\sqrt{2}", r"answer: more than $\sqrt{2}$", 0),
        (r"\sqrt{2}", r"It is twice $\sqrt{2}$.", 0),
        ("101_2", r"\boxed{101}", 1),
        ("101_2", r"\boxed{101_3}", 0),
        ("2^3", r"\boxed{2(4)}", 1),
        ("6", r"\boxed{2(4)}", 0),
        ("6", r"\boxed{2\ 4}", 0),
        ("5", r"\boxed{\frac{4}{2}[3]}", 0),
        ("5", r"\boxed{2\binom{3}{1}}", 0),
        ("11", r"\boxed{11_2}", 0),
        ("no", "answer: on", 0),
        ("(1, 2)", r"\boxed{\{1, 2\}}", 0),
        ("3", r"\boxed{\log_2(8)}", 1),
        ("2R + r", r"\boxed{2r + R}", 0),
        (r"\frac{1}{3}", r"\boxed{0.3333334}", 0),
        (r"\frac{1}{4}", r"\boxed{25\%}", 1),
        (r"25\%", r"\boxed{25}", 1),
        (r"90^\circ", r"\boxed{90}", 1),
        (r"e^{-70}", r"\boxed{e^{-71}}", 0),
        (r"(0.5, \frac{1}{900!})", r"\boxed{(\frac12, \frac{1}{900 \cdot 899!})}", 1),
        (r"(0.5, \frac{1}{900!})", r"\boxed{(\frac12, \frac{1}{901!})}", 0),
        (r"[0.5, \infty)", r"\boxed{\left[\frac12, \infty\right)}", 1),
        (r"\begin{pmatrix} 0.5 \\ 2^2 \end{pmatrix}", r"\boxed{\begin{pmatrix} 1/2 \\ 4 \end{pmatrix}}", 1),
        ("1, 2.5", r"\boxed{\frac52} and \boxed{1}", 1),
        ("y = 2x + 0.5", r"\boxed{y = \frac12 + 2x}", 1),
        ("0.5 < x < 2", r"\boxed{\frac12 < x < 2}", 1),
        (r"\sqrt{4}", r"\boxed{x = 2}", 1),
        (r"\sqrt{4}", r"\boxed{x^2 = 2}", 0),
        ("1 + 2i", r"\boxed{2i + 1}", 1),
        (r"\text{Monday}", r"\boxed{\text{monday}}", 1),
        ("C", r"\boxed{\textbf{(C)}}", 1),
    ],
)
def test_math_compares_whole_formulas(gold, reply, reward):
    assert earned(math, reply, gold) == reward


@pytest.mark.parametrize("gold", ["C", "(C)", "c)"])
@pytest.mark.parametrize(
    ("choice", "reward"),
    [
        *((right, 1) for right in ["C", "(C).", "C)", "**C.**", "Option C", "(C) New York", "C. New York"]),
        *((wrong, 0) for wrong in ["(B)", "(C) (B)", "C, B", "(C) Rome", "(C) New", "C. or B.", "(B) New York"]),
    ],
)
def test_a_choice_is_its_letter_in_any_usual_form(gold, choice, reward):
    task = {"prompt": "Which is in America?\nA. Oslo\nB. Rome\nC. New York\nD. Bern", "answers": [gold]}
    assert exact(f"answer: {choice}", task)[0] == reward


@needs.package("math_verify")
def test_math_runs_no_code(tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    for reply in (code, f"\\boxed{{{code}}}", f"answer: $\\text{{{code}}}$"):
        assert earned(math, reply, "6") == 0
    assert not list(tmp_path.iterdir())
