"""Plays each training task's expert plan through the environment, and names the tasks that are not won.

python -m benchmarks experts alfworld env.train=DATA/json_2.1.1/valid_seen
"""

import asyncio
import contextlib
import sys
import time

from erl.cli.command import config_parser, parse_config_arguments, run_command
from erl.config.load import load_config
from erl.config.schema import Config
from erl.envs.catalog import load_sources
from erl.envs.runtime.checks import EnvFault
from erl.envs.runtime.pool import EnvPool
from erl.errors import RunError
from erl.types import Task


async def winning_length(pool: EnvPool, task: Task) -> int | None:
    try:
        async with pool.open(task) as game:
            await game.reset()
            steps = [await game.step(text) for text in await game.expert() or ()]
    except EnvFault as fault:
        print(f"{task.id}: {fault}", flush=True)
        return None
    if steps and steps[-1].success:
        return len(steps)
    print(f"{task.id}: {'the plan does not win' if steps else 'no plan'}", flush=True)
    return None


def check(config: Config, limit: int | None) -> None:
    sources = load_sources(config.env, config.seed, evaluation=False)
    tasks = [task for source in sources.values() for task in source.train][:limit]
    began = time.perf_counter()
    with contextlib.closing(EnvPool({name: source.suite for name, source in sources.items()})) as pool:
        lengths = [length for task in tasks if (length := asyncio.run(winning_length(pool, task)))]
    seconds = time.perf_counter() - began
    print(
        f"won {len(lengths)} of {len(tasks)} in {seconds:.0f} s; the longest plan has {max(lengths, default=0)} turns"
    )
    if len(lengths) < len(tasks):
        raise RunError(f"{len(tasks) - len(lengths)} tasks were not won.")


if __name__ == "__main__":
    parser = config_parser("experts.py", __doc__)
    parser.add_argument("--tasks", type=int, help="play only the first so many")
    arguments = parse_config_arguments(parser, None)
    sys.exit(run_command(lambda: check(load_config(arguments.recipe, arguments.overrides), arguments.tasks)))
