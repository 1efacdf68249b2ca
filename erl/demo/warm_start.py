"""Teaches the demo's model to write lessons and to follow them. Rules are redrawn for every example."""

from __future__ import annotations

import logging
import random
from pathlib import Path

from erl.demo.student import Student, save_tiny_model
from erl.demo.teacher import reflecting, retrying
from erl.errors import RunError
from erl.planning.demo_architecture import ARCHITECTURE, WORDS
from erl.sft.demonstrations import Demonstration
from erl.system.files import build_once, cache_folder
from erl.system.progress import listening, report_progress
from erl.system.seeds import stable_seed

log = logging.getLogger(__name__)

_VERSION = 1  # of this recipe, in the cache's folder names
_HALF_BATCH = 16
_TURNS = 6
_ROUND = 100  # steps between checks
_MAX_STEPS = 5000
_STAGES = ((5e-3, 0.65), (1.2e-3, 0.9))  # a rate, and the score on fresh rules at which its stage ends


def demo_model(seed: int) -> Path:
    """The folder of the taught model, made on first use."""
    return build_once(cache_folder() / "demo" / f"v{_VERSION}-seed{seed}", lambda folder: _teach(folder, seed))


def _teach(folder: Path, seed: int) -> None:
    log.info("Teaching a tiny model to reflect, on Paint worlds with redrawn rules. This is done once for a seed.")
    save_tiny_model(folder, WORDS, ARCHITECTURE, seed)
    report_progress("teaching the demo's model")
    with listening(lambda *_: None):  # or every step of the teaching would flicker past
        student = Student(folder)
        _give_lessons(student, random.Random(stable_seed(seed, "warm start")))
        student.save()


def _give_lessons(student: Student, rng: random.Random) -> None:
    def batch() -> list[Demonstration]:
        counts = [rng.randint(0, _TURNS) for _ in range(_HALF_BATCH)]
        uses = [retrying(rng, _TURNS, facts, only_known=facts > 0 and rng.random() < 0.5) for facts in counts]
        return uses + [reflecting(rng, rng.randint(1, _TURNS)) for _ in range(_HALF_BATCH)]

    for rate, bar in _STAGES:
        writes = follows = 0.0
        while min(writes, follows) < bar:
            if student.steps >= _MAX_STEPS:
                raise RunError(f"The demo's model did not learn to reflect in {_MAX_STEPS} steps. Try another seed.")
            student.study(batch, _ROUND, rate)
            writes = student.fidelity([reflecting(rng, _TURNS) for _ in range(64)])
            follows = student.fidelity([retrying(rng, _TURNS, _TURNS, only_known=True, slips=0) for _ in range(64)])
            log.info(f"  step {student.steps}: writes the right lesson {writes:.0%}, follows a lesson {follows:.0%}")
