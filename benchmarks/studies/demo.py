"""The demo as a newcomer runs it, on ten seeds. Delete `demo` in erl's cache first, to count the warm start."""

import argparse
import resource
import subprocess
import sys
import time
from pathlib import Path

from erl.runs.history import read_metrics


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    for seed in range(10):
        run = Path(f"runs/studies/demo/{seed}")
        started, cpu_before = time.perf_counter(), cpu_seconds()
        command = [Path(sys.executable).with_name("erl-train"), "demo", f"seed={seed}", f"run.dir={run}"]
        subprocess.run(command, capture_output=True, check=True)
        first, *_, last = read_metrics(run)
        print(
            f"seed {seed}: {first['eval/success']:.1%} to {last['eval/success']:.1%} in {last['step']} steps, "
            f"{time.perf_counter() - started:.0f} s ({cpu_seconds() - cpu_before:.0f} s of CPU)",
            flush=True,
        )


if __name__ == "__main__":
    main()
