"""An environment together with its options and its tasks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

from erl.config.fields import build
from erl.config.schema import SourceConfig
from erl.envs.protocol import Env
from erl.system.text import NamedEncoding
from erl.tasks.hub import local_path
from erl.types import Task

Split = Literal["train", "eval"]
OptionsT = TypeVar("OptionsT")


@dataclass(frozen=True)
class NoOptions:
    pass


class Suite(Generic[OptionsT]):
    """Supplies the tasks and the `Env` instances of one source. It is pickled to reach worker processes."""

    options_type: ClassVar[type] = NoOptions  # a frozen dataclass of `setting`s, filled from `env.options`
    run_in: Literal["inline", "thread", "process"] = "inline"
    shares_loads: ClassVar[bool] = False  # attempts at one task go to one worker process, which loads it once
    max_at_once: int | None = None  # attempts that may be open on a rank; others wait, and that time is not counted

    def __init__(self, name: str, source: SourceConfig, key: str, seed: int) -> None:
        self.name = name
        self.source = source
        self.key = key  # where the source stands in the config, for messages: `env` or `env.mix.NAME`
        self.seed = seed
        self.options: OptionsT = self.read_options()

    def read_options(self) -> Any:
        return build(self.options_type, self.source.options, f"{self.key}.options")

    @property
    def encoding(self) -> NamedEncoding:
        return NamedEncoding(f"{self.key}.encoding", self.source.encoding)

    def path(self, split: Split) -> Path | None:
        given = self.source.train if split == "train" else self.source.eval
        return None if given is None else local_path(given)

    def tasks(self, split: Split) -> list[Task]:
        """The split's tasks, checked, the same on every call. Quick, for `--dry-run`. Empty if there are none."""
        raise NotImplementedError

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
