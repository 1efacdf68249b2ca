"""The file of `erl-eval --episodes`. docs/formats.md has the format."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path

from erl.errors import InputError
from erl.runs.episodes import episode_records, evaluation_records
from erl.runs.history import Record
from erl.system.files import write_atomically
from erl.types import Attempt, Episode, Task

Attempts = Sequence[tuple[Task, Sequence[Attempt]]]


def check_episodes_file(path: Path) -> None:
    """Before any model loads. A slip of the hand must not replace a file of tasks."""
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"--episodes: {path.parent} is not a folder that you can write to.")
    if path.exists() and not (path.is_file() and _may_be_replaced(path)):
        raise InputError(f"--episodes: {path} is not a file of episodes, so it is left alone. Name another.")


def _may_be_replaced(path: Path) -> bool:
    with path.open("rb") as file:
        line = file.readline()
    try:
        record = json.loads(line)
    except ValueError:
        return not line
    return isinstance(record, dict) and {"task", "first"} <= record.keys()


def keep_episodes(path: Path, played: Attempts, old: Attempts, retries: Sequence[tuple[str, Episode]]) -> None:
    """`old` are the other model's attempts, if it has played, and `retries` the probe's, each with its arm."""
    records = evaluation_records(played)
    for record, other in zip(records, evaluation_records(old), strict=bool(old)):
        record["against"] = other["first"]
    records += _retry_records(retries)
    write_atomically(path, "".join(json.dumps(record) + "\n" for record in records))


def _retry_records(retries: Sequence[tuple[str, Episode]]) -> list[Record]:
    records = episode_records([episode for _, episode in retries], samples=[], trained=[])
    return [
        record | {"kind": episode.task.kind, "arm": arm}
        for (arm, episode), record in zip(retries, records, strict=True)
    ]
