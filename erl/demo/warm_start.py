"""Teaches the demo's model to write lessons and to follow them. Rules are redrawn for every example."""

from __future__ import annotations

import logging
import random
from pathlib import Path

from erl.cache import build_once, cache_folder
from erl.demo.architecture import ARCHITECTURE, WORDS
from erl.demo.teacher import reflecting, retrying
from erl.demo.teaching import Student
from erl.demo.tiny_model import save_tiny_model
from erl.errors import RunError
from erl.rollout.demonstrations import Demonstration
from erl.seeds import stable_seed

log = logging.getLogger(__name__)

_VERSION = 1  # of this recipe, in the cache's folder names
_HALF_BATCH = 16
_ROUND = 50  # steps between checks
_MAX_STEPS = 8000
_RATE = 3e-3


def demo_model(seed: int) -> Path:
    """The folder of the taught model, made on first use."""
    return build_once(cache_folder() / "demo" / f"v{_VERSION}-seed{seed}", lambda folder: _teach(folder, seed))


def _teach(folder: Path, seed: int) -> None:
    log.info("Teaching a tiny model to reflect, on Paint worlds with redrawn rules. This is done once for a seed.")
    save_tiny_model(folder, WORDS, ARCHITECTURE, seed)
    student, rng = Student(folder), random.Random(stable_seed(seed, "warm start"))

    def easy() -> list[Demonstration]:
        uses = [retrying(rng, 3, rng.randint(2, 3), only_known=True) for _ in range(_HALF_BATCH)]
        return uses + [reflecting(rng, rng.randint(1, 3)) for _ in range(_HALF_BATCH)]

    def full() -> list[Demonstration]:
        counts = [rng.randint(0, 6) for _ in range(_HALF_BATCH)]
        uses = [retrying(rng, 6, facts, only_known=facts > 0 and rng.random() < 0.25) for facts in counts]
        return uses + [reflecting(rng, rng.randint(2, 6)) for _ in range(_HALF_BATCH)]

    # Each stage ends on a measured check, on fresh rules: some seeds take much longer than others.
    for batch, size, rate, bar in ((easy, 3, _RATE, 0.7), (full, 6, _RATE, 0.75), (full, 6, _RATE / 4, 0.92)):
        while True:
            student.study(batch, _ROUND, rate)
            writes = student.fidelity([reflecting(rng, size) for _ in range(64)])
            follows = student.fidelity([retrying(rng, size, size, only_known=True, slips=0) for _ in range(64)])
            passed = min(writes, follows) >= bar
            if passed or student.steps % (4 * _ROUND) == 0:
                log.info(f"  step {student.steps}: writes the right lesson {writes:.0%}, follows one {follows:.0%} ({size} turns)")
            if passed:
                break
            if student.steps >= _MAX_STEPS:
                raise RunError(f"The demo's model did not learn to reflect in {_MAX_STEPS} steps. Try another seed.")
    student.save()
