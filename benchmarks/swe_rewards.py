"""Checks that each SWE record's reference patch earns 1 and that an empty patch earns 0, in the real sandbox.

python -m benchmarks swe_rewards swe env.train=records.jsonl [env.options.container=...]
"""

import contextlib
import sys
import time
from collections.abc import Sequence

from erl.cli.command import config_parser, parse_config_arguments, run_command
from erl.config.load import load_config
from erl.config.schema import Config
from erl.envs.swe.grading import add_hidden_tests, run_hidden_tests
from erl.envs.swe.suite import SweSuite
from erl.errors import RunError
from erl.types import Task


def reward(suite: SweSuite, task: Task, replies: Sequence[str] | None = None) -> float:
    """Of the replies, or else of the expert's."""
    with contextlib.closing(suite.make()) as env:
        env.reset(task.data)
        return sum(env.step(reply).reward for reply in replies or env.expert() or [])


def check(config: Config) -> None:
    suite = SweSuite("swe", config.env, "env", config.seed)
    tasks = suite.tasks("train")
    suite.prepare(tasks)
    wrong = []
    print(
        "| record | reference patch | empty patch | unpatched: tests fixed, broken | seconds |\n|---|---|---|---|---|"
    )
    for task in tasks:
        started = time.monotonic()
        reference = reward(suite, task)
        seconds = time.monotonic() - started
        empty = reward(suite, task, ["submit"])
        # The environment runs no tests for an empty patch, so see that they would have agreed.
        with contextlib.closing(suite.open_sandbox(task.data)) as sandbox:
            add_hidden_tests(sandbox, task.data, suite.options.test_seconds)
            before = run_hidden_tests(sandbox, task.data, suite.options.test_seconds)
        counts = f"{before.fixed} of {before.to_fix}, {before.broken} of {before.to_keep}"
        print(f"| `{task.id}` | {reference:g} | {empty:g} | {counts} | {seconds:.1f} |", flush=True)
        if (reference, empty, before.fixed, before.broken) != (1, 0, 0, 0):
            wrong.append(task.id)
    if wrong:
        raise RunError(f"These records do not reward what they should: {', '.join(wrong)}")


if __name__ == "__main__":
    arguments = parse_config_arguments(config_parser("swe_rewards.py", __doc__.splitlines()[0]), None)
    sys.exit(run_command(lambda: check(load_config(arguments.recipe or "swe", arguments.overrides))))
