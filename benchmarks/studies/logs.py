"""`erl-train logs` on logs of the untrained SmolLM2-135M, beside SFT on the thumbs-up and hindsight alone.

The tickets environment writes the logs and scores the models. Training sees nothing but the logs.
"""

import argparse
import csv
import json
import os
import random
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import erl
from erl.envs.catalog import open_suites
from erl.tasks.downloads import default_folder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEEKLY = Path(__file__).resolve().parents[2] / "examples" / "weekly.sh"
SEEDS, TUNING_SEED = range(3), 10
SIZES = {"helpdesk": 1000, "tickets": 2000}  # conversations, by the recipe that makes them
EVALUATED = 500  # of BANKING77's messages
COMPLAINTS = (
    'This message belongs in the queue "{}".',
    "No, that goes to {}.",
    'Wrong queue. It should have been "{}".',
    "I had to move it to the {} queue myself.",
    "That did not help. The {} queue handles this.",
    'Why was this not sent to "{}"?',
)
HINDSIGHT = ("algorithm.weights={distill: 0, keep: 0, hindsight: 1}",)


def run(*command, **options):
    """Returns what the command did, and its minutes on the clock and of the CPU."""
    started, before = time.perf_counter(), os.times()
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, **{"check": True} | options)
    after = os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return done, {"minutes": (time.perf_counter() - started) / 60, "cpu_minutes": cpu / 60}


def kept(path, measure):
    """So that a study goes on where it stopped."""
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@dataclass(frozen=True)
class Desk:
    recipe: str
    seed: int
    root: Path
    data: Path  # BANKING77's folder

    @property
    def folder(self):
        folder = self.root / f"{self.recipe}-{self.seed}"
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def tickets(self):
        """Its training messages, in the order in which they are logged. The help desk's 432 come up repeatedly."""
        files = [f"env.train={self.data}/train.csv"] if self.recipe == "tickets" else []
        config = erl.load_config(self.recipe, [f"seed={self.seed}", *files])
        tickets = [task.data for task in open_suites(config.env, self.seed)["tickets"].tasks("train")]
        rng = random.Random(self.seed)
        return rng.sample(tickets, len(tickets)) if files else rng.choices(tickets, k=SIZES[self.recipe])

    def table(self, name, tickets):
        with (self.folder / name).open("w", newline="") as file:
            writer = csv.DictWriter(file, ["message", "queue"])
            writer.writeheader()
            writer.writerows(tickets)
        return self.folder / name

    def logs(self, wrong=0.0):
        """A thumb for each reply, and after a miss a complaint, of which the share `wrong` names another queue."""
        tickets = self.tickets()[: SIZES[self.recipe]]
        played = self.folder / "played.jsonl"
        if not played.exists():
            messages = f"env.eval={self.table('messages.csv', tickets)}"
            drawing = "eval={tasks: null, temperature: 0.7}"
            run("erl-eval", self.recipe, f"seed={self.seed}", messages, drawing, "--episodes", played)
        queues = sorted({ticket["queue"] for ticket in tickets})
        rng = random.Random(self.seed)
        chats = []
        for ticket, line in zip(tickets, played.read_text().splitlines(), strict=True):
            attempt = json.loads(line)["first"]
            assert attempt["observation"].startswith(ticket["message"])
            said = [("system", attempt["system"]), ("user", attempt["observation"])]
            said.append(("assistant", attempt["turns"][0]["text"]))
            other = rng.choice([queue for queue in queues if queue != ticket["queue"]])
            complaint = rng.choice(COMPLAINTS).format(other if rng.random() < wrong else ticket["queue"])
            said += [] if attempt["success"] else [("user", complaint)]
            messages = [{"role": role, "content": content} for role, content in said]
            chats.append({"messages": messages, "label": attempt["success"]})
        return write_lines(self.folder / f"logs-{wrong:g}.jsonl", chats)

    def check(self):
        """The settings that score a run. The tuning seed has training messages that are in none of its logs."""
        if self.recipe == "helpdesk":
            return ["env={name: tickets, train: null, options: {generated: true}}", f"seed={self.seed}"]
        tasks = self.data / "test.csv"
        if self.seed == TUNING_SEED:
            tasks = self.table("validation.csv", self.tickets()[-EVALUATED:])
        return [f"env={{name: tickets, train: '{self.data}/train.csv', eval: '{tasks}'}}", f"eval.tasks={EVALUATED}"]

    def score(self, model):
        done, _ = run("erl-eval", "logs", f"model.name={model}", *self.check(), "--json")
        return json.loads(done.stdout)

    def start(self):
        return kept(self.folder / "start.json", lambda: self.score(MODEL))

    def trained(self, name, *overrides, wrong=0.0):
        def measure():
            folder = self.folder / name
            note = {"note": "resumed, so its time is a part of the whole"} if (folder / "checkpoints").exists() else {}
            logs = f"env.train={self.logs(wrong)}"
            _, cost = run("erl-train", "logs", logs, f"seed={self.seed}", f"run.dir={folder}", *overrides)
            shutil.rmtree(folder / "checkpoints")
            return self.score(folder) | cost | note

        return kept(self.folder / f"{name}.json", measure)

    def imitated(self):
        """SFT on the thumbs-up, for about four passes over them. With none, the model stays as it was."""
        good = [chat for chat in map(json.loads, self.logs().read_text().splitlines()) if chat["label"]]
        if not good:
            return self.start() | {"note": "no thumbs-up"}
        data = f"sft.data={write_lines(self.folder / 'thumbs-up.jsonl', good)}"
        shape = f"train={{steps: {max(len(good) // 2, 4)}, tasks_per_step: {min(len(good), 8)}}}"
        return self.trained("sft", "algorithm.name=sft", data, shape) | {"note": f"{len(good)} thumbs-up"}

    def shipped(self, wrong):
        """The guide's script, with a stand-in for `vllm`, since only its decision is measured."""

        def measure():
            home = self.folder / f"weekly-{wrong:g}"
            shutil.rmtree(home, ignore_errors=True)
            home.mkdir()
            (home / "vllm").symlink_to(shutil.which("true"))
            variables = os.environ | {"AGENT": str(home), "PATH": f"{home}:{os.environ['PATH']}"}
            done, cost = run(WEEKLY, self.logs(wrong), *self.check(), env=variables, check=False)
            (gate,) = home.glob("runs/*/gate.json")
            note = "shipped" if (home / "live").exists() else "not shipped"
            return json.loads(gate.read_text()) | cost | {"note": f"{note}, status {done.returncode}"}

        return kept(self.folder / f"weekly-{wrong:g}.json", measure)


