"""An environment together with its options and its tasks."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

from erl.config.fields import build, setting
from erl.config.schema import SourceConfig
from erl.envs.protocol import Env
from erl.errors import InputError
from erl.system.seeds import stable_seed
from erl.system.text import NamedEncoding
from erl.tasks.files import Row, as_row, column_name, stream_rows
from erl.tasks.hub import local_path
from erl.types import Task

Split = Literal["train", "eval"]
RunIn = Literal["inline", "thread", "process"]
Grading = Literal["text", "whole", "batched"]
OptionsT = TypeVar("OptionsT")

_SPLIT_SEEDS = 1 << 20


@dataclass(frozen=True)
class NoOptions:
    pass


@dataclass(frozen=True)
class SeedOptions:
    """For an environment whose tasks are seeds."""

    train_tasks: int = setting(1000, "Seeds to train on, without a task file.", at_least=1, at_most=1_000_000)
    eval_tasks: int = setting(100, "Other seeds to evaluate on, likewise.", at_least=0, at_most=1_000_000)

    def count(self, split: Split) -> int:
        return self.train_tasks if split == "train" else self.eval_tasks

    def seeds(self, split: Split, run_seed: int, environment: str) -> range:
        """Each split has a range of its own, below the 2**32 that NumPy takes."""
        first = (stable_seed(run_seed, environment) % 1024 * 2 + (split == "eval")) * _SPLIT_SEEDS
        return range(first, first + self.count(split))


class Suite(Generic[OptionsT]):
    """Supplies the tasks and the `Env` instances of one source. It is pickled to reach worker processes."""

    options_type: ClassVar[type] = NoOptions  # a frozen dataclass of `setting`s, filled from `env.options`
    columns: ClassVar[tuple[str, ...]] = ()  # the header of a task file in CSV holds one of them
    run_in: RunIn = "inline"
    grading: Grading = "text"  # otherwise it makes a `Grader`, which gets whole replies, singly or in batches
    shares_loads: ClassVar[bool] = False  # attempts at one task go to one worker process, which loads it once
    max_at_once: int | None = None  # attempts that may be open on a rank; others wait, and that time is not counted

    def __init__(self, name: str, source: SourceConfig, key: str, seed: int) -> None:
        self.name = name
        self.source = source
        self.key = key  # where the source stands in the config, for messages: `env` or `env.mix.NAME`
        self.seed = seed
        self.options: OptionsT = self.read_options()
        self.check()

    def read_options(self) -> Any:
        return build(self.options_type, self.source.options, f"{self.key}.options")

    def check(self) -> None:
        """Refuse options that do not go together, or that need what is not installed."""

    @property
    def place(self) -> RunIn:
        return self.run_in if self.source.run_in == "auto" else self.source.run_in

    @property
    def encoding(self) -> NamedEncoding:
        return NamedEncoding(f"{self.key}.encoding", self.source.encoding)

    def path(self, split: Split) -> Path | None:
        given = self.source.train if split == "train" else self.source.eval
        return None if given is None else local_path(given)

    def tasks(self, split: Split) -> list[Task]:
        """The split's tasks, checked, the same on every call. Quick, for `--dry-run`. Empty if there are none."""
        path = self.path(split)
        return self.numbered(split, self.generate(split) if path is None else map(self.read_row, self.rows(path)))

    def generate(self, split: Split) -> Iterable[Mapping[str, Any]]:
        """The data of each task of a split that has no file."""
        return ()

    def read_row(self, row: Row) -> Mapping[str, Any]:
        """The data of a row's task."""
        return as_row(row.values, row.where)

    def kind(self, data: Mapping[str, Any]) -> str:
        """Under which name the task's results are also reported, if any."""
        return ""

    def rows(self, path: Path) -> Iterator[Row]:
        return stream_rows(path, self.columns, self.encoding)

    def numbered(self, split: Split, items: Iterable[Mapping[str, Any]]) -> list[Task]:
        """A task's id is its place in the split, as ids in files are often missing or repeated."""
        return [Task(f"{split}-{number}", self.name, data, self.kind(data)) for number, data in enumerate(items)]

    def identity(self, data: Mapping[str, Any]) -> Any:
        """What makes two tasks the same task, as JSON-like data, for reporting duplicates and overlap."""
        return data

    def prepare(self, tasks: Sequence[Task]) -> None:
        """Slow work before the first attempt at any of `tasks`, such as compiling games. Every rank calls it."""

    def make(self) -> Env:
        """A new environment for one attempt. Called in the thread or process where the attempt runs."""
        raise NotImplementedError

    def close(self) -> None:
        """Release what `prepare` took."""


class RowSuite(Suite[OptionsT]):
    """Each task is a row of the user's file, with all its columns, for code of the user's to read."""

    run_in: RunIn = "thread"

    def kind(self, data: Mapping[str, Any]) -> str:
        kind = Row(dict(data), "", 0).find("kind")
        return kind if isinstance(kind, str) else ""

    def identity(self, data: Mapping[str, Any]) -> Any:
        """What the row says, so that a copy under another id, or in CSV where the other is JSON, is the same task."""
        said = {column_name(key): str(value) if type(value) in (int, float) else value for key, value in data.items()}
        return {key: value for key, value in said.items() if key not in ("id", "_id", "uid")} or said


def read_seed(value: object, where: str) -> int:
    """pandas writes whole numbers as floats."""
    text = str(value).strip()
    if not re.fullmatch(r"[0-9]{1,20}(\.0)?", text):
        raise InputError(f"{where}: seed must be a whole number from 0, not {text!r:.60}.")
    return int(text.removesuffix(".0"))
