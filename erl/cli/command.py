"""What every command shares: its arguments, its messages and its exit status."""

from __future__ import annotations

import argparse
import logging
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

from erl import __version__
from erl.config.schema import Config
from erl.errors import InputError, RunError
from erl.planning.memory.job import rank_count
from erl.system.processes.launch import hand_over, is_first_rank, launch, launched
from erl.system.processes.signals import exit_despite_threads
from erl.system.progress import progress_hidden
from erl.system.secrets import redact, redacting
from erl.system.text import printable
from erl.terminal.messages import say, showing_log


@redacting()
def run_command(command: Callable[[], int | None]) -> int:
    """Run with erl's log on standard error. Returns 0 when done, 2 for wrong input, 1 for any other known failure.

    Progress shows there too, if it is a terminal. Ranks other than the first show errors only.
    """
    sys.excepthook = _show_traceback
    try:
        from erl.terminal.screen import open_screen

        with showing_log(), open_screen(status=is_first_rank()) as screen:
            status = command() or 0
        return 1 if screen.stdout.pipe_closed else status  # which interrupted nothing
    except (InputError, RunError) as error:
        _show_error(str(error))
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        say("Interrupted.")
        return 1
    except OSError as error:
        if error.strerror is None:
            raise
        _show_error(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}.")
        return 1
    finally:
        exit_despite_threads()


def _show_traceback(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
    say(redact("".join(traceback.format_exception(kind, error, frames))).rstrip())


def _show_error(message: str) -> None:
    message = printable(redact(message))
    if not hand_over(message):
        say(f"error: {message}")


def start_ranks(config: Config, preflight: Callable[[], object], module: str, argv: Sequence[str] | None) -> int | None:
    """If the command needs several ranks and no launcher has started it, run them and return their exit status."""
    if launched() or rank_count(config) == 1:
        return None
    logging.getLogger("erl").setLevel(logging.ERROR)  # rank 0 will give the same warnings
    preflight()
    with progress_hidden():
        return launch(module, sys.argv[1:] if argv is None else argv, rank_count(config))


def command_parser(prog: str, description: str, **options: Any) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=prog, description=description, allow_abbrev=False, **options)
    parser.add_argument("--version", action="version", version=f"erl {__version__}")
    return parser


def config_parser(prog: str, description: str, target: str = "RECIPE | FILE.yaml") -> argparse.ArgumentParser:
    """A parser for `[RECIPE] [key=value ...]`, to be read with `parse_config_arguments`."""
    parser = command_parser(prog, description)
    parser.usage = f"{prog} [{target}] [key=value ...] [options]"
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # the deepspeed launcher adds it
    return parser


def parse_config_arguments(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    """The flags, with `recipe` (or None) and `overrides`."""
    arguments = parser.parse_intermixed_args(argv)
    words = arguments.words
    named = bool(words) and ("=" not in words[0] or os.path.exists(words[0]))
    arguments.recipe = words[0] if named else None
    arguments.overrides = words[1:] if named else words
    return arguments


def add_step_option(parser: argparse.ArgumentParser) -> None:
    def step(text: str) -> int | str:
        if text != "best" and not text.isdecimal():
            raise argparse.ArgumentTypeError(f"expected a step's number or `best`, not {text!r}")
        return text if text == "best" else int(text)

    parser.add_argument("--step", type=step, metavar="N|best", help="the run's weights at that step, not its newest")
