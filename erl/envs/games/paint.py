"""Paint: eight brushes paint eight colours by a hidden rule. Reward is so sparse that it pays to remember a failure."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from erl.config.fields import setting
from erl.envs.protocol import Env, Start, Step
from erl.envs.suite import Split, Suite
from erl.errors import InputError
from erl.system.seeds import stable_seed
from erl.tasks.files import Row
from erl.types import Task

COLOURS = ("red", "orange", "yellow", "green", "cyan", "blue", "purple", "black")
BRUSHES = tuple(f"brush{number}" for number in range(1, 9))


def question(colour: str) -> str:
    return f"{colour}?"


def stroke(brush: str, colour: str) -> str:
    """What the environment shows after a move. One word, so that a tiny model can keep the pair together."""
    return f"{brush}={colour}"


def draw_rule(rng: random.Random) -> dict[str, str]:
    """Brush -> colour."""
    return dict(zip(BRUSHES, rng.sample(COLOURS, len(COLOURS)), strict=True))


class Paint(Env):
    """Each turn asks for a colour and shows what the chosen brush painted, never which brush was right."""

    def __init__(self, rule: Mapping[str, str], system: str = "") -> None:
        self._rule = rule
        self._system = system

    def reset(self, task: Mapping[str, Any]) -> Start:
        self._wanted = list(task["colours"])
        self._painted: list[str] = []
        return Start(self._system, question(self._wanted[0]))

    def step(self, text: str) -> Step:
        named = [word for word in text.lower().split() if word in self._rule]
        self._painted.append(self._rule[named[-1]] if named else "nothing")
        painted = stroke(named[-1], self._painted[-1]) if named else "nothing"
        turn = len(self._painted)
        mistake = None if self._painted[-1] == self._wanted[turn - 1] else turn
        if turn < len(self._wanted):
            return Step(f"{painted} {question(self._wanted[turn])}", mistake=mistake)
        return Step(painted, reward=float(self._painted == self._wanted), done=True, mistake=mistake)

    def expert(self) -> Sequence[str]:
        brushes = {colour: brush for brush, colour in self._rule.items()}
        return [brushes[colour] for colour in self._wanted]


@dataclass(frozen=True)
class PaintOptions:
    length: int = setting(6, "Colours in a task. All must be right for a reward.", at_least=1, at_most=16)
    system: str | None = setting(None, "A system prompt; there is none built in.")


class PaintSuite(Suite[PaintOptions]):
    """The rule is drawn from the run's seed, and is the same for all its tasks."""

    options_type = PaintOptions

    def tasks(self, split: Split) -> list[Task]:
        tasks = super().tasks(split)
        longest = max(len(task.data["colours"]) for task in tasks)
        if longest > self.source.max_turns:
            raise InputError(f"{self.key}.max_turns is {self.source.max_turns}, but a task has {longest} colours.")
        return tasks

    def make(self) -> Env:
        return Paint(draw_rule(random.Random(stable_seed(self.seed, "paint rule"))), self.options.system or "")

    def generate(self, split: Split) -> list[dict[str, Any]]:
        length = self.options.length
        base = len(COLOURS)
        numbers = random.Random(stable_seed(self.seed, "paint tasks")).sample(
            range(base**length), min(base**length, 4200)
        )
        held_out = min(200, len(numbers) // 4)
        chosen = numbers[:held_out] if split == "eval" else numbers[held_out:]
        return [{"colours": [COLOURS[number // base**place % base] for place in range(length)]} for number in chosen]

    def read_row(self, row: Row) -> dict[str, Any]:
        colours = row.values.get("colours")
        colours = colours.split() if isinstance(colours, str) else colours
        if not isinstance(colours, list) or not colours or not all(colour in COLOURS for colour in colours):
            raise InputError(f"{row.where}: `colours` must list some of {', '.join(COLOURS)}.")
        return {"colours": colours}
