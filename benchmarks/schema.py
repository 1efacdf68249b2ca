"""What a schema costs: steps whose replies follow one, against steps of the same run whose replies are free.

python -m benchmarks schema [--model NAME] [--steps 4] [--tokens 40] [key=value ...]

Every reply is as long as the limit, since the schema asks for more and a free reply goes on past its end.
"""

import argparse
import random
import statistics
import tempfile
import time

import openai
import yaml
from workload import SMALL, hardware

import erl

GROUP = 16
LINE = {
    "type": "object",
    "properties": {
        "item": {"type": "string"},
        "count": {"type": "integer", "minimum": 1, "maximum": 500},
        "unit": {"enum": ["box", "kilo", "litre", "piece"]},
        "note": {"type": "string", "maxLength": 40},
    },
    "required": ["item", "count", "unit"],
    "additionalProperties": False,
}
ORDER = {"type": "array", "items": LINE, "minItems": 50}
FORMATS = {
    "free": {"type": "text"},
    "schema": {"type": "json_schema", "json_schema": {"name": "order", "schema": ORDER}},
}
HTTP = openai.DefaultHttpxClient()


def write_order(task, llm):
    """Every reward differs, so that every row is trained."""
    client = openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key, http_client=HTTP)
    question = {"role": "user", "content": f"Write order {task['number']} of a small shop, with its lines as JSON."}
    client.chat.completions.create(model=llm.model, messages=[question], response_format=FORMATS[task["form"]])
    return random.random()


def measure(arguments):
    """For each form, the metrics of its steps after the first, with their seconds of CPU."""
    steps = {form: [] for form in FORMATS}
    clock = [time.process_time()]

    def note(step):
        clock.append(time.process_time())
        steps[step.episodes[0].task.data["form"]].append({**step.metrics, "cpu": clock[-1] - clock[-2]})

    tasks = [{"form": form, "number": number} for form in FORMATS for number in range(arguments.steps + 1)]
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "model.name": arguments.model,
            "env": {"name": "agent", "train": tasks, "options": {"function": write_order}},
            "rollout": {"group_size": GROUP, "temperature": 1, "max_turn_tokens": arguments.tokens, "ignore_eos": True},
            "algorithm": {"name": "rl", "kl": 0.001},  # so that the reference is masked too
            "train": {"steps": len(tasks), "tasks_per_step": 1},
            "eval.every": 0,
            "run": {"dir": folder, "callbacks": [note], "checkpoint_every": 0},
        }
        overrides = (each.split("=", 1) for each in arguments.overrides)
        erl.train(erl.load_config(None, settings | {key: yaml.safe_load(value) for key, value in overrides}))
    return {form: own[1:] for form, own in steps.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--steps", type=int, default=4, help="of each form, after one to warm up")
    parser.add_argument("--tokens", type=int, default=40, help="of a reply")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    steps = measure(parser.parse_args())
    print(hardware())
    print(f"{'median of a step':24}{'free':>10}{'schema':>10}{'ratio':>8}")
    for key in ("time/step", "cpu", "time/collect", "time/score", "time/update", "tokens/sampled", "tokens/distinct"):
        free, schema = (statistics.median(step[key] for step in steps[form]) for form in FORMATS)
        print(f"{key:24}{free:10.2f}{schema:10.2f}{schema / free:8.2f}")
    print(f"The largest mismatch under the schema is {max(step['sampler/mismatch'] for step in steps['schema']):.1e}.")


if __name__ == "__main__":
    main()
