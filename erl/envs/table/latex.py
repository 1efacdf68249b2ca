"""Takes the typesetting out of LaTeX, so that two spellings of one answer become the same text."""

import re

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


def without_typesetting(text: str) -> str:
    """Fonts, spacing and delimiters go, and a fraction of two numbers becomes 1/2."""
    for _ in range(3):  # one style within another
        text = _STYLED.sub(r" \1 ", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()
