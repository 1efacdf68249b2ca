"""The demo as a newcomer runs it, on ten seeds. Delete `demo` in erl's cache first, to count the warm start."""

import resource
import subprocess
import sys
import time
from pathlib import Path

from erl.runs.history import read_metrics

for seed in range(10):
    run, started, before = (
        Path(f"runs/studies/demo/{seed}"),
        time.perf_counter(),
        resource.getrusage(resource.RUSAGE_CHILDREN),
    )
    subprocess.run(
        [Path(sys.executable).with_name("erl-train"), "demo", f"seed={seed}", f"run.dir={run}"],
        capture_output=True,
        check=True,
    )
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])
    first, *_, last = read_metrics(run)
    print(
        f"seed {seed}: {first['eval/success']:.1%} to {last['eval/success']:.1%} in {last['step']} steps, "
        f"{time.perf_counter() - started:.0f} s ({cpu:.0f} s of CPU)",
        flush=True,
    )
