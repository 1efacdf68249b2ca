"""erl-data: download, generate, index and check task sets."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from erl.cli.command import command_parser, config_parser, parse_config_arguments, run_command
from erl.errors import InputError
from erl.system.text import printable
from erl.tasks import downloads

_ACTIONS = {
    "download": "Fetch a data set from its makers.",
    "generate": "Build a recipe's tasks ahead of training, and write them as JSON Lines.",
    "index": "Build the search index of a HotpotQA recipe.",
    "check": "Read a recipe's tasks, and report bad rows, duplicates and overlap.",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    description = "\n".join(f"{name:10}{summary}" for name, summary in _ACTIONS.items())
    parser = command_parser("erl-data", description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=_ACTIONS, help="`erl-data ACTION --help` says more")
    action = parser.parse_args(words[:1]).action
    return run_command(lambda: _download(words[1:]) if action == "download" else _on_config(action, words[1:]))


def _download(words: list[str]) -> None:
    parser = command_parser("erl-data download", _ACTIONS["download"])
    parser.add_argument("name", choices=downloads.DATA_SETS)
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="by default the cache, where the recipes look")
    parser.add_argument("--mirror", metavar="URL", help="an address that serves the same file names")
    arguments = parser.parse_args(words)
    folder = (arguments.out or downloads.default_folder(arguments.name)).expanduser()
    downloads.download(arguments.name, folder, arguments.mirror)
    print(printable(str(folder / downloads.WIKIPEDIA if arguments.name == "hotpotqa-wikipedia" else folder)))


def _on_config(action: str, words: list[str]) -> None:
    parser = config_parser(f"erl-data {action}", _ACTIONS[action])
    if action == "generate":
        parser.add_argument("--out", type=Path, metavar="FOLDER", help="where to write train.jsonl and eval.jsonl")
    if action == "check":
        parser.add_argument("--play", type=int, default=0, metavar="N", help="the expert or agent plays N of each set")
    arguments = parse_config_arguments(parser, words)
    if action == "check" and arguments.play < 0:
        raise InputError("--play must be at least 0.")

    from erl.config.load import load_config
    from erl.planning import task_sets

    config = load_config(arguments.recipe, arguments.overrides)
    if action == "generate":
        lines = task_sets.generate(config, arguments.out and arguments.out.expanduser())
    elif action == "check":
        lines = task_sets.check(config, arguments.play)
    else:
        lines = task_sets.index(config)
    for line in lines:
        print(printable(line), flush=True)
