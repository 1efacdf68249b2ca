"""The steps of `erl-train KEY=VALUE ...` with nothing saved, as a 4B model's checkpoint and export would take 64 GB.

Prints one JSON line: the plan, and the median of each metric over the steps after the first.
"""

import json
import logging
import statistics
import sys

import erl
from erl.jobs import working
from erl.planning.preflight import read_for_training
from erl.training.parts import open_parts, open_trainer


def main():
    logging.basicConfig(format="erl: %(message)s")  # so that a fast path that falls back is seen
    planned = read_for_training(erl.load_config(None, sys.argv[1:]), resuming=False)
    with (
        working(planned) as (inputs, ranks),
        open_parts(inputs, ranks, training=True) as parts,
        open_trainer(parts, None) as trainer,
    ):
        _, *steps = [trainer.step().metrics for _ in range(inputs.config.train.steps)]
    measured = [key for key in steps[0] if all(step.get(key) is not None for step in steps)]
    medians = {key: statistics.median(step[key] for step in steps) for key in measured}
    plan = {"plan": inputs.plan.describe().splitlines()[0], "memory/peak_gb": steps[-1]["memory/peak_gb"]}
    print(json.dumps(medians | plan))


if __name__ == "__main__":
    main()
