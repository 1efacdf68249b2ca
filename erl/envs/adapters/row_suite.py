"""What a user's environment and a user's agent share: each task is a row of their file, as it stands."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from erl.envs.suite import OptionsT, Split, Suite
from erl.tasks.files import row_task, stream_rows, without_id
from erl.types import Task


class RowSuite(Suite[OptionsT]):
    run_in = "thread"

    def tasks(self, split: Split) -> list[Task]:
        path = self.path(split)
        return (
            []
            if path is None
            else [row_task(row, self.name, split) for row in stream_rows(path, encoding=self.encoding)]
        )

    def identity(self, data: Mapping[str, Any]) -> Any:
        return without_id(data)
