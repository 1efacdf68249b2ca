"""docs/extending.md, run as it stands, and what a user's mistakes in such code give."""

import json
import re
import shlex

import pytest
from pytest import approx

import erl
from erl.runs.history import read_memory, read_metrics
from tests import made, naive, needs, tiny

PAGE = (needs.ROOT / "docs" / "extending.md").read_text()
BLOCKS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
COMMANDS = [shlex.split(line) for line in re.findall(r"^erl-train (?:demo|sokoban) (.*)$", PAGE, re.MULTILINE)]
BUSY = ["env.options.dense=true", "rollout.group_size=8", "sampler.deterministic=true"]


@pytest.fixture
def train(settings_for, tmp_path, monkeypatch):
    (tmp_path / "ideas.py").write_text("\n\n".join(BLOCKS))
    monkeypatch.chdir(tmp_path)
    return lambda *more, run="run": erl.train(erl.load_config(None, settings_for(*BUSY, *more, run=run)))


def command_with(key):
    return next(words for words in COMMANDS if any(word.startswith(key) for word in words))


def first_moments(run):
    stored = tiny.tensors(run / "checkpoints" / "step-000001", "policy")
    return {name: tensor for name, tensor in stored.items() if name.endswith(".exp_avg")}


def test_grpo_and_the_clipped_loss_rewritten_in_a_few_lines_give_the_built_in_gradient(train, tmp_path):
    """Over several updates, so that the ratio leaves 1 and is clipped."""
    settings = ["train={steps: 1, updates_per_step: 3, learning_rate: 3e-3}"]
    ours, theirs = train(*settings, run="ours"), train(*settings, *command_with("algorithm.loss"))
    assert len(BLOCKS[0].splitlines()) < 25
    assert naive.gap(first_moments(theirs), first_moments(ours)) < 1e-5
    assert read_metrics(theirs)[0]["clipped"] == approx(read_metrics(ours)[0]["clipped"])
    assert read_metrics(ours)[0]["clipped"] > 0
    assert f"{tmp_path}/ideas.py:clipped" in (theirs / "config.yaml").read_text()


def test_a_users_memory_is_recorded_saved_and_resumed(train, tmp_path):
    settings = [*command_with("algorithm.memory"), f"env.train={tiny.task_file(tmp_path, 1)}", "algorithm.prompts=null"]
    settings += ["rollout.max_context_tokens=400"]
    unbroken = train(*settings, "train.steps=3", run="unbroken")
    train(*settings, "train.steps=2")
    assert tiny.outcome(train(*settings, "train.steps=3")) == tiny.outcome(unbroken)
    state = json.loads((unbroken / "checkpoints" / "step-000003" / "state.json").read_text())["memory"]["state"]
    assert len(state) == 3
    assert read_memory(unbroken)[-1]["lesson"] == "\n".join(state)


def test_a_callback_sees_every_step_and_can_end_the_run(train, capsys):
    run = train(*command_with("run.callbacks"), "train.steps=9")
    assert re.findall(r"step (\d): \d+ first attempts won", capsys.readouterr().out) == ["1", "2", "3"]
    assert read_metrics(run)[-1]["step"] == 3


def test_a_memory_that_fails_costs_no_finished_step(train, tmp_path):
    (tmp_path / "own.py").write_text(
        "class Mine:\n"
        "    steps = 0\n"
        "    recall = lambda *_: ''\n"
        "    state = lambda self: self.steps\n"
        "    def update(self, episodes):\n"
        "        self.steps += 1\n"
        "        assert self.steps < 3"
    )
    with pytest.raises(erl.RunError, match="AssertionError"):
        train("algorithm.memory=own.py:Mine", "train.steps=5")
    assert json.loads((tmp_path / "run/checkpoints/step-000002/state.json").read_text())["memory"] == {"state": 2}


def test_a_loss_of_ones_own_trains_rows_that_have_no_advantage(train, tmp_path):
    (tmp_path / "mine.py").write_text("def loss(tokens):\n    return -tokens.logprobs")
    settings = ["algorithm={name: rl, kl: 0, loss: 'mine.py:loss'}", "env={max_turns: 1, options: {dense: false}}"]
    assert all(step["no_signal/first"] == 1 and step["grad_norm"] > 0 for step in read_metrics(train(*settings)))


@pytest.mark.parametrize(
    ("key", "code", "error", "message"),
    [
        ("estimator", "def mien(t): ...", erl.InputError, "has no mine. Did you mean mien"),
        ("estimator", "mine = 3", erl.InputError, "must be a function or class"),
        ("estimator", "def mine(t): return [1.0]", erl.InputError, "for each trajectory"),
        ("estimator", "def mine(t): return [[1.0] * 99 for _ in t]", erl.InputError, "one for each of its tokens"),
        ("estimator", "def mine(t): return [None for _ in t]", erl.InputError, "not a finite number"),
        ("estimator", "def mine(t):\n    return 1 / 0", erl.RunError, r"own.py, line 2\): ZeroDivisionError"),
        ("loss", "def mine(t): return t.logprobs.mean()", erl.InputError, "not their sum or mean"),
        ("loss", "def mine(t): return t.advantages", erl.InputError, "no gradient"),
        ("memory", "class mine: ...", erl.InputError, "no method `recall`"),
        ("memory", "class mine:\n    recall = update = state = lambda *_: {1}", erl.InputError, "JSON can hold"),
        ("memory", "class mine:\n    recall = update = state = lambda *_: [1]", erl.InputError, "must recall text"),
    ],
)
def test_a_mistake_in_it_gives_a_message_with_the_key(train, tmp_path, key, code, error, message):
    (tmp_path / "own.py").write_text(code)
    with pytest.raises(error, match=f"algorithm.{key}: .*{message}"):
        train(f"algorithm.{key}=own.py:mine")


@pytest.mark.parametrize("kind", ["llama", "gemma2"], ids=["plain", "capped logits"])
def test_the_entropy_bonus_has_the_naive_gradient(kind, tmp_path):
    path = tiny.save(tmp_path, kind)
    samples = made.varied_samples()
    learner, model = made.learner(path, "algorithm.entropy_bonus=0.7"), naive.load(path)
    learner.update(samples, 10, 1e-3)
    loss = sum(naive.sample_loss(model, sample) for sample in samples)
    loss -= 0.7 * sum(naive.entropy(model, sample) for sample in samples if sample.sampler_logprobs is not None)
    assert naive.gap(made.first_gradient(learner), naive.gradient(model, loss / 10)) < 1e-5
