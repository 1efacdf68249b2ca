"""erl-report: write one self-contained HTML page for one run or several."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from erl.cli.command import command_parser, run_command
from erl.errors import InputError
from erl.system.files import write_atomically
from erl.system.progress import report_progress
from erl.system.text import printable


def main(argv: Sequence[str] | None = None) -> int:
    parser = command_parser(
        "erl-report",
        "Write one self-contained HTML page for a run, or overlay several. Runs whose configs differ only "
        "in seed, run.* and train.steps are drawn as one line, with a band across the seeds.",
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="by default RUN/report.html for one run, ./report.html for several"
    )
    parser.add_argument(
        "--success", type=float, metavar="0.8", help="give the cost of reaching this evaluation success, from 0 to 1"
    )
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write the figures, a row for each group and run")
    arguments = parser.parse_intermixed_args(argv)
    return run_command(lambda: _report(arguments.runs, arguments.output, arguments.success, arguments.csv))


def _report(folders: list[Path], output: Path | None, goal: float | None, csv: Path | None) -> None:
    report_progress("writing the report")
    from erl.report.analysis.comparison import csv_of, default_goal, group_runs
    from erl.report.analysis.runs import load_runs
    from erl.report.page.writing import page_of

    if goal is not None and not 0 < goal <= 1:
        raise InputError(f"--success is a share above 0 and at most 1, such as 0.8, not {goal:g}.")
    runs = load_runs(folders)
    output = output or (folders[0] if len(folders) == 1 else Path()) / "report.html"
    if _would_destroy(output, (".html", ".htm")):
        raise InputError(f"{output} exists and is not an HTML file. Give --output another name, such as report.html.")
    if csv is not None and (_would_destroy(csv, (".csv",)) or csv.resolve() == output.resolve()):
        raise InputError(f"{csv} is not free for a CSV file. Give --csv another name, such as runs.csv.")
    _write(output, page_of(runs, goal), "--output")
    if csv is not None:
        _write(csv, csv_of(group_runs(runs), goal or default_goal(runs)), "--csv")


def _would_destroy(path: Path, suffixes: Sequence[str]) -> bool:
    """Whether something other than an earlier file of this kind lies there."""
    return path.is_dir() or (path.exists() and path.suffix.lower() not in suffixes)


def _write(path: Path, text: str, flag: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place with {flag}.") from error
    print(printable(str(path)))
