"""Guesses at a reply's next tokens, from the other replies of the session: its siblings, and the attempt that failed.

The last passes of a step have few rows, and each reads all the weights, so a guessed token costs little. A token is
drawn from its seed and its place, with or without a guess. If it is the guessed one, the pass has the next logits too.
"""

from __future__ import annotations

from collections.abc import Sequence

from erl.types import Ids

_PASS_COST = {"cpu": 8, "cuda": 64}  # the rows that take as long as a pass with none
_MOST = 8  # tokens in a draft
_LONGEST_MATCH = 4
_MOST_ENDINGS = 1 << 18  # that are remembered
_FIRST_CHANCE = 0.4  # that a guess is right, which counts as one trial


class Drafts:
    """Every token that is drawn tests the guess that would have been made, so it knows each kind's chance."""

    def __init__(self, device: str) -> None:
        self._pass_cost = _PASS_COST.get(device, _PASS_COST["cpu"])
        self._next: dict[Ids, int] = {}  # what last followed each short run of tokens
        self._right = [_FIRST_CHANCE] * (_LONGEST_MATCH + 1)  # by the length of the run that a guess follows
        self._tried = [1] * (_LONGEST_MATCH + 1)

    def observe(self, reply: Sequence[int]) -> None:
        """It has just got its last token."""
        if len(self._next) > _MOST_ENDINGS:
            self._next.clear()
        before = tuple(reply[-_LONGEST_MATCH - 1 : -1])
        if match := self._longest_match(before):
            self._right[len(match)] += self._next[match] == reply[-1]
            self._tried[len(match)] += 1
        for start in range(len(before)):
            self._next[before[start:]] = reply[-1]

    def after(self, reply: Sequence[int], room: int, stop_ids: frozenset[int], running: int) -> Ids:
        """At most `room` tokens, while one is likely to save more than the row that it costs.

        A right one saves a later row, and this reply's share of a pass.
        """
        saving = 1 + self._pass_cost / running
        ending = tuple(reply[-_LONGEST_MATCH:])
        draft: Ids = ()
        while len(draft) < min(room, _MOST) and (match := self._longest_match(ending)):
            token = self._next[match]
            saving *= self._right[len(match)] / self._tried[len(match)]
            if saving < 1 or token in stop_ids:
                break
            draft += (token,)
            ending = (*ending, token)[-_LONGEST_MATCH:]
        return draft

    def _longest_match(self, ending: Ids) -> Ids:
        while ending and ending not in self._next:
            ending = ending[1:]
        return ending
