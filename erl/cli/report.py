"""erl-report: write one self-contained HTML page for one run or several."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from erl import __version__
from erl.cli.command import run_command
from erl.errors import InputError
from erl.runs.reading import check_run
from erl.system.text import printable


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="erl-report",
        description="Write one self-contained HTML page for a run, or overlay several. Runs whose configs differ only "
        "in seed, run.* and train.steps are drawn as one line, with a band across the seeds.",
        allow_abbrev=False,
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="by default RUN/report.html for one run, ./report.html for several"
    )
    parser.add_argument("--version", action="version", version=f"erl {__version__}")
    arguments = parser.parse_intermixed_args(argv)
    return run_command(lambda: _report(arguments.runs, arguments.output))


def _report(runs: list[Path], output: Path | None) -> None:
    from erl.report.page import write_report

    for run in runs:
        check_run(run)
    output = output or (runs[0] if len(runs) == 1 else Path()) / "report.html"
    if output.is_dir() or (output.exists() and output.suffix.lower() not in (".html", ".htm")):
        raise InputError(f"{output} exists and is not an HTML file. Give --output another name, such as report.html.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_report(runs, output)
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Choose another place with --output.") from error
    print(printable(str(output)))
