"""What the endpoint costs: the same attempts through an `erl.Env`, and through an agent on the `openai` package.

python -m benchmarks endpoint [--attempts 256] [--turns 3] [--tokens 8] [key=value ...]
"""

import argparse
import dataclasses
import json
import tempfile
import time
from pathlib import Path

import openai
from workload import SMALL, hardware

import erl

GROUP = 8
SYSTEM = (
    "You keep the books of a small shop. Work through the order step by step, and check each line against the stock."
)
HTTP = openai.DefaultHttpxClient()


def observation(turn):
    return f"Line {turn} is checked. Go on with the next."


class Orders(erl.Env):
    def reset(self, task):
        self.turns = task["turns"]
        self.turn = 0
        return erl.Start(SYSTEM, task["question"])

    def step(self, text):
        self.turn += 1
        return erl.Step(observation(self.turn), done=self.turn == self.turns)


def converse(client, model, task):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": task["question"]}]
    for turn in range(1, task["turns"] + 1):
        reply = client.chat.completions.create(model=model, messages=messages).choices[0].message
        messages += [reply, {"role": "user", "content": observation(turn)}]
    return 0.0


def with_own_client(task, llm):
    with openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:
        return converse(client, llm.model, task)


def with_shared_client(task, llm):
    return converse(openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key, http_client=HTTP), llm.model, task)


FORMS = {
    "Env": {"name": f"{__file__}:Orders"},
    "new-http-client": {"name": "agent", "options": {"function": f"{__file__}:with_own_client"}},
    "shared-http-client": {"name": "agent", "options": {"function": f"{__file__}:with_shared_client"}},
}


def config_for(folder, arguments):
    tasks = folder / "tasks.jsonl"
    questions = [
        f"Order {number} has come in. What should be done first?" for number in range(arguments.attempts // GROUP)
    ]
    tasks.write_text("".join(json.dumps({"question": each, "turns": arguments.turns}) + "\n" for each in questions))
    mix = {name: form | {"eval": str(tasks), "max_turns": arguments.turns} for name, form in FORMS.items()}
    settings = [
        f"model.name={SMALL}",
        f"env={json.dumps({'mix': mix, 'concurrency': arguments.attempts})}",
        f"rollout={{max_turn_tokens: {arguments.tokens}, ignore_eos: true, temperature: 1, max_context_tokens: 1024}}",
        f"eval.samples={GROUP}",
        "train.ranks=1",
    ]
    return erl.load_config(None, settings + arguments.overrides)


def collect(parts, name, tasks):
    """Seconds on the clock and of CPU, and how many tokens the attempts read and sampled."""
    inputs = dataclasses.replace(parts.inputs, eval_tasks={name: tasks})
    started = time.perf_counter()
    cpu_started = time.process_time()
    played = dataclasses.replace(parts, inputs=inputs).play_evaluation()
    seconds = time.perf_counter() - started
    cpu_seconds = time.process_time() - cpu_started
    calls = [call for _, attempts in played for attempt in attempts for call in attempt.calls]
    return seconds, cpu_seconds, sum(len(call.added_ids) + len(call.completion.ids) for call in calls)


def main():
    from erl.planning.preflight import read_for_evaluation
    from erl.system.hardware import keep_freed_memory
    from erl.system.processes.ranks import join_ranks
    from erl.training.parts import open_parts

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--attempts", type=int, default=256, help="all at once")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=8, help="sampled in a turn")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    print(hardware())
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        inputs = read_for_evaluation(config_for(Path(folder), arguments))
        with open_parts(inputs, join_ranks()) as parts:
            collect(parts, "shared-http-client", inputs.eval_tasks["shared-http-client"][:1])  # warms everything up
            results = {name: collect(parts, name, tasks) for name, tasks in inputs.eval_tasks.items()}
    print(f"{'':20}{'seconds':>9}{'x Env':>7}{'CPU s':>8}{'tokens':>8}")
    for name, (seconds, cpu_seconds, tokens) in results.items():
        print(f"{name:20}{seconds:9.1f}{seconds / results['Env'][0]:7.2f}{cpu_seconds:8.1f}{tokens:8}")


if __name__ == "__main__":
    main()
