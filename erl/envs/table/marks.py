"""What a reply, or a worked solution, marks as its answer, and that answer without its typesetting."""

from __future__ import annotations

import re
from typing import NamedTuple

from erl.envs.replies import CutOff, parse_action, without_thoughts

_MAX_CHARACTERS = 20_000  # of a reply's end; it bounds the time that the patterns take
_BOX_OR_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*\{)|\\.|[{}]")
# GSM8K's mark. Before words, or a number that counts a section, it is a Markdown heading.
_HASHES = re.compile(r"(?<!#)####[ \t]*(?=[-\u2212+$\\]{0,3}\.?\d)(?!\d+(?:[.):][ \t]+\S|st|nd|rd|th))")
_LISTING = re.compile(r"[\s$]{0,9}(?:,|,? ?(?:\\text\{ ?)?(?:and|or)(?: ?\})?)[\s$]{0,9}")
_BOX_NUMBER = re.compile("\ue000(\\d+)")

_STYLED = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|rm|it)|mbox|boldsymbol)\s*\{([^{}]*)\}")
_SIMPLE = r"-?\d+(?:[,.]\d+)*"
_FRACTION = rf"\\frac\s*\{{\s*({_SIMPLE})\s*\}}\s*\{{\s*({_SIMPLE})\s*\}}"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        ("\u2212", "-"),
        (r"\{,\}", ","),
        (r"(?<=[\d,])\\[,!](?=\d{3})", ""),  # 1\,000
        (r"\\([$%])", r"\1"),
        (r"\\(?:left|right|displaystyle)(?![a-zA-Z])|\\!|(?<!\\)\\[()\[\]]", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad\b", " "),
        (r"\^\s*(?:\\circ|\{\\circ\})|\\degree", "\u00b0"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac\s*(\d)", r"\\frac{\1}"),
        (r"(\\frac\{\d+\}|\\sqrt|\^)\s*(\d+)", r"\1{\2}"),
        (r"(?<=\d)(?=\\frac)", " "),  # a mixed number
        # Beside a power, a slash or another number, 1/2 would bind otherwise than the fraction did.
        (rf"(?<![/^}}]){_FRACTION}(?![\^!\d]|\.\d|\\frac)", r"\1/\2"),
    ]
]


class Marked(NamedTuple):
    text: str
    boxed: bool  # so it is all LaTeX, and none of it prose


def marked_answer(reply: str) -> Marked | None:
    """The last answer in any form that `parse_action` knows, in a box however deeply nested, or after ####."""
    text = without_thoughts(reply)[-_MAX_CHARACTERS:].replace("\ue000", "")
    boxes = _boxes(text)
    tagged = text
    for number, (start, _, end) in reversed(list(enumerate(boxes))):  # a stand-in keeps the LaTeX as it was written
        tagged = f"{tagged[:start]}<answer>\ue000{number}</answer>{tagged[end:]}"
    tagged = _HASHES.sub("\nanswer: ", tagged)
    action = parse_action(CutOff(tagged) if isinstance(reply, CutOff) else tagged)
    if action is None or action.verb != "answer":
        return None
    stand_in = _BOX_NUMBER.search(action.text)
    return Marked(boxes[int(stand_in[1])].content, True) if stand_in else Marked(action.text, False)


def final_part(gold: str) -> str:
    """Of a worked solution, what follows its #### or stands in its last box. Any other answer is all final."""
    if "####" in gold:
        return gold.rpartition("####")[2].strip() or gold
    boxes = _boxes(gold)
    return boxes[-1].content if boxes else gold


class _Box(NamedTuple):
    start: int
    content: str
    end: int


def _boxes(text: str) -> list[_Box]:
    """The closed boxes that hold no other, in order. Those that "and", "or" or a comma joins are one list."""
    boxes: list[_Box] = []
    opened = []
    for token in _BOX_OR_BRACE.finditer(text):
        if token["box"] or token[0] == "{":
            opened.append(token)
        elif token[0] == "}" and opened:
            opening = opened.pop()
            if opening["box"] and not (boxes and boxes[-1].start > opening.start()):
                boxes.append(_Box(opening.start(), text[opening.end() : token.start()].strip(), token.end()))
    joined: list[_Box] = []
    for box in filter(lambda box: box.content, boxes):
        if joined and joined[-1].content != box.content and _LISTING.fullmatch(text, joined[-1].end, box.start):
            joined[-1] = _Box(joined[-1].start, f"{joined[-1].content}, {box.content}", box.end)
        else:
            joined.append(box)
    return joined


def without_typesetting(text: str) -> str:
    """Fonts, spacing and delimiters go, and a fraction of two numbers becomes 1/2."""
    for _ in range(3):  # one style within another
        text = _STYLED.sub(r" \1 ", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()