def show(desk, method, result):
    interval = f"{result['eval/success_low']:.1%} to {result['eval/success_high']:.1%}"
    scores = f"{desk.start()['eval/success']:.1%} | {result['eval/success']:.1%} ({interval})"
    cost = f"{result.get('minutes', 0):.1f} | {result.get('cpu_minutes', 0):.1f}"
    print(f"| {desk.recipe} | {desk.seed} | {method} | {scores} | {cost} | {result.get('note', '')} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["recipe", "baselines", "wrong", "tune"])
    parser.add_argument("overrides", nargs="*", help="for tune: a trial's changes to the recipe")
    parser.add_argument("--desks", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS, help="of the recipe")
    parser.add_argument("--data", type=Path, default=default_folder("banking77"), help="has train.csv and test.csv")
    parser.add_argument("--root", type=Path, default=Path("runs/studies/logs"))
    arguments = parser.parse_args()

    def desks(seeds):
        places = arguments.root.resolve(), arguments.data.resolve()
        return [Desk(recipe, seed, *places) for seed in seeds for recipe in arguments.desks]

    print("| logs | seed | method | before | after | minutes | CPU minutes | |\n|---|---|---|---|---|---|---|---|")
    if arguments.study == "tune":
        name = "-".join(["trial", *arguments.overrides]).replace(" ", "")
        for desk in desks([TUNING_SEED]):
            show(desk, name, desk.trained("".join(filter(str.isalnum, name)), *arguments.overrides))
    elif arguments.study == "recipe":
        for desk in desks(arguments.seeds):
            show(desk, "the recipe", desk.trained("recipe"))
    elif arguments.study == "baselines":
        for desk in desks(SEEDS[:1]):
            show(desk, "SFT on the thumbs-up", desk.imitated())
            show(desk, "hindsight alone", desk.trained("hindsight", *HINDSIGHT))
    else:
        desk = Desk("helpdesk", SEEDS[0], arguments.root.resolve(), arguments.data)
        show(desk, "a fifth of the complaints wrong", desk.shipped(wrong=0.2))
        show(desk, "all of them wrong", desk.shipped(wrong=1.0))


if __name__ == "__main__":
    main()
