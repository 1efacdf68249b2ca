"""Time and memory to read ten times the logs, as more conversations and as longer ones, in each format.

python -m benchmarks log_loading [--conversations 2000] [--turns 1000]

A request repeats its history, so where requests are logged, ten times the file has conversations about three times as
long. Time is CPU seconds, the best of three, and memory is the peak that Python allocates.
"""

import argparse
import math
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from erl.logs.reading import ReadingOptions, read_logs
from tests.logs import formats

Writer = Callable[[list[dict]], Iterable[dict]]


def episodes(chats: list[dict]) -> Iterator[dict]:
    for number, chat in enumerate(chats):
        system, first, *rest = (message["content"] for message in chat["messages"])
        answers = zip(rest[::2], [*rest[1::2], ""], strict=True)
        turns = [{"text": text, "stop": "eos", "observation": observation} for text, observation in answers]
        attempt = {"system": system, "observation": first, "turns": turns, "end": "done", "success": False}
        yield {"task": number, "first": attempt | {"feedback": "Wrong."}}


WRITERS: dict[str, Writer] = {
    "chats": list,
    "episodes": episodes,
    "previous_response_id": formats.kept_responses,
    "chat completions": formats.chat_completions,
    "spans": formats.console_spans,
}
REPEAT_HISTORY = ("chat completions", "spans")


def conversation(number: int, turns: int) -> dict:
    messages = [formats.system("You work at a help desk. " * 4)]
    for turn in range(turns):
        messages.append(formats.user(f"Question {turn} of customer {number}, about a card that has not come. " * 2))
        messages.append(formats.reply(f"Answer {turn}, which says where it may be. " * 4, label=bool(turn % 2)))
    return formats.chat(*messages)


def measure(write: Writer, conversations: int, turns: int) -> tuple[float, float, float]:
    """The file's MiB, seconds, and the peak's MiB."""
    with tempfile.TemporaryDirectory() as folder:
        chats = [conversation(number, turns) for number in range(conversations)]
        path = formats.save(Path(folder) / "logs.jsonl", write(chats))
        del chats
        times = []
        for _ in range(3):
            began = time.process_time()
            read_logs(path, ReadingOptions())
            times.append(time.process_time() - began)
        tracemalloc.start()
        found = sum(len(each.turns) for each in read_logs(path, ReadingOptions()))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert found == conversations * turns
        return path.stat().st_size / 2**20, min(times), peak / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=2000, help="of two turns, in the larger logs")
    parser.add_argument("--turns", type=int, default=1000, help="of each of four conversations, in the longer logs")
    arguments = parser.parse_args()
    many = arguments.conversations
    for name, write in WRITERS.items():
        lengths = [arguments.turns // 10, arguments.turns]
        if name in REPEAT_HISTORY:
            lengths = [round(math.sqrt(10 * turns)) for turns in lengths]
        for growth, sizes in {"more": [(many // 10, 2), (many, 2)], "longer": [(4, each) for each in lengths]}.items():
            small, large = (measure(write, *size) for size in sizes)
            size, seconds, memory = (after / before for before, after in zip(small, large, strict=True))
            print(
                f"{name}, {growth}: {size:.1f}x the file takes {seconds:.1f}x the time and {memory:.1f}x the memory "
                f"({sizes[1][0] * sizes[1][1]:,} turns, {large[0]:.1f} MiB: {large[1]:.2f} s, {large[2]:.1f} MiB)",
                flush=True,
            )


if __name__ == "__main__":
    main()
