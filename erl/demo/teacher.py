"""A scripted player of Paint with redrawn rules. It uses only what it has seen, so it shows a skill and no answer."""

from __future__ import annotations

import random
from collections.abc import Mapping

from erl.envs.games.paint import BRUSHES, COLOURS, Paint, draw_rule, stroke
from erl.sft.demonstrations import Demonstration, Exchange

_SLIPS = 0.15  # share of moves made at random, and not trained, so that the student also sees imperfect histories


def reflecting(rng: random.Random, turns: int) -> Demonstration:
    """An attempt, and its lesson: each brush that was used, in order, with its colour."""
    rule = draw_rule(rng)
    observation, moves = _play(rng, rule, {}, rng.choices(COLOURS, k=turns), slips=rng.choice((_SLIPS, _SLIPS, 1.0)))
    transcript = " ".join([observation, *(f"{each.reply} {each.observation}" for each in moves)])
    lesson = _lesson({each.reply: rule[each.reply] for each in moves})
    return Demonstration.of("", f"{transcript} reflect", [Exchange(lesson)])


def retrying(rng: random.Random, turns: int, facts: int, only_known: bool, slips: float = _SLIPS) -> Demonstration:
    """An attempt after a lesson about `facts` brushes. With `only_known`, it is asked for their colours only."""
    rule = draw_rule(rng)
    known = {brush: rule[brush] for brush in rng.sample(BRUSHES, facts)}
    colours = rng.choices(list(known.values()) if only_known else COLOURS, k=turns)
    observation, moves = _play(rng, rule, known, colours, slips)
    # An untrained last exchange, as a reply of one word is never closed in play.
    return Demonstration.of(_lesson(known), observation, [*moves, Exchange("", trained=False)])


def _lesson(known: Mapping[str, str]) -> str:
    return " ".join(stroke(brush, colour) for brush, colour in sorted(known.items()))


def _play(
    rng: random.Random, rule: Mapping[str, str], lesson: Mapping[str, str], colours: list[str], slips: float
) -> tuple[str, list[Exchange]]:
    """The first observation, and the moves."""
    env = Paint(rule)
    brush_for = {colour: brush for brush, colour in lesson.items()}
    start = env.reset({"colours": colours})
    exchanges = []
    for colour in colours:
        slipped = rng.random() < slips
        if slipped:
            brush = rng.choice(BRUSHES)
        else:
            brush = brush_for.get(colour) or rng.choice([each for each in BRUSHES if each not in brush_for.values()])
        brush_for[rule[brush]] = brush
        exchanges.append(Exchange(brush, env.step(brush).observation, trained=not slipped))
    return start.observation, exchanges
