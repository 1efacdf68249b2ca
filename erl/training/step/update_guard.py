"""`train.guard`: takes back an update that wrecks the policy, and lowers the rate for the rest of the run.

How far the policy moved says nothing, since imitation moves it far on purpose. But no sound update makes the replies
that it favours, and those that won, far less likely. One that does has overshot.
"""

from __future__ import annotations

import itertools
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from erl.config.schema import Config
from erl.learning.learner import Learner
from erl.learning.losses import LEAST_LOGPROB
from erl.training.step.metrics import Metrics
from erl.types import Episode, Sample, SoftSample

FORMAT = 1
_FILE = "guard.json"

# The nats that a good reply may lose. A fall is measured in these allowances, so above 1 it is a wreck.
_NATS_A_REPLY = 3.0
_NATS_A_TOKEN = 0.2
_HARMLESS = 1 / 8  # a rate that only just passes would wear the policy down in a few steps
_FIRST_LOOK = 4  # replies that are scored after every update, in at least two rows
_SUSPECT = 1 / 2  # so few replies may fall only this far in a wreck
_SECOND_LOOK = 16  # rows that are scored then
_CUT = 4  # of the rate. Half of a fatal one may pass, and yet be too high to learn at
_MOST_CUTS = 5  # in one update


@dataclass(frozen=True)
class Witness:
    """A row whose replies the update should not harm."""

    row: Sample
    good: np.ndarray  # which of its targets
    before: np.ndarray  # their log-probabilities

    @property
    def replies(self) -> int:
        return 1 + int((np.diff(self.row.positions[self.good]) > 1).sum())


class UpdateGuard:
    """Every rank holds the same samples and scores, and so decides alike."""

    def __init__(self, config: Config, checkpoint: Path | None = None) -> None:
        self._config = config
        self._share = _stored_share(checkpoint, config)  # of `train.learning_rate`, that is left
        self._falls: list[float] = []

    @property
    def config(self) -> Config:
        """The run's, with the rate as it has been lowered."""
        train = self._config.train
        return replace(self._config, train=replace(train, learning_rate=self._share * train.learning_rate))

    def check(self, learner: Learner, witnesses: Sequence[Witness], rate: float) -> float:
        """After an update at `rate`. Returns the rate to go on with, at which a wrecking update has been made anew."""
        if not witnesses:
            return rate
        first = _first_look(witnesses)
        fall = _fall(learner, first)
        if fall > _SUSPECT and len(witnesses) > len(first):
            fall = _fall(learner, witnesses)
        self._falls.append(fall)
        if fall <= 1:
            return rate
        for _ in range(_MOST_CUTS):
            rate /= _CUT
            self._share /= _CUT
            learner.shorten_update(rate)
            if _fall(learner, witnesses) <= _HARMLESS:
                return rate
        learner.shorten_update(0.0)
        return rate

    def end_step(self) -> Metrics:
        falls, self._falls = self._falls, []
        metrics: Metrics = {"guard/fall": max(falls)} if falls else {}
        if wrecks := sum(fall > 1 for fall in falls):
            metrics |= {"guard/taken_back": wrecks, "guard/learning_rate": self.config.train.learning_rate}
        return metrics

    def records(self) -> dict[str, Any]:
        """For a checkpoint, by the name of their JSON file."""
        state = {"format": FORMAT, "learning_rate": self._config.train.learning_rate, "share": self._share}
        return {_FILE: state} if self._share < 1 else {}


def witnesses_of(
    episodes: Sequence[Episode], trained: Sequence[Sample], before: Sequence[np.ndarray], fresh: Sequence[Sample]
) -> list[Witness]:
    """A few distinct rows, taken in turn from each term and from those that won with no advantage.

    `before` are the log-probabilities that the update found in its rows, `trained`. Other rows can serve only if they
    are `fresh`: drawn from the weights that the update began with, so that the sampler's stand in.
    """
    known = {row: row.sampler_logprobs for row in fresh} | dict(zip(trained, before, strict=True))
    kinds: dict[str | None, dict[Any, Witness]] = defaultdict(dict)
    for row, logprobs in known.items():
        if logprobs is None or row.advantages is None or isinstance(row, SoftSample):
            continue
        favoured = row.advantages > 0
        won = row.term == "first" and episodes[row.episode].first.success
        good = row.advantages >= 0 if won else favoured
        if good.any():
            kinds[row.term if favoured.any() else None][row.ids] = Witness(row, good, logprobs[good])
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(*map(_across_tasks, kinds.values())))
    return list(itertools.islice(filter(None, in_turn), _SECOND_LOOK))


def _across_tasks(witnesses: dict[Any, Witness]) -> list[Witness]:
    """Neighbours are of one task, so the first few are taken far apart."""
    listed = list(witnesses.values())
    stride = max(len(listed) // _FIRST_LOOK, 1)
    return [witness for start in range(stride) for witness in listed[start::stride]]


def _first_look(witnesses: Sequence[Witness]) -> Sequence[Witness]:
    """A row of many turns costs all that lies between them."""
    enough = 1 + int(np.searchsorted(np.cumsum([each.replies for each in witnesses]), _FIRST_LOOK))
    return witnesses[: max(enough, 2)]


def _fall(learner: Learner, witnesses: Sequence[Witness]) -> float:
    lost = 0.0
    allowed = 0.0
    for witness, after in zip(witnesses, learner.logprobs([each.row for each in witnesses]), strict=True):
        lost += (np.fmax(witness.before, LEAST_LOGPROB) - np.fmax(after[witness.good], LEAST_LOGPROB)).sum()
        allowed += _NATS_A_REPLY + _NATS_A_TOKEN * len(witness.before)
    return float(lost / allowed)


def _stored_share(checkpoint: Path | None, config: Config) -> float:
    """A branch that names another rate gets that rate."""
    if checkpoint is None or not config.train.guard or not (checkpoint / _FILE).is_file():
        return 1.0
    stored = json.loads((checkpoint / _FILE).read_text())
    return stored["share"] if stored["learning_rate"] == config.train.learning_rate else 1.0
