"""erl-train"""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from erl.cli.command import config_parser, parse_config_arguments, run_command, start_ranks
from erl.errors import InputError
from erl.text import printable


def main(argv: Sequence[str] | None = None) -> int:
    parser = config_parser("erl-train", "Train. With no recipe, it runs `demo`. The same command again resumes.")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--dry-run", action="store_true", help="check the config and data, and print the memory plan")
    mode.add_argument("--check", action="store_true", help="run two short steps with sync, save and resume")
    parser.add_argument("--gpus", metavar="8x80", help="with --dry-run, plan for so many GPUs of so many GB")
    arguments = parse_config_arguments(parser, argv)
    return run_command(lambda: _train(arguments, argv))


def _train(arguments: argparse.Namespace, argv: Sequence[str] | None) -> int | None:
    from erl.config.load import load_config, to_yaml
    from erl.plan import GB, Hardware
    from erl.preflight import read_for_training

    config, hardware = load_config(arguments.recipe, arguments.overrides), None
    if arguments.gpus is not None:
        if not (cards := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", arguments.gpus)) or not arguments.dry_run:
            raise InputError("--gpus goes with --dry-run, and looks like 8x80.")
        hardware = Hardware(int(cards[1]), int(cards[2]) * GB, gpu=True)
    inputs = read_for_training(config, hardware, resuming=not arguments.check)
    if arguments.dry_run:
        print(printable(to_yaml(config)))
        for name, source in inputs.sources.items():
            evaluated = len(inputs.eval_tasks.get(name, ()))
            print(printable(f"# {name}: {len(source.train)} training tasks, {evaluated} to evaluate"))
        print("\n".join(f"# {line}" for line in inputs.plan.describe().splitlines()))
        return None
    if (status := start_ranks(config, "erl.cli.train", argv)) is not None:
        return status

    from erl import jobs
    from erl.demo.ending import show_ending

    findings = jobs.check(inputs) if arguments.check else jobs.train(inputs)  # type: ignore[func-returns-value]
    if os.environ.get("RANK", "0") == "0":
        print(findings) if findings else show_ending(Path(config.run.dir), config)
    return None


if __name__ == "__main__":
    sys.exit(main())
