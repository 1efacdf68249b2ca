"""A run's facts and records, which are JSON: how they are written, and how they are read even meanwhile.

docs/formats.md has the format.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from erl.errors import InputError
from erl.system.files import write_atomically
from erl.system.secrets import redacted, without_secrets
from erl.system.text import read_text

FORMAT = 1

Record = dict[str, Any]

FACTS = "run.json"
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
MEMORY = "memory.jsonl"
EPISODES = "episodes"  # of training
EVALUATIONS = "evaluations"  # first attempts at the evaluation tasks, in the same format
SFT_STAGE = "sft"  # a run folder of its own

_TASK_ID = re.compile(rb'"task": *("(?:[^"\\]|\\.)*")')  # an episode's own comes before any that is nested in it


def is_run(folder: str | Path) -> bool:
    return Path(folder, FACTS).is_file()


def write_facts(folder: Path, facts: Record) -> None:
    write_atomically(folder / FACTS, json.dumps(facts, indent=1) + "\n")


def check_run(folder: Path) -> Record:
    """The parsed run.json of a run folder that this version can read."""
    path = folder / FACTS
    if not path.is_file():
        if not folder.is_dir():
            raise InputError(f"{folder} is not a run folder: there is no such folder.")
        inside = sorted(str(found.parent) for found in folder.glob("*/run.json"))
        advice = f" Runs inside it: {', '.join(inside[:5])}." if inside else ""
        raise InputError(f"{folder} is not a run folder: it has no run.json.{advice}")
    try:
        run = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: {error.msg}.") from error
    if not isinstance(run, dict) or type(run.get("format")) is not int:
        raise InputError(f"{path}: expected an object with a whole number as its `format`.")
    if run["format"] > FORMAT:
        raise InputError(f"{folder} has format {run['format']}, and this erl reads up to format {FORMAT}. Upgrade erl.")
    return run


def append(path: Path, records: Sequence[Mapping[str, Any]]) -> None:
    """To the metrics or the memory's changes."""
    with path.open("a", encoding="utf-8") as file:
        file.write(_lines(map(_storable, records)))


def rewrite(path: Path, records: Sequence[Mapping[str, Any]]) -> None:
    write_atomically(path, _lines(map(_storable, records)))


def read_metrics(folder: Path) -> list[Record]:
    """One record a step; none before the first step ends."""
    return _read_records(folder / METRICS, with_step=True)


def last_step(folder: Path) -> int:
    return max((record["step"] for record in read_metrics(folder)), default=0)


def read_memory(folder: Path) -> list[Record]:
    """One record for each change of memory."""
    return _read_records(folder / MEMORY, with_step=True)


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def step_of(name: str) -> int | None:
    """The step that `step_name` gives this name for. Any other name is not ours."""
    match = re.fullmatch(r"step-(\d+)", name)
    return int(match[1]) if match and step_name(int(match[1])) == name else None


def episode_steps(folder: Path, part: str = EPISODES) -> list[int]:
    """The steps whose episodes were kept, ascending."""
    steps = (step_of(path.stem) for path in (folder / part).glob("step-*.jsonl"))
    return sorted(step for step in steps if step is not None)


def episodes_path(folder: Path, step: int, part: str = EPISODES) -> Path:
    return folder / part / f"{step_name(step)}.jsonl"


def write_episodes(folder: Path, step: int, records: Sequence[Record], part: str) -> None:
    path = episodes_path(folder, step, part)
    path.parent.mkdir(exist_ok=True)
    path.write_text(_lines(records), encoding="utf-8")


def read_episodes(folder: Path, step: int, part: str = EPISODES) -> list[Record]:
    return _read_records(episodes_path(folder, step, part), with_step=False)


def read_episodes_at(folder: Path, step: int, ids: Iterable[str], part: str) -> list[Record]:
    """Those of the tasks with these ids. No other line is parsed."""
    wanted = {json.dumps(each, ensure_ascii=escaped) for each in ids for escaped in (True, False)}

    def is_wanted(line: bytes) -> bool:
        found = _TASK_ID.search(line)
        return found is not None and found[1].decode(errors="replace") in wanted

    return _read_records(episodes_path(folder, step, part), with_step=False, chosen=is_wanted)


def sample_episodes(folder: Path, step: int, count: int) -> Iterator[Record]:
    """Up to `count` episodes from all over a step's file, at a cost that does not grow with the file.

    Those that come first are already far apart, so a caller may stop early.
    """
    path = episodes_path(folder, step)
    try:
        with path.open("rb") as file:
            size = file.seek(0, 2)
            seen: set[int] = set()
            for draw in range(4 * count):  # draws may land on the same line
                file.seek(int(size * (draw * 0.6180339887 % 1)))  # multiples of the golden ratio spread evenly
                if draw:
                    file.readline()
                if (start := file.tell()) in seen:
                    continue
                line = file.readline()
                try:
                    episode = _parse(line, with_step=False)
                except ValueError as error:
                    file.seek(0)
                    raise _damaged(path, file.read(start).count(b"\n") + 1, error) from error
                if episode is not None:
                    seen.add(start)
                    yield episode
                    if len(seen) == count:
                        return
    except FileNotFoundError:  # a resumed run has just dropped it
        return
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error


def shareable_settings(config: Mapping[str, Any]) -> Record:
    """A config under dotted keys, less the credentials that should not travel with a report or to a tracker."""
    return {key: without_secrets(value, key) for key, value in flattened(config).items()}


def flattened(tree: Any, prefix: str = "") -> Record:
    """Nested mappings under dotted keys."""
    flat: Record = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        flat |= flattened(value, f"{key}.") if isinstance(value, Mapping) else {key: value}
    return flat


def _lines(records: Iterable[Record]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


def _storable(record: Mapping[str, Any]) -> Record:
    """With no secret, and no NaN, which JSON lacks."""
    unstorable = [key for key, value in record.items() if isinstance(value, float) and not math.isfinite(value)]
    return redacted({**record, **dict.fromkeys(unstorable)})


def _read_records(path: Path, with_step: bool, chosen: Callable[[bytes], bool] = bool) -> list[Record]:
    records = []
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if chosen(line) and (record := _parse(line, with_step)) is not None:
                        records.append(record)
                except ValueError as error:
                    raise _damaged(path, number, error) from error
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    return records


def _parse(line: bytes, with_step: bool) -> Record | None:
    """None for a blank line, and for a last line that is still being written."""
    if not line.strip():
        return None
    try:
        record = json.loads(line)
    except ValueError:
        if line.endswith(b"\n"):
            raise ValueError("not valid JSON") from None
        return None
    if not isinstance(record, dict):
        raise ValueError("expected a JSON object")
    if with_step and type(record.get("step")) is not int:
        raise ValueError("expected a whole number as `step`")
    return record


def _damaged(path: Path, number: int, error: ValueError) -> InputError:
    return InputError(f"{path}, line {number}: {error}. Mend or delete that line.")
