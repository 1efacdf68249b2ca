"""Time and memory to load a HotpotQA file of the full training size, against a tenth of it.

python -m benchmarks task_loading SAMPLE.json [--questions 90000] [--format json jsonl]

The files repeat the rows of SAMPLE.json, paragraphs included, under new ids and questions. Each is loaded in a
process of its own.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from erl.envs.catalog import load_sources


def write(path: Path, sample: list[dict], count: int) -> None:
    listed = path.suffix == ".json"
    with path.open("w") as file:
        file.write("[" * listed)
        for number in range(count):
            row = sample[number % len(sample)]
            file.write((", " if listed else "\n") * bool(number))
            file.write(json.dumps(row | {"_id": f"{number:024x}", "question": f"{row['question']} ({number})"}))
        file.write("]" * listed)


def peak_megabytes() -> float:
    """Of this process alone: `ru_maxrss` starts from the parent's."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) / 1024


def load(path: Path) -> tuple[int, float, float]:
    """Tasks, CPU seconds, and the growth of peak memory in MiB."""
    import erl.envs.hotpotqa  # so that importing is not measured

    config = erl.load_config("hotpotqa", {"env.train": path})
    before, began = peak_megabytes(), time.process_time()
    tasks = load_sources(config.env, config.seed)["hotpotqa"].train
    return len(tasks), time.process_time() - began, peak_megabytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path)
    parser.add_argument("--questions", type=int, default=90_000)
    parser.add_argument("--format", nargs="+", choices=["json", "jsonl"], default=["json", "jsonl"])
    arguments = parser.parse_args()
    sample = json.loads(arguments.sample.read_bytes())
    for suffix in arguments.format:
        results = []
        for count in (arguments.questions // 10, arguments.questions):
            with tempfile.TemporaryDirectory() as folder:
                write(path := Path(folder) / f"train.{suffix}", sample, count)
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                    tasks, seconds, memory = fresh.submit(load, path).result()
                print(
                    f"{suffix}: {tasks:,} questions, {path.stat().st_size >> 20} MiB: {seconds:.2f} s, {memory:.0f} MiB"
                )
            results.append((seconds, memory))
        times, memories = (large / small for small, large in zip(*results, strict=True))
        print(f"{suffix}: 10x the questions take {times:.1f}x the time and {memories:.1f}x the memory")


if __name__ == "__main__":
    main()
