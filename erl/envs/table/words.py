"""Whether the words around a number leave its value alone, as a unit does and a variable or a bound does not."""

from __future__ import annotations

import re
import unicodedata

SCALES = {
    "dozen": 12,
    "hundred": 10**2,
    "thousand": 10**3,
    "lakh": 10**5,
    "million": 10**6,
    "crore": 10**7,
    "billion": 10**9,
    "trillion": 10**12,
}
# A word of up to three letters may as well be a product of variables, so only these are known to be none.
_UNITS = re.compile(
    "[kcdmn]m|[km]g|ml|cc|ft|yd|mi|in|oz|lb|gal|qt|sq|cu|hr|min|ms|sec|yr|mph|kph|rpm|mol|cal|deg|rad|ohm"
    "|k?hz|[km]hz|k?pa|atm|psi|k[jnw]|kwh|[kmgt]b|usd|eur|gbp|rs|am|pm|st|nd|rd|th"
    "|bag|box|boy|bus|can|car|cat|cow|cup|day|dog|egg|hat|hen|jar|kid|lap|man|men|pen|pet|pie|pig|row|set|ton|toy|way",
    re.IGNORECASE,
)
_JOINING = re.compile(
    "a|an|the|and|but|so|as|at|by|for|if|is|it|of|off|on|to|per|are|was|has|had|did|do|he|she|we|you|her|his|its|our"
    "|all|any|not|now|new|old|red|big|out|too|up|ago|due|let|may|who|why|how|yes|no|ok",
    re.IGNORECASE,
)
_PARTS = r"hal(?:f|ves)|(?:third|quarter|(?:four|fif|six|seven|eigh|nin|ten|twelf|hundred|thousand)th)s?"
_NUMERAL = (
    r"zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|(?:twen|thir|for|fif|six|seven"
    rf"|eigh|nine)ty|{_PARTS}|(?:{'|'.join(SCALES)})s?|\w*illi[oa]\w*|millon\w*"
)
_OPERATION = r"plus|minus|(?:divided|multiplied) by|modulo|choose"
_CHANGES_WHAT_FOLLOWS = re.compile(
    rf"(?:\b(?:{_NUMERAL}|{_OPERATION}|times|twice|double|triple|negative|(?:arc)?(?:sin|cos|tan)|log|ln|exp|sqrt"
    r"|than(?: or equal to)?|at (?:least|most)|over|under|above|below|up to|exceed\w*|nearly|almost|except|anything but"
    rf"|(?:{_PARTS}|square|cube|power|reciprocal|inverse|opposite|negative|factorial|multiple|factor|log\w*|sine) of"
    r"|between \S+ and)|(?:\bnot|\bnever|n['\u2019]t)(?: (?:be|equal|to|quite))*|(?:%|percent) of|\d (?:to|and)"
    r"|[-\u2013<>!]=?|(?<![\w'\u2019])[b-z])(?: (?:about|around|exactly))? \(?$",
    re.IGNORECASE,
)
_CHANGES_WHAT_PRECEDES = re.compile(
    rf"[ (-]*(?:{_NUMERAL}|factorial|point|grand)\b"
    rf"|(?: \w+){{0,2}}?,?[ (]+(?:{_OPERATION}|(?:and|or|over|to|times|below) (?:an? )?(?:{_NUMERAL})|times [b-z]"
    r"|or (?:more|less|fewer|so|higher|lower|greater|above|below|over|under)|at (?:least|most)|to the \w* ?power)\b"
    r"|(?: \w+){0,2}(?:[+*^<>\u00b1\u00b7\u00d7\u00f7\u2260\u2264\u2265]|\\[a-z])",
    re.IGNORECASE,
)
_MATHEMATICS = re.compile("(?:arc)?(?:sin|cos|tan|log|exp).?|sqrt.?|alpha|beta|gamma|delta|theta|lambda|sigma|omega")
_LETTERS = re.compile(r"[^\W\d_]+")
_TERM = re.compile(
    r"\d[a-z](?![a-zA-Z]| ?\d)|\d [xyz] ?$|(?<![a-zA-Z\d\\])[a-z] ?(?:\^|[-+*/] ?\d)|\d ?[-+*/] ?[xyzn]\b"
)


def leave_alone(before: str, after: str, *, formula: bool) -> bool:
    """Of the text on a number's line. In a `formula`, a lone letter is a variable and never a unit."""
    if _CHANGES_WHAT_FOLLOWS.search(before[-60:]) or _CHANGES_WHAT_PRECEDES.match(after[:100]):
        return False
    if formula and not all(_is_word(word, "") or _JOINING.fullmatch(word) for word in _LETTERS.findall(before)):
        return False
    if remark := re.match(r" ?[(\[]([^)\]]*)", after):  # or a factor
        return any(_is_word(word, "") for word in _LETTERS.findall(remark[1]))
    if not re.match(r"[ /\u2013-]*[^\s.,;:!?)\]'%\u00b0]", after):
        return True
    following = re.match(rf"([ /\u2013-]*)({_LETTERS.pattern})(.*)", after)
    if following is None:
        mark = after.lstrip()[0]
        return mark == "|" or unicodedata.category(mark) == "So"  # a table's rule, or an emoji
    gap, word, rest = following.groups()
    if gap == " " and not formula and (word in ("m", "g", "s", "h", "l", "L") or (word == "I" and rest)):
        return True
    return _is_word(word, rest if " " in gap else "")


def is_equation_to_solve(text: str) -> bool:
    """`2x = 8` does not answer 8, as `x = 8` and `2 + 6 = 8` do."""
    return "=" in text and _TERM.search(text.partition("=")[0]) is not None


def _is_word(letters: str, rest: str) -> bool:
    if not letters.isascii():
        return len(letters) > 1
    if _MATHEMATICS.fullmatch(letters):
        return False
    if re.fullmatch("[A-Z]{2,}s", letters):  # DVDs
        return True
    if len(letters) > 3:
        return re.search("[aeiou]", letters, re.IGNORECASE) is not None and not set(letters) <= set("abcdxyz")
    goes_on = re.match(r"(?:'\w+)?,? \w", rest)
    return bool(
        _UNITS.fullmatch(letters)
        or _UNITS.fullmatch(letters.removesuffix("s"))
        or (goes_on and _JOINING.fullmatch(letters))
    )
