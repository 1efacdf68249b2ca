"""The README's real-model command on some seeds, one after another, each timed whole."""

import argparse
import json
import subprocess
import time
from pathlib import Path

from erl.runs.history import read_metrics

ROOT = Path("runs/studies/helpdesk")


def minutes_of(seed, folder):
    record = ROOT / f"{seed}-minutes.json"
    if not record.exists():
        started = time.perf_counter()
        subprocess.run(["erl-train", "helpdesk", f"seed={seed}", f"run.dir={folder}"], check=True)
        record.write_text(json.dumps((time.perf_counter() - started) / 60))
    return json.loads(record.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[0, 1, 2])
    rows = ["| seed | before | after | steps | minutes |", "|---|---|---|---|---|"]
    for seed in parser.parse_args().seeds:
        folder = ROOT / str(seed)
        minutes = minutes_of(seed, folder)
        first, *_, last = read_metrics(folder)
        scores = f"{first['eval/success']:.1%} | {last['eval/success']:.1%}"
        rows.append(f"| {seed} | {scores} | {last['step']} | {minutes:.1f} |")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
