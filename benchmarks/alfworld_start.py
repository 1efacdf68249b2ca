"""The time to start a group of eight on one ALFWorld game against the stock environment's, and a worker's memory.

python -m benchmarks alfworld_start alfworld env.train=DATA/json_2.1.1/valid_seen
"""

import asyncio
import contextlib
import os
import random
import tempfile
import time
from pathlib import Path

from erl.cli.command import config_parser, parse_config_arguments
from erl.config.load import load_config
from erl.envs.catalog import load_sources
from erl.envs.runtime.pool import EnvPool
from erl.types import Task

GROUP = 8


def stock_start(task: Task) -> None:
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
    from textworld.envs.pddl import PddlEnv

    env = AlfredDemangler(PddlEnv())
    env.load(task.data["file"])
    env.reset()


async def group(pool: EnvPool, task: Task, turns: int) -> None:
    async def attempt(rng: random.Random) -> None:
        async with pool.open(task) as game:
            observation = (await game.reset()).observation
            for _ in range(turns):
                step = await game.step(rng.choice(observation.rpartition("Possible commands: ")[2].split(", ")))
                observation = step.observation

    await asyncio.gather(*(attempt(random.Random(member)) for member in range(GROUP)))


def worker_use() -> tuple[float, float, int]:
    """CPU seconds, resident megabytes and open files of this process's one child."""
    (pid,) = (pid for file in Path("/proc/self/task").glob("*/children") for pid in file.read_text().split())
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return seconds, int(fields[21]) * os.sysconf("SC_PAGE_SIZE") / 2**20, len(os.listdir(f"/proc/{pid}/fd"))


def main() -> None:
    parser = config_parser("alfworld_start.py", __doc__)
    parser.add_argument("--episodes", type=int, default=640, help="to play for the memory figures, eight a game")
    arguments = parse_config_arguments(parser, None)
    config = load_config(arguments.recipe, [*arguments.overrides, "env.workers=1", "env.options.admissible=true"])
    (source,) = load_sources(config.env, config.seed, evaluation=False).values()
    warm, timed, *rest = random.Random(0).sample(source.train, len(source.train))
    os.environ.setdefault("ALFWORLD_DATA", tempfile.gettempdir())
    with contextlib.closing(EnvPool({source.suite.name: source.suite})) as pool:
        stock_start(warm)  # imports are left out on both sides
        asyncio.run(group(pool, warm, 0))
        before = time.process_time() + worker_use()[0]
        asyncio.run(group(pool, timed, 0))
        ours, before = time.process_time() + worker_use()[0] - before, time.process_time()
        for _ in range(GROUP):
            stock_start(timed)
        stock = time.process_time() - before
        print(f"group of {GROUP}: {ours:.2f} CPU s, stock {stock:.2f} CPU s, ratio {ours / stock:.3f}", flush=True)
        for games, task in enumerate(rest[: arguments.episodes // GROUP], start=1):
            asyncio.run(group(pool, task, 4))
            if games % 10 == 0:
                _, megabytes, files = worker_use()
                print(f"after {games * GROUP} episodes: {megabytes:.0f} MB, {files} open files", flush=True)


if __name__ == "__main__":
    main()
