"""What the pool of environments costs: the overhead of a call, and how well waiting overlaps.

python benchmarks/workers.py
"""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from typing import Any

from erl.config.schema import SourceConfig
from erl.envs.protocol import Env, Start, Step
from erl.envs.runtime.pool import EnvPool
from erl.envs.suite import Suite
from erl.types import Task


class Sleeper(Env):
    def reset(self, task: Mapping[str, Any]) -> Start:
        self.seconds = task["seconds"]
        return Start()

    def step(self, text: str) -> Step:
        if self.seconds:
            time.sleep(self.seconds)
        return Step(text)


class Sleepers(Suite[Any]):
    def make(self) -> Env:
        return Sleeper()


def timed(pool: EnvPool, attempts: int, turns: int, seconds: float) -> float:
    async def attempt() -> None:
        async with pool.open(Task("task", "sleepers", {"seconds": seconds})) as game:
            await game.reset()
            for _ in range(turns):
                await game.step("text")

    async def together() -> None:
        await asyncio.gather(*(attempt() for _ in range(attempts)))

    began = time.perf_counter()
    asyncio.run(together())
    return time.perf_counter() - began


def main() -> None:
    for run_in in ("inline", "thread", "process"):
        suite = Sleepers("sleepers", SourceConfig(run_in=run_in, workers=1), "env", 0)
        with contextlib.closing(EnvPool({"sleepers": suite})) as pool:
            timed(pool, 1, 1, 0)
            best = min(timed(pool, 64, 20, 0) for _ in range(5))
            print(f"{run_in}: {best / (64 * 20) * 1e6:.1f} microseconds a step, with 64 attempts open")
            if run_in == "thread":
                ratio = timed(pool, 64, 8, 0.2) / (8 * 0.2)
                print(f"thread: 64 attempts of 8 steps of 200 ms take {ratio:.2f} times one attempt's sleep")


if __name__ == "__main__":
    import workers  # this file under a name that a worker process can import

    workers.main()
