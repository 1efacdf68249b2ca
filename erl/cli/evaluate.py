"""erl-eval"""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from erl.cli.command import (
    add_step_option,
    config_parser,
    parse_config_arguments,
    run_command,
    start_ranks,
)
from erl.errors import InputError
from erl.system.processes.launch import is_first_rank
from erl.system.progress import report_progress
from erl.system.text import printable

_LABEL_WIDTH = 30  # at least
_RETRIES = {
    "reflection": "retry after own reflection",
    "transcript": "retry after raw transcript",
    "feedback": "retry after feedback alone",
    "next_turn": "retry as the chat's next turn",
    "placebo": "retry after a placebo lesson",
    "plain": "plain retry",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = config_parser("erl-eval", "Score a model by its first attempts on env.eval.", "RECIPE | FILE.yaml | RUN")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--probe", action="store_true", help="also measure whether reflection helps this model")
    mode.add_argument("--lessons", action="store_true", help="put the lessons of the run's memory in the prompt")
    add_step_option(parser)
    parser.add_argument(
        "--against", metavar="OLD", help="compare with a run, a checkpoint, or a model's folder or name"
    )
    parser.add_argument(
        "--min-gain", type=_gain, metavar="X", help="exit with 1 if the gain over OLD may be under X; 0.05 is 5 points"
    )
    parser.add_argument("--episodes", type=Path, metavar="FILE", help="keep the attempts, and the probe's retries")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parse_config_arguments(parser, argv)
    if arguments.against == "":
        parser.error("--against needs the name of a model")
    if arguments.min_gain is not None and arguments.against is None:
        parser.error("--min-gain needs a model to compare with: --against OLD")
    return run_command(lambda: _evaluate(arguments, argv))


def _gain(text: str) -> float:
    with contextlib.suppress(ValueError):
        if -1 < float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a share between -1 and 1, such as 0.05 for 5 points, not {text!r}")


def _evaluate(arguments: argparse.Namespace, argv: Sequence[str] | None) -> int | None:
    from erl.config.load import load_config, recipe_names
    from erl.planning.preflight import EvaluationInputs, read_for_comparison, read_for_evaluation
    from erl.runs.kept_episodes import check_episodes_file
    from erl.runs.settings import config_to_evaluate

    if arguments.recipe not in (None, *recipe_names()) and Path(arguments.recipe).is_dir():
        config = config_to_evaluate(
            Path(arguments.recipe), arguments.overrides, with_memory=arguments.lessons, with_reflector=arguments.probe
        )
    elif arguments.lessons:
        raise InputError("--lessons needs a run folder: erl-eval RUN --lessons.")
    else:
        config = load_config(arguments.recipe, arguments.overrides)
    lessons_of = Path(arguments.recipe) if arguments.lessons else None

    def preflight() -> tuple[EvaluationInputs, EvaluationInputs | None]:
        if arguments.episodes is not None and is_first_rank():
            check_episodes_file(arguments.episodes)
        new = read_for_evaluation(config, arguments.step, lessons_of)
        return new, None if arguments.against is None else read_for_comparison(new, arguments.against)

    status = start_ranks(config, preflight, "erl.cli.evaluate", argv)
    if status is not None:
        return status
    inputs, against = preflight()

    report_progress("loading PyTorch")
    from erl import jobs

    with contextlib.redirect_stdout(sys.stderr):  # libraries and environments may print
        metrics = jobs.evaluate(inputs, arguments.probe, against, arguments.episodes)
    if not is_first_rank():
        return None
    print(json.dumps(metrics) if arguments.json else printable("\n".join(_lines(metrics, config.eval.samples))))
    if arguments.min_gain is not None and metrics["compare/gain_low"] < arguments.min_gain:
        print(
            f"The gain may be as low as {metrics['compare/gain_low']:.3g}, which is under --min-gain.", file=sys.stderr
        )
        return 1
    return None


def _lines(metrics: Mapping[str, Any], samples: int) -> Iterator[str]:
    subsets = {key: f"  {found[1]}" for key in metrics if (found := re.fullmatch(r"eval/(.+)/success", key, re.DOTALL))}
    width = max([_LABEL_WIDTH, *map(len, subsets.values())])

    def rate(label: str, key: str) -> str:
        return f"{label:<{width}} {metrics[key]:6.1%}  ({metrics[key + '_low']:.1%} to {metrics[key + '_high']:.1%})"

    faults = f"{metrics['eval/errors']} faults{' (counted as not solved)' if metrics['eval/errors'] else ''}"
    yield f"{metrics['eval/tasks']} tasks, {samples} attempt(s) each, {faults}; 95% intervals"
    yield rate("first-attempt success", "eval/success")
    for key in metrics:
        if key in subsets:
            yield rate(subsets[key], key)
        elif key.startswith("eval/pass@") and key != "eval/pass@1":
            yield f"{key.removeprefix('eval/'):<{width}} {metrics[key]:6.1%}"
    yield f"{'mean reward':<{width}} {metrics['eval/reward']:6.3f}"
    yield from (rate(label, f"probe/{name}") for name, label in _RETRIES.items() if f"probe/{name}" in metrics)
    yield from (metrics[key] for key in ("probe/verdict", "probe/advice") if key in metrics)
    if "compare/gain" in metrics:
        faults = f"; {metrics['compare/old_errors']} faults" if metrics["compare/old_errors"] else ""
        yield rate("the other model's success", "compare/old_success") + faults
        yield metrics["compare/verdict"]


if __name__ == "__main__":
    sys.exit(main())
