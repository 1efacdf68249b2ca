"""Training from Python: rows and callables in place of files, and `erl.Run`."""

import functools
import json
import logging
import re
import runpy
import subprocess
import sys
import threading
from urllib.request import Request, urlopen

import pytest
import torch

import erl
from erl.cli import evaluate, export, report
from erl.config.load import to_yaml
from erl.planning.preflight import read_for_training
from erl.report.analysis.comparison import group_runs
from erl.report.analysis.runs import load_runs
from erl.system.processes.ranks import Ranks
from tests import needs, tiny
from tests.echo import ANSWERS, Echo

ROWS = [{"prompt": word, "answer": answer} for word, answer in ANSWERS.items()]


@pytest.fixture
def config_for(model, tmp_path):
    def config_for(more, run="run"):
        settings = {
            "model": {"name": model, "dtype": "float32"},
            "env": {"name": "table", "train": ROWS},
            "rollout": {"max_turn_tokens": 2, "max_reflection_tokens": 2, "max_context_tokens": 128},
            "algorithm.prompts": "bare",
            "sampler.deterministic": True,
            "train": {"steps": 1, "tasks_per_step": 3, "learning_rate": 1e-3},
            "eval.every": 0,
            "run.dir": tmp_path / run,
        }
        return erl.load_config(None, settings | more)

    return config_for


def length(reply, task):
    return len(reply) / 10


def scaled_by(scale):
    return lambda reply, task: len(reply) / scale


def first_rewards(folder, step=1):
    return [episode["first"]["reward"] for episode in erl.Run(folder).episodes(step)]


def test_a_list_and_a_closure_train_and_resume_as_files_do(config_for, tmp_path, caplog):
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    (tmp_path / "lengths.py").write_text("def length(reply, task):\n    return len(reply) / 10\n")
    files = {"env.train": tmp_path / "rows.json", "env.options.reward": f"{tmp_path}/lengths.py:length"}
    unbroken = erl.train(config_for(files | {"train.steps": 2}, "files"))
    erl.train(config_for({"env.options.reward": scaled_by(10)}))
    resumed = erl.train(config_for({"env.options.reward": scaled_by(10), "train.steps": 2}))
    assert tiny.outcome(resumed) == tiny.outcome(unbroken)
    assert len(set(first_rewards(resumed))) > 1
    assert "Edited" not in caplog.text

    erl.train(config_for({"env.options.reward": scaled_by(20), "train.steps": 3}))
    assert re.findall("Edited.*", caplog.text) == [
        "Edited since the last start: <python>:<lambda> of env.options.reward. The new code runs from step 3 on."
    ]
    with pytest.raises(erl.InputError, match=r"env\.train: the data has changed"):
        erl.train(config_for({"env.options.reward": scaled_by(20), "env.train": ROWS[::-1]}))
    assert read_for_training(config_for(files)).rl_tasks  # as a command is told to resume it


def test_what_a_run_does_to_an_object_is_no_edit_and_what_its_user_does_is(config_for, caplog):
    class Counting:
        def __init__(self):
            self.calls = []
            self.reward = 0.5

        def score(self, reply, task):
            self.calls.append(reply)
            return self.reward

    counting = Counting()
    for steps in (1, 2):
        erl.train(config_for({"env.options.reward": counting.score, "train.steps": steps}))
    assert len(counting.calls) >= 24
    assert "Edited" not in caplog.text
    counting.reward = 0.25
    erl.train(config_for({"env.options.reward": counting.score, "train.steps": 3}))
    assert "Edited since the last start: <python>:score" in caplog.text


def test_every_key_that_takes_code_takes_an_object_and_a_worker_gets_it(config_for):
    class Graded(erl.Env):
        def __init__(self, grade):
            self.grade = grade

        def reset(self, task):
            return erl.Start("echo", task["prompt"])

        def step(self, text):
            return erl.Step(reward=self.grade(text, None), done=True)

    class Forgetful:
        def recall(self, task):
            return ""

        def update(self, episodes):
            seen.append("memory")

        def state(self):
            return []

    seen = []
    objects = {
        "env": {"name": Graded, "train": ROWS, "run_in": "process", "workers": 1, "options": {"grade": scaled_by(50)}},
        "algorithm.estimator": lambda trajectories: seen.append("estimator") or [1.0] * len(trajectories),
        "algorithm.loss": lambda tokens: seen.append("loss") or -tokens.logprobs,
        "algorithm.memory": Forgetful,
        "run.callbacks": [functools.partial(lambda word, finished: seen.append(word), "callback")],
    }
    run = erl.Run(erl.train(config_for(objects)))
    assert set(seen) == {"estimator", "loss", "memory", "callback"}
    for episode in run.episodes(1):
        assert episode["first"]["reward"] == len(episode["first"]["turns"][0]["text"]) / 50


