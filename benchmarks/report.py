"""What watching a run costs, in CPU time."""

import argparse
import contextlib
import io
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from erl.report.analysis.findings import Alerts
from erl.report.page.writing import write_report
from erl.runs.history import episodes_path, read_episodes
from erl.system.progress import report_progress
from erl.terminal.display import Display
from tests.report.folders import attempt, episode, steps, write_run

STEPS = 2000


def seconds(work: Callable[[], object]) -> float:
    """The least of three tries."""
    times = []
    for _ in range(3):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def measure_report(folder: Path) -> None:
    long = attempt("word " * 200, turns=8)
    memory = [{"step": step, "source": "lake", "lesson": "word " * 200} for step in range(1, STEPS + 1)]
    episodes = {1: [episode(slot, first=long, second=long) for slot in range(256)]}
    run, page = write_run(folder / "run", steps(STEPS), episodes, memory), folder / "report.html"
    for step in range(2, STEPS + 1):
        episodes_path(run, step).symlink_to(episodes_path(run, 1))
    report, one_step = seconds(lambda: write_report([run], page)), seconds(lambda: read_episodes(run, 1))
    print(f"{STEPS} steps, each with {episodes_path(run, 1).stat().st_size / 1e6:.1f} MB of episodes")
    print(f"report: {page.stat().st_size / 1e6:.1f} MB in {report:.2f} s")
    print(f"reading every episode would take {STEPS * one_step / report:.0f} times as long")


def measure_display() -> None:
    records = steps(STEPS)

    def watch() -> None:
        alerts = Alerts(Path("benchmark"), {}, [])
        with contextlib.redirect_stdout(io.StringIO()), Display(STEPS, 1, "benchmark") as display:
            for metrics in records:
                for done in range(32):
                    report_progress("collecting", done, 32)
                display.step(metrics, f"lesson {metrics['step']}")
                alerts.step(metrics)

    print(f"plain lines and the check for warnings: {seconds(watch) / STEPS * 1e6:.0f} microseconds a step")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        measure_report(Path(temporary))
    measure_display()
