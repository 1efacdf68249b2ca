"""erl-play: play one task from the keyboard, as the model would see it."""

from __future__ import annotations

import contextlib
import io
import signal
import sys
from collections.abc import Sequence

from erl.cli.command import config_parser, parse_config_arguments, run_command
from erl.cli.play_prompts import what_follows
from erl.cli.play_screen import Screen
from erl.config.load import load_config
from erl.config.schema import Config
from erl.envs.catalog import load_sources
from erl.envs.runtime.checks import EnvFault
from erl.envs.runtime.pool import EnvPool
from erl.errors import InputError, RunError
from erl.experience.prompts import Prompts
from erl.system.loops import run_to_end
from erl.system.progress import report_progress
from erl.types import Attempt, Call, Completion, Stop, Task

_TYPED = Completion((), (), Stop.EOS, version=0)  # a person's reply has no ids
_WAITING = "waiting for the environment"


def main(argv: Sequence[str] | None = None) -> int:
    parser = config_parser("erl-play", "Play a training task with no model, one action a line from standard input.")
    parser.add_argument("--task", type=int, default=0, metavar="N", help="which task of env.train, from 0 (default 0)")
    parser.add_argument("--json", action="store_true", help="print one JSON object for the start and for each turn")
    parser.add_argument(
        "--prompts", action="store_true", help="after a failure, print what the reflector and the retry would be shown"
    )
    arguments = parse_config_arguments(parser, argv)

    def command() -> None:
        config = load_config(arguments.recipe, arguments.overrides)
        play(config, arguments.task, arguments.json, arguments.prompts)

    return run_command(command)


def play(config: Config, number: int, as_json: bool, show_prompts: bool = False) -> None:
    screen = Screen(sys.stdout, as_json)
    prompts = Prompts(config.algorithm) if show_prompts else None
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    with contextlib.redirect_stdout(sys.stderr):  # an environment's own prints stay out of the transcript
        sources = load_sources(config.env, config.seed, evaluation=False)
        tasks = [task for source in sources.values() for task in source.train]
        if not 0 <= number < len(tasks):
            raise InputError(f"--task must be from 0 to {len(tasks) - 1}, not {number}.")
        task = tasks[number]
        suite = sources[task.source].suite
        pool = EnvPool({task.source: suite}, serial=True, context=config.rollout.max_context_tokens)
        with contextlib.closing(pool):
            suite.prepare([task])
            try:
                attempt = run_to_end(_play(pool, task, screen))
            except EnvFault as fault:
                raise RunError(f"The environment failed: {fault}") from fault
    if prompts is not None:
        screen.show_prompts(what_follows(attempt, prompts, config))


async def _play(pool: EnvPool, task: Task, screen: Screen) -> Attempt | None:
    """None if the input ends first."""
    with contextlib.suppress(ValueError):  # raised off the main thread, which no signal reaches
        # asyncio's own handler waits for an `await`, and so would sit out a Ctrl-C at the prompt.
        signal.signal(signal.SIGINT, signal.default_int_handler)
    async with pool.open(task) as env:
        report_progress(_WAITING)
        start = await env.reset()
        screen.show_start(start)
        calls: list[Call] = []
        end = None
        while end is None:
            reply = screen.ask(start)
            if reply is None:
                return None
            report_progress(_WAITING)
            answer = await env.answer(reply)
            calls.append(Call(0, (), _TYPED, reply, answer.observation, answer.reward))
            end = env.outcome.end
            screen.show_turn(answer, env.outcome, end)
    return env.outcome.attempt(start.system, tuple(calls), end)
