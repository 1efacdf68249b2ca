"""The built-in reward functions of `table`. Their feedback says what kind of miss it was, never the answer."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from erl.envs.answers import answer_reward
from erl.envs.replies import CutOff, final_answer, without_thoughts
from erl.envs.table.formulas import same_formula
from erl.envs.table.marks import Marked, final_part, marked_answer, without_typesetting
from erl.envs.table.numbers import given_number, gold_value, only_number

_RIGHT = "The answer is correct."
_FORMULA = re.compile(r"(?<!\\)\$\$?(.+?)(?<!\\)\$\$?|\\[(\[](.+?)\\[)\]]", re.DOTALL)
_MAX_FORMULA = 2000  # characters
_LABEL = re.compile(r"^[*# ]*(?:final )?answer\**:[*\s]*(?:```\w*\n)?", re.IGNORECASE | re.MULTILINE)
_CHOICE = re.compile(r"(?:(?:option|choice) )?(?:\( ?([a-z]) ?\)|([a-z])(?:[).:]|$))[*.:]*(?: (?P<text>.+))?")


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
    if not isinstance(reply, CutOff):  # a grid takes several lines after its label
        given |= _spellings(_LABEL.split(without_thoughts(reply))[-1])
    if any(given & _spellings(answer) for answer in accepted_answers(task)) or _is_right_choice(reply, task):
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
    if number(reply, task)[0] or _is_right_choice(reply, task):
        return 1.0, _RIGHT
    formula = _given_formula(reply)
    if not formula or len(formula) > _MAX_FORMULA:
        return 0.0, "No answer was found. Put it in \\boxed{}."
    if any(same_formula(_formula(final_part(answer)), formula) for answer in task["answers"]):
        return 1.0, _RIGHT
    return 0.0, "The answer is wrong."


def _is_right_choice(reply: str, task: Mapping[str, Any]) -> bool:
    marked = marked_answer(reply)
    prompt = _plain(task.get("prompt", "").replace("\n", " | "))
    letter = _choice(marked.text if marked else final_answer(reply), prompt)
    return letter is not None and any(letter == _choice(answer, prompt) for answer in accepted_answers(task))


def _choice(text: str, prompt: str) -> str | None:
    """The letter of B, (B) or B). Words may follow it only if they are all of that option in the prompt."""
    choice = _CHOICE.fullmatch(_plain(without_typesetting(text).strip("$")))
    if choice is None:
        return None
    letter = choice[1] or choice[2]
    option = rf"\b{letter}[).:] {re.escape(choice['text'] or '')}[.,;]?(?: \|| \(?[a-z][).:] |$)"
    return letter if not choice["text"] or re.search(option, prompt) else None


def _given_formula(reply: str) -> str:
    marked = marked_answer(reply)
    if marked is not None and marked.boxed:
        return marked.text
    if marked is None and isinstance(reply, CutOff):
        return ""
    text = marked.text if marked else without_thoughts(reply)
    formulas = list(_FORMULA.finditer(text, max(0, len(text) - _MAX_FORMULA)))
    if not formulas:
        return _formula(text)
    start = formulas[0 if marked else -1].start()
    end = formulas[-1].end()
    with_one = f"{text[:start]}1{text[end:]}"  # the words around a formula must leave it alone, as they must a number
    value = only_number(Marked(with_one, boxed=False)) if marked else given_number(with_one)
    return _formula(text[start:end]) if value == 1 else ""


def _formula(text: str) -> str:
    """Without the words and dollar signs around it. Several formulas are a list."""
    formulas = [dollars or brackets for dollars, brackets in _FORMULA.findall(text[:_MAX_FORMULA])]
    return ", ".join(formulas) or text.removesuffix(".")


def _spellings(text: str) -> set[str]:
    """As it stands, and without its typesetting. Spaces in a formula mean nothing, except between digits."""
    bare = without_typesetting(re.sub(r"^\$\$?([^$]+)\$\$?\.?$", r"\1", text.strip()))
    compact = re.sub(r" ?([-+=,/^(){}\[\]\\]) ?", r"\1", _plain(bare))
    is_formula = "\\" in text or "^" in text or bare.startswith(("[", "(", "{"))
    return {_plain(text), _plain(bare), compact if is_formula else ""} - {""}


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).removesuffix(".").strip('"*`')


REWARDS = {"exact": exact, "f1": f1, "number": number, "math": math}
