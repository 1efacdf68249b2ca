"""erl-play: play one task from the keyboard, as the model would see it."""

from __future__ import annotations

import asyncio
import contextlib
import io
import json
import signal
import sys
from collections.abc import Sequence
from typing import Any, TextIO

from erl.cli.command import config_parser, parse_config_arguments, run_command
from erl.config.load import load_config
from erl.config.schema import Config
from erl.envs.catalog import load_sources
from erl.envs.protocol import succeeded
from erl.envs.runtime.pool import EnvFault, EnvPool
from erl.errors import InputError, RunError
from erl.system.text import printable
from erl.types import Task


def main(argv: Sequence[str] | None = None) -> int:
    parser = config_parser("erl-play", "Play a training task with no model, one action a line from standard input.")
    parser.add_argument("--task", type=int, default=0, metavar="N", help="which task of env.train, from 0 (default 0)")
    parser.add_argument("--json", action="store_true", help="print one JSON object for the start and for each turn")
    arguments = parse_config_arguments(parser, argv)
    return run_command(lambda: play(load_config(arguments.recipe, arguments.overrides), arguments.task, arguments.json))


def play(config: Config, number: int, as_json: bool) -> None:
    screen = _Screen(sys.stdout, as_json)
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    with contextlib.redirect_stdout(sys.stderr):  # an environment's own prints stay out of the transcript
        sources = load_sources(config.env, config.seed, evaluation=False)
        tasks = [task for source in sources.values() for task in source.train]
        if not 0 <= number < len(tasks):
            raise InputError(f"--task must be from 0 to {len(tasks) - 1}, not {number}.")
        task = tasks[number]
        suite = sources[task.source].suite
        with contextlib.closing(EnvPool({task.source: suite}, serial=True)) as pool:
            suite.prepare([task])
            try:
                asyncio.run(_play(pool, task, suite.source.max_turns, screen))
            except EnvFault as fault:
                raise RunError(f"The environment failed: {fault}") from fault


async def _play(pool: EnvPool, task: Task, max_turns: int, screen: _Screen) -> None:
    with contextlib.suppress(ValueError):  # raised off the main thread, which no signal reaches
        # asyncio's own handler waits for an `await`, and so would sit out a Ctrl-C at the prompt.
        signal.signal(signal.SIGINT, signal.default_int_handler)
    async with pool.open(task) as game:
        start = await game.reset()
        screen.show(
            {"turn": 0, "system": start.system, "observation": start.observation, "reward": 0.0, "done": False},
            f"{start.system}\n\n{start.observation}".lstrip("\n"),
        )
        total = 0.0
        for turn in range(1, max_turns + 1):
            if (text := screen.ask()) is None:
                return
            step = await game.step(text)
            total += step.reward
            done = step.done or turn == max_turns
            record = {"turn": turn, "observation": step.observation, "reward": step.reward, "done": done}
            shown = step.observation + (f"\n[reward {step.reward:g}]" if step.reward else "")
            if done:
                success = succeeded(step, total)
                record |= {"success": success, "feedback": step.feedback}
                outcome = "Success" if success else "Failure" if step.done else "Out of turns"
                shown += f"\n\n{outcome} at turn {turn}, with reward {total:g}."
                shown += f"\nFeedback: {step.feedback}" if step.feedback else ""
            screen.show(record, shown)
            if done:
                return


class _Screen:
    def __init__(self, output: TextIO, as_json: bool) -> None:
        self._output = output
        self._as_json = as_json

    def show(self, record: dict[str, Any], text: str) -> None:
        print(json.dumps(record) if self._as_json else printable(text), file=self._output, flush=True)

    def ask(self) -> str | None:
        """The next line, or None at the end of input."""
        prompting, typed = not self._as_json, sys.stdin.isatty()
        if prompting and typed:
            print("\n> ", end="", file=self._output, flush=True)
        if not (line := sys.stdin.readline()):
            return None
        text = line.rstrip("\r\n").removeprefix("\ufeff")
        if prompting and not typed:
            print(f"\n> {printable(text)}", file=self._output)
        return text
