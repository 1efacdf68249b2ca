"""The steps of `erl-train KEY=VALUE ...` with nothing saved, as a 4B model's checkpoint and export would take 64 GB.

Prints one JSON line: the plan, and the median of each metric over the steps after the first. With --profile it first
takes one more step, and lists the kernels of its update.
"""

import json
import logging
import statistics
import sys
import time

import torch

import erl
from erl.planning.preflight import read_for_training
from erl.training.parts import open_parts, open_trainer
from erl.training.process import working

LISTED_KERNELS = 45


def profiled(update):
    def run(*arguments):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            started = time.perf_counter()
            result = update(*arguments)
            torch.cuda.synchronize()
            seconds = time.perf_counter() - started
        kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
        busy = sum(kernel.self_device_time_total for kernel in kernels) / 1e6
        print(f"The card is busy for {busy:.3f} s of an update of {seconds:.3f} s.", file=sys.stderr)
        for kernel in kernels[:LISTED_KERNELS]:
            milliseconds = kernel.self_device_time_total / 1e3
            print(f"{milliseconds:8.1f} ms {kernel.count:6} calls  {kernel.key[:160]}", file=sys.stderr)
        return result

    return run


def main():
    settings = [argument for argument in sys.argv[1:] if argument != "--profile"]
    logging.basicConfig(format="erl: %(message)s")  # so that a fast path that falls back is seen
    planned = read_for_training(erl.load_config(None, settings), resuming=False)
    with (
        working(planned) as (inputs, ranks),
        open_parts(inputs, ranks) as parts,
        open_trainer(parts, None) as trainer,
    ):
        _, *steps = [trainer.step().metrics for _ in range(inputs.config.train.steps)]
        if "--profile" in sys.argv:
            trainer.learner.update = profiled(trainer.learner.update)
            trainer.step()
    measured = [key for key in steps[0] if all(step.get(key) is not None for step in steps)]
    medians = {key: statistics.median(step[key] for step in steps) for key in measured}
    plan = {"plan": "; ".join(inputs.plan.describe().splitlines()[:2]), "memory/peak_gb": steps[-1]["memory/peak_gb"]}
    print(json.dumps(medians | plan))


if __name__ == "__main__":
    main()
