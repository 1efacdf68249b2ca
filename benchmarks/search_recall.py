"""Recall at 5 of HotpotQA's gold paragraphs, when the query is the question and the corpus is the file's paragraphs.

python -m benchmarks search_recall dev.json [--search bm25 dense] [--encoder intfloat/e5-small-v2]
"""

import argparse
import statistics
import time

import erl
from erl.envs.hotpotqa import HotpotSuite


def measure(file: str, search: str, encoder: str) -> str:
    config = erl.load_config("hotpotqa", {"env.train": file, "env.options": {"search": search, "encoder": encoder}})
    suite = HotpotSuite("hotpotqa", config.env, "env", config.seed)
    tasks = [task.data for task in suite.tasks("train") if task.data["supporting_facts"]]
    began = time.process_time()
    index = suite.search()
    opened = time.process_time()
    shares = []
    for task in tasks:
        found = {passage.title for passage in index.find(task["question"], 5)}
        shares.append(statistics.mean(title in found for title in task["supporting_facts"]))
    milliseconds = 1000 * (time.process_time() - opened) / len(tasks)
    return (
        f"{search}: recall@5 {statistics.mean(shares):.3f}, all gold paragraphs found for "
        f"{shares.count(1) / len(tasks):.3f} of {len(tasks)} questions; "
        f"CPU time {opened - began:.1f} s to build or open, {milliseconds:.1f} ms a query"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--search", nargs="+", choices=["bm25", "dense"], default=["bm25", "dense"])
    parser.add_argument("--encoder", default="intfloat/e5-small-v2")
    arguments = parser.parse_args()
    for search in arguments.search:
        print(measure(arguments.file, search, arguments.encoder), flush=True)


if __name__ == "__main__":
    main()
