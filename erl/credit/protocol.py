"""What a term of the loss is. `terms.py` lists them, and takes each through these stages."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol

import numpy as np

from erl.config.schema import Config
from erl.types import Episode, Sample

Score = Literal["old_logprobs", "reference_logprobs", "values"]  # the field of `Sample` that gets it


class Scorer(Protocol):
    """The learner's networks. Each gives an array for each sample, with an entry for each of its targets."""

    def logprobs(self, samples: Sequence[Sample]) -> list[np.ndarray]: ...

    def reference_logprobs(self, samples: Sequence[Sample]) -> list[np.ndarray]: ...

    def teacher_logprobs(self, samples: Sequence[Sample]) -> list[np.ndarray]: ...

    def values(self, samples: Sequence[Sample]) -> list[np.ndarray]: ...

    def likeliest(self, samples: Sequence[Sample], count: int) -> list[np.ndarray]: ...


@dataclass(frozen=True)
class Term:
    """Needs `rows` and `weigh`. Wherever it is given rows they are the whole step's, and `own` picks its part."""

    name: str  # its key in `algorithm.weights`, and in the metrics
    config: Config
    has_rows_when_off: ClassVar[bool] = False
    takes_played: ClassVar[bool] = True  # episodes whose first attempt the policy sampled
    takes_logged: ClassVar[bool] = False  # those whose first attempt was read from a log

    @property
    def weight(self) -> float:
        return getattr(self.config.algorithm.weights, self.name)

    @property
    def weighs_without_scores(self) -> bool:
        """Whether `weigh` may also be tried on rows that have none, to see if they are worth scoring."""
        return False

    def takes(self, episode: Episode) -> bool:
        return self.takes_logged if episode.first.logged else self.takes_played

    def own(self, rows: Iterable[Sample]) -> list[Sample]:
        return [row for row in rows if row.term == self.name]

    def rows(self, episode: Episode, group: Sequence[Episode], context: int) -> Iterable[Sample]:
        """Those of one episode. `group` is all episodes at its task; none began with a fault."""
        raise NotImplementedError

    def needs(self, rows: Sequence[Sample]) -> dict[Score, list[Sample]]:
        """The rows that must have each score. What all terms ask for is computed at once, so prefixes are shared."""
        return {}

    def score(self, rows: list[Sample], scorer: Scorer) -> list[Sample]:
        """All rows, with any scores that only this term knows how to get."""
        return rows

    def weigh(self, episodes: Sequence[Episode], rows: Sequence[Sample]) -> Iterable[Sample]:
        """The rows to train, with `advantages` that include the term's weight."""
        raise NotImplementedError

    def reweigh(self, episodes: Sequence[Episode], samples: list[Sample], scorer: Scorer) -> list[Sample]:
        """All samples of an update that is not its step's first, so that the policy has moved since `weigh`."""
        return samples

    def metrics(self, sums: Counter[str]) -> dict[str, float]:
        """Beside `loss/NAME` and `no_signal/NAME`, which every term has. `sums` are those of the step's losses."""
        return {}