def test_what_a_module_holds_is_stored_under_its_name_unless_a_class_takes_it_as_an_option(config_for, tmp_path):
    config = config_for({"env.name": Echo, "env.options.fail_on": json.loads})
    assert config.env.name == "tests.echo:Echo"
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    with pytest.raises(erl.InputError, match=r"^env.options.fail_on: .* for erl.train or erl.evaluate"):
        erl.evaluate(erl.load_config(tmp_path / "config.yaml"))


@pytest.mark.parametrize("run_in", ["thread", "process"])
def test_an_agent_may_be_a_closure(config_for, run_in):
    def agent_earning(reward):
        def solve(task, llm):
            body = json.dumps({"model": llm.model, "messages": [{"role": "user", "content": task["prompt"]}]})
            headers = {"authorization": f"Bearer {llm.api_key}", "content-type": "application/json"}
            urlopen(Request(f"{llm.base_url}/chat/completions", body.encode(), headers)).close()
            return reward

        return solve

    env = {"name": "agent", "eval": ROWS[:1], "run_in": run_in, "options": {"function": agent_earning(0.25)}}
    assert erl.evaluate(config_for({"env": env, "eval.samples": 1}))["eval/reward"] == 0.25


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"env.train": []}, "env.train has no rows"),
        ({"env.train": ["a.jsonl"]}, r"env.train\[0\]: a row must be a dict"),
        ({"env.train": [*ROWS, {"answer": "a"}]}, r"env.train\[3\]: no value for prompt"),
        ({"env.train": [ROWS[0] | {"tags": {"a"}}]}, r"env.train\[0\]\['tags'\] holds an object of the class set"),
        ({"env.train": iter(ROWS)}, "not list_iterator. Put its rows in a list"),
        ({"env.train": {"train": ROWS}}, "Of a DatasetDict, give one split"),
        ({"env.name": Echo()}, "env.name cannot hold an object of the class Echo"),
        ({"env.options.system": length}, "env.options.system must be text or null, not a function or class"),
        ({"env.options.reward": lambda reply: 1}, "must be a function of two arguments"),
        ({"train.ranks": 2}, "start it with torchrun"),
        (
            {"env.run_in": "process", "env.options.reward": functools.partial(min, threading.Lock())},
            r"env.options.reward: min cannot be sent to a worker process .*lock.* Or set env.run_in=thread",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_a_run_begins(config_for, tmp_path, more, message):
    with pytest.raises(erl.InputError, match=message):
        erl.train(config_for(more))
    assert not (tmp_path / "run").exists()


@needs.package("datasets")
def test_a_dataset_gives_the_tasks_that_its_list_does_in_any_format(config_for):
    import datasets

    rows = [row | {"sizes": [1, 2]} for row in ROWS]
    dataset = datasets.Dataset.from_list(rows)
    tasks = [
        read_for_training(config_for({"env.train": each})).rl_tasks
        for each in (rows, dataset, dataset.with_format("numpy"))
    ]
    assert tasks[0] == tasks[1] == tasks[2]


def test_chats_may_be_a_list_too(config_for):
    chats = [{"messages": [{"role": "user", "content": "sun"}, {"role": "assistant", "content": "a"}]}]
    assert len(read_for_training(config_for({"algorithm.name": "sft", "sft.data": chats})).chats) == 1


def test_commands_open_such_a_run_or_say_what_to_give(config_for, tmp_path, capsys):
    class Local(Echo):
        pass

    rows = [{"words": "sun moon"}]
    env = {"name": Local, "train": rows, "eval": rows, "options": {"dense": True}}
    folder = erl.train(config_for({"env": env}))
    assert report.main([str(folder), "--output", str(tmp_path / "page.html")]) == 0
    assert export.main([str(folder), str(tmp_path / "exported")]) == 0
    assert evaluate.main([str(folder)]) == 2
    assert capsys.readouterr().err.endswith("add this to the command: env.name=FILE.py:Local env.eval=FILE\n")

    files = [f"env.name={needs.ROOT}/tests/echo.py:Echo", f"env.eval={tiny.task_file(tmp_path)}", "eval.samples=16"]
    assert evaluate.main([str(folder), "--json", *files]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["eval/reward"] > scores["eval/success"]  # `dense` is still in force


def test_a_run_says_what_it_lacks(config_for, tmp_path, caplog):
    run = erl.Run(erl.train(config_for({})))
    assert [record["step"] for record in run.metrics] == [1]
    assert (run.model / "config.json").is_file()
    with pytest.raises(erl.InputError, match="no episodes of step 2"):
        run.episodes(2)
    with pytest.raises(erl.InputError, match="not a run folder"):
        erl.Run(tmp_path)

    def fail(finished):
        raise OSError

    with pytest.raises(erl.RunError):
        erl.train(config_for({"train.steps": 3, "run.callbacks": [fail]}))
    with caplog.at_level(logging.WARNING):
        assert run.model.is_dir()
    assert "holds step 1, and the run has reached step 2" in caplog.text


SCRIPT = """
import dataclasses, functools, re
from erl.planning.object_digests import object_digest

WORDS = {"sun", "moon", "star"}
LIMIT = 3

@functools.cache
def helper(text):
    return len(re.findall("a", text)) < LIMIT and text in WORDS

@dataclasses.dataclass
class Scorer:
    weight: float

    def __call__(self, reply, task):
        return [self.weight * helper(word) for word in reply.split() if word not in {"x", "y"}]
"""


def digest_of(script, made="Scorer(1.0)"):
    names = {"__name__": __name__}
    exec(compile(script, "cell", "exec", dont_inherit=True), names)
    return eval(f"object_digest({made})", names)


def test_an_objects_digest_follows_what_it_does_and_not_where_it_stands():
    original = digest_of(SCRIPT)
    assert digest_of(f"\n# A note.\nunused = 1\n{SCRIPT}") == original
    edits = [("LIMIT = 3", "LIMIT = 4"), ('"moon"', '"mars"'), ('"a"', '"b"'), ("weight *", "weight +"), ('"y"', '"z"')]
    digests = [digest_of(SCRIPT.replace(*edit)) for edit in edits]
    assert len({original, digest_of(SCRIPT, "Scorer(2.0)"), *digests}) == len(edits) + 2


def test_an_objects_digest_is_the_same_in_every_process():
    command = [sys.executable, "-c", f"{SCRIPT}\nprint(object_digest(Scorer(1.0)))"]
    printed = [subprocess.check_output(command, cwd=needs.ROOT, env={"PYTHONHASHSEED": seed}) for seed in "12"]
    assert printed[0] == printed[1]


def test_a_trl_function_gets_a_steps_first_attempts_as_one_batch_with_their_ids(config_for):
    batches = []

    def reward(prompts, completion_ids, **others):
        batches.append((prompts, completion_ids))
        return [sum(ids) / 100 for ids in completion_ids]

    options = {"reward": reward, "adapter": "trl"}
    episodes = erl.Run(erl.train(config_for({"env.options": options, "sampler.deterministic": False}))).episodes(1)
    firsts = [episode["first"] for episode in episodes]
    ids = [first["turns"][0]["token_ids"] for first in firsts]
    assert batches[0] == ([first["observation"] for first in firsts], ids)
    assert [first["reward"] for first in firsts] == [sum(each) / 100 for each in ids]
    assert sum(len(prompts) for prompts, _ in batches) == 24


def test_runs_with_other_rows_or_functions_are_no_seeds_of_one_experiment(config_for):
    changes = [{}, {"seed": 1}, {"env.train": ROWS[:2]}, {"env.options.reward": scaled_by(20)}]
    folders = [
        erl.train(config_for({"env.options.reward": scaled_by(10)} | change, f"run{number}"))
        for number, change in enumerate(changes)
    ]
    assert [len(group.runs) for group in group_runs(load_runs(folders))] == [2, 1, 1]


def test_ranks_that_made_different_rows_are_refused(config_for, monkeypatch):
    class TwoRanks(Ranks):
        def gather(self, value):
            return [value, "the other's"]

    monkeypatch.setattr("erl.system.processes.ranks.join_ranks", lambda: TwoRanks(0, 2, torch.device("cpu")))
    with pytest.raises(erl.InputError, match=r"env\.train: the ranks were given different rows"):
        erl.train(config_for({}))


@needs.package("datasets")
@needs.package("matplotlib")
def test_the_manuals_script_trains_on_a_dataset_and_plots_the_metrics(model, tmp_path, monkeypatch):
    """As it stands, but with a tiny model and two steps."""
    section = (needs.ROOT / "docs" / "runs.md").read_text().partition("## From Python")[2]
    script = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    assert len(script.splitlines()) <= 15
    (tmp_path / "capitals.py").write_text(script)
    load_config = erl.load_config
    short = {"model.name": model, "train.steps": 2}
    monkeypatch.setattr(erl, "load_config", lambda recipe, settings: load_config(recipe, settings | short))
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path("capitals.py", run_name="__main__")
    (line,) = names["plt"].gca().lines
    assert line.get_xydata().tolist() == [[each["step"], each["success/first"]] for each in names["run"].metrics]
    assert len(names["run"].metrics) == 2
    assert (tmp_path / "capitals.png").read_bytes().startswith(b"\x89PNG")
    names["plt"].close()


@pytest.mark.parametrize("release", ["e5a289d", "068ff73"])
def test_a_run_of_an_earlier_release_is_read(release):
    folders = [path.parent for path in (needs.ROOT / "tests" / "fixtures").glob(f"{release}*/**/metrics.jsonl")]
    assert folders
    for run in map(erl.Run, folders):
        stored = (run.folder / "metrics.jsonl").read_text().splitlines()
        assert run.metrics == list(map(json.loads, stored))
        assert not (run.folder / "model").exists() or run.model == run.folder / "model"
        for path in run.folder.glob("episodes/*"):
            episodes = run.episodes(int(path.stem.removeprefix("step-")))
            assert len(episodes) == len(path.read_text().splitlines())
