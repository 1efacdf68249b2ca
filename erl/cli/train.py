"""erl-train"""

from __future__ import annotations

import argparse
import functools
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from erl.cli.command import config_parser, parse_config_arguments, run_command, start_ranks
from erl.config.schema import Config
from erl.errors import InputError
from erl.system.processes.launch import is_first_rank
from erl.system.progress import report_progress
from erl.system.text import printable


def main(argv: Sequence[str] | None = None) -> int:
    parser = config_parser("erl-train", "Train. With no recipe, it runs `demo`. The same command again resumes.")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--dry-run", action="store_true", help="check the config and data, and print the memory plan")
    mode.add_argument("--check", action="store_true", help="run two short steps with sync, save and resume")
    parser.add_argument("--gpus", metavar="8x80", help="with --dry-run, plan for so many GPUs of so many GB")
    arguments = parse_config_arguments(parser, argv)
    return run_command(lambda: _train(arguments, argv))


def _train(arguments: argparse.Namespace, argv: Sequence[str] | None) -> int | None:
    from erl.config.load import load_config
    from erl.planning.preflight import read_for_training
    from erl.runs.settings import config_to_train

    if arguments.gpus and not arguments.dry_run:
        raise InputError("--gpus goes with --dry-run. To choose the GPUs of a run, set CUDA_VISIBLE_DEVICES.")
    config = load_config(arguments.recipe, arguments.overrides)
    if arguments.dry_run:
        _dry_run(config, arguments.gpus)
        return None
    if arguments.check and config.algorithm.lessons_only:
        raise InputError("--check tries training, and algorithm.lessons_only does none. Set train.steps=1 instead.")
    preflight = functools.partial(read_for_training, config, resuming=not arguments.check)
    status = start_ranks(config if arguments.check else config_to_train(config), preflight, "erl.cli.train", argv)
    if status is not None:
        return status
    inputs = preflight()

    report_progress("loading PyTorch")
    from erl.terminal.ending import show_ending
    from erl.training.check import check
    from erl.training.run import train

    if arguments.check:
        findings = check(inputs)
        if is_first_rank():
            print(findings)
    else:
        train(inputs)
        if is_first_rank():
            show_ending(Path(config.run.dir), inputs.config)
    return None


def _dry_run(config: Config, gpus: str | None) -> None:
    from erl.config.load import to_yaml
    from erl.planning.memory.job import Hardware
    from erl.planning.memory.plan import GB
    from erl.planning.memory.remedies import advice
    from erl.planning.preflight import read_for_training

    if gpus and not re.fullmatch(r"[1-9]\d*x[1-9]\d*", gpus):
        raise InputError(f"--gpus looks like 8x80, not {gpus}.")
    count, _, size = (gpus or "").partition("x")
    inputs = read_for_training(config, Hardware(int(count), int(size) * GB, gpu=True) if gpus else None)
    notes = [
        f"{name}: {len(source.train)} training tasks, {len(inputs.eval_tasks.get(name, ()))} to evaluate"
        for name, source in inputs.sources.items()
    ]
    notes += inputs.plan.describe().splitlines()
    if not inputs.plan.fits:
        notes.append(advice(inputs.plan))
    print(printable("\n# ".join([to_yaml(inputs.config), *notes])))


if __name__ == "__main__":
    sys.exit(main())
