"""The built-in reward functions of `table`. Their feedback says what kind of miss it was, never the answer."""

from __future__ import annotations

import logging
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from erl.envs.answers import answer_reward
from erl.envs.replies import CutOff, final_answer, without_thoughts
from erl.envs.table.latex import without_typesetting
from erl.envs.table.marks import final_part, marked_answer
from erl.envs.table.numbers import given_number, gold_value

_RIGHT = "The answer is correct."
_FORMULA = re.compile(r"(?<!\\)\$\$?(.+?)(?<!\\)\$\$?|\\[(\[](.+?)\\[)\]]", re.DOTALL)
_MAX_FORMULA = 2000  # characters


def accepted_answers(task: Mapping[str, Any]) -> list[str]:
    """The gold answers, and the result of each that is a worked solution."""
    accepted = list(task["answers"])
    for answer in task["answers"]:
        result = final_part(answer)
        if result != answer:
            accepted.append(result)
            if gold_value(result) is not None:
                accepted.append(result.replace(",", ""))
    return list(dict.fromkeys(accepted))


def exact(reply: str, task: Mapping[str, Any]) -> tuple[float, str]:
    """Signs and inner punctuation count: -1.5 is not 15."""
    marked = marked_answer(reply)
    given = _spellings(marked.text if marked else final_answer(reply)) | _spellings(reply)
    if any(given & _spellings(answer) for answer in accepted_answers(task)):
        return 1.0, _RIGHT
    return 0.0, "The answer is wrong, or has words beside the expected ones."


def f1(reply: str, task: Mapping[str, Any]) -> tuple[float, str]:
    answer = final_answer(reply)
    reward = answer_reward(answer, accepted_answers(task)) if answer else 0.0
    if reward == 1:
        return reward, _RIGHT
    return reward, f"The answer is partly right (word overlap {reward:.2f})." if reward else "The answer is wrong."


def number(reply: str, task: Mapping[str, Any]) -> tuple[float, str]:
    given = given_number(reply)
    if given is None:
        return 0.0, "The answer must be a number, written in digits."
    if given in map(gold_value, task["answers"]):
        return 1.0, _RIGHT
    return 0.0, "The last number in the answer is wrong."


def math(reply: str, task: Mapping[str, Any]) -> tuple[float, str]:
    """math-verify decides whether two formulas are equal. Its time limits need a process's main thread."""
    import math_verify

    if number(reply, task)[0]:
        return 1.0, _RIGHT
    formula = _given_formula(reply)
    if not formula or len(formula) > _MAX_FORMULA:
        return 0.0, "No answer was found. Put it in \\boxed{}."
    logging.getLogger("math_verify").setLevel(logging.CRITICAL)  # it would print each reply that it gives up on
    given = _parsed(formula)
    if any(math_verify.verify(_parsed(_formula(final_part(answer))), given) for answer in task["answers"]):
        return 1.0, _RIGHT
    return 0.0, "The answer is wrong."


def _given_formula(reply: str) -> str:
    marked = marked_answer(reply)
    if marked is not None:
        return marked.text if marked.boxed else _formula(marked.text)
    if isinstance(reply, CutOff):
        return ""
    text = without_thoughts(reply)
    formulas = list(_FORMULA.finditer(text[-_MAX_FORMULA:]))
    return _formula(formulas[-1][0] if formulas else text)


def _formula(text: str) -> str:
    """Without the words and dollar signs around it. Several formulas are a list."""
    formulas = [dollars or brackets for dollars, brackets in _FORMULA.findall(text[:_MAX_FORMULA])]
    return ", ".join(formulas) or text.removesuffix(".")


def _parsed(formula: str) -> list[Any]:
    """As LaTeX only, and whole: math-verify's other readers take a number out of a larger expression."""
    import math_verify

    latex = math_verify.LatexExtractionConfig(boxed_match_priority=0)
    return list(math_verify.parse(f"\\boxed{{{formula}}}", [latex], extraction_mode="first_match"))


def _spellings(text: str) -> set[str]:
    """As it stands, and without its typesetting. Spaces in a formula mean nothing, except between digits."""
    bare = without_typesetting(re.sub(r"^\$\$?([^$]+)\$\$?\.?$", r"\1", text.strip()))
    compact = re.sub(r" ?([-+=,/^(){}\[\]\\]) ?", r"\1", _plain(bare))
    is_formula = "\\" in text or "^" in text
    return {_plain(text), _plain(bare), compact if is_formula else ""} - {""}


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).removesuffix(".").strip('"*`')


REWARDS = {"exact": exact, "f1": f1, "number": number, "math": math}
