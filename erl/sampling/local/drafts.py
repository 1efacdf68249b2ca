"""Guesses at a reply's next tokens, from the other replies of the session: its siblings, and the attempt that failed.

The last passes of a step have few rows, and each reads all the weights, so a guessed token costs little. A token is
drawn from its seed and its place, with or without a guess. If it is the guessed one, the pass has the next logits too.
"""

from __future__ import annotations

from collections.abc import Sequence

from erl.types import Ids

FEW_ROWS = 16  # a pass with more gets no drafts
_MOST = 2  # tokens in a draft
_LONGEST_MATCH = 4
_MOST_ENDINGS = 1 << 18  # that are remembered
_LEAST_SHARE = 0.2  # of drafted tokens, that must be right for drafting to go on
_ALLOWANCE = 8  # right ones that are assumed at the start


class Drafts:
    def __init__(self) -> None:
        self._next: dict[Ids, int] = {}  # what last followed each short run of tokens
        self.drafted = 0
        self.accepted = 0

    def observe(self, reply: Sequence[int]) -> None:
        """It has just got its last token."""
        if len(self._next) > _MOST_ENDINGS:
            self._next.clear()
        before = tuple(reply[-_LONGEST_MATCH - 1 : -1])
        for start in range(len(before)):
            self._next[before[start:]] = reply[-1]

    def after(self, reply: Sequence[int], room: int, stop_ids: frozenset[int]) -> Ids:
        """At most `room` tokens."""
        if self.accepted + _ALLOWANCE < _LEAST_SHARE * self.drafted:
            return ()
        ending = tuple(reply[-_LONGEST_MATCH:])
        draft: Ids = ()
        while len(draft) < min(room, _MOST):
            runs = (ending[start:] for start in range(len(ending)))
            token = next((self._next[run] for run in runs if run in self._next), None)
            if token is None or token in stop_ids:
                break
            draft += (token,)
            ending = (*ending, token)[-_LONGEST_MATCH:]
        return draft
