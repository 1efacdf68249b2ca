"""Echo, where a task's row decides what happens after its first reply. No test of carrying then depends on timing."""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

import erl
from erl.collection.schedule import Schedule
from erl.runs.history import episode_steps, read_episodes, read_metrics
from tests.echo import Echo
from tests.processes import wait_until

HELD = Path(__file__).resolve()


def held_run(run, steps, per_step, rows, source="Held"):
    """Settings for a run whose tasks are named STEP.SLOT, by their place in the schedule. `rows` add to some."""
    schedule = Schedule({source: range(steps * per_step)}, {}, per_step, 0)
    names = {line: f"{step}.{slot}" for step in range(1, steps + 1) for slot, line in enumerate(schedule.at(step))}
    tasks = [
        {"name": name, "words": "sun moon", "run": str(run), **rows.get(name, {})} for _, name in sorted(names.items())
    ]
    run.with_name("held.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
    run.with_name("free.jsonl").write_text(json.dumps({"words": "star moon", "run": str(run)}) + "\n")
    env = {"name": f"{HELD}:Held", "options": {"dense": True}}
    if source == "agent":
        env = {"name": "agent", "options": {"function": f"{HELD}:agent"}}
    files = {"train": str(run.with_name("held.jsonl")), "eval": str(run.with_name("free.jsonl"))}
    return [
        f"env={json.dumps(env | files | {'run_in': 'thread'})}",
        f"train={{steps: {steps}, tasks_per_step: {per_step}, learning_rate: 0.01, guard: false}}",
        "rollout={max_staleness: 3, group_size: 2}",
    ]


def trained(run):
    """For each step, the tasks of its groups."""
    rows = run.with_name("held.jsonl").read_text().splitlines()
    names = {f"train-{line}": json.loads(row)["name"] for line, row in enumerate(rows)}
    firsts = {step: [each for each in read_episodes(run, step) if each["member"] == 0] for step in episode_steps(run)}
    return {step: [names[each["task"]] for each in episodes] for step, episodes in firsts.items()}


def assert_every_task_once(run, steps, per_step):
    batches = trained(run)
    assert {step: len(tasks) for step, tasks in batches.items()} == dict.fromkeys(range(1, steps + 1), per_step)
    everything = [f"{step}.{slot}" for step in range(1, steps + 1) for slot in range(per_step)]
    assert sorted(task for tasks in batches.values() for task in tasks) == sorted(everything)


def hold(task):
    """`until` is a number of recorded steps, or a file beside the run."""
    run = Path(task["run"])
    until = task.get("until")
    if isinstance(until, int):
        wait_until(lambda: max([0, *(each["step"] for each in read_metrics(run))]) >= until, seconds=200)
        time.sleep(0.2)  # so that quicker groups are there to be preferred
    elif until:
        wait_until(run.with_name(until).exists, seconds=200)
    if task.get("signals"):
        with contextlib.suppress(FileExistsError):
            run.with_name("signalled").touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGTERM)
    if task.get("fails"):
        raise OSError("the service is down")


class Held(Echo):
    def reset(self, task):
        self.task = task
        return super().reset(task)

    def step(self, text):
        if not self.right:
            hold(self.task)
        elif "until" in self.task:
            Path(self.task["run"]).with_name("answered").touch()
        return super().step(text)


def agent(task, llm):
    import httpx

    def reply(*turns):
        roles = ["user", "assistant", "user"]
        messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
        answer = httpx.post(
            f"{llm.base_url}/chat/completions",
            json={"model": llm.model, "messages": messages},
            headers={"Authorization": f"Bearer {llm.api_key}"},
            timeout=200,
            verify=False,  # there is no TLS, and loading the certificates for each request is slow
        )
        return answer.json()["choices"][0]["message"]["content"]

    first = reply("sun")
    hold(task)
    return erl.Step(reward=len(set(reply("sun", first, "moon").split()) & {"a", "b", "c"}) / 2, feedback="wrong")


def kill_after_step_5(finished):
    if finished.step == 5:
        wait_until((finished.folder / "checkpoints" / "step-000004").exists)
        os.kill(os.getpid(), signal.SIGKILL)
