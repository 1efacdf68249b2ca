"""The settings under `env.options`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from erl.config.fields import setting


@dataclass(frozen=True)
class SweOptions:
    reward: Literal["binary", "share", "judge"] = setting(
        "share", "`share` is the share of `FAIL_TO_PASS` tests fixed, and 0 if a `PASS_TO_PASS` test breaks."
    )
    judge: str | None = setting(None, "For `reward: judge`: `file.py:function` or `module:function`.")
    repositories: str | None = setting(None, "For bubblewrap: a folder of `INSTANCE_ID/repo` and `INSTANCE_ID/venv`.")
    container: str | None = setting(None, "A command that starts a task's image, to use in place of bubblewrap.")
    command_seconds: float = setting(60.0, "Time limit of one command of the model's.", above=0)
    test_seconds: float = setting(200.0, "Time limit of the hidden tests. Past it, the attempt earns 0.", above=0)
    memory_mb: int = setting(4096, "Limit on a command's memory, and on each writable folder's size.", at_least=64)
    output_characters: int = setting(4000, "Longer observations are cut in the middle.", at_least=100)
    issue_characters: int = setting(12000, "A longer issue is cut in the middle.", at_least=100)
    system: str | None = setting(None, "A system prompt to use in place of the built-in one.")
