"""Run by test_sql_example.py, in a process of its own: several runs of the example's recipe on one vLLM engine."""

import json
import sys

import erl
from erl.planning.preflight import read_for_training
from erl.system.processes.ranks import join_ranks
from erl.training.parts import open_sampler
from erl.training.run import run

runs = [read_for_training(erl.load_config("examples/sql/recipe.yaml", each)) for each in json.loads(sys.argv[1])]
ranks = join_ranks()
with open_sampler(runs[0].model, runs[0].config, runs[0].plan, ranks) as sampler:
    for inputs in runs:
        run(inputs, ranks, sampler)
        sampler.sleep()
