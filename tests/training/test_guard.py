"""`train.guard`."""

import json
import logging
import math
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pytest import approx

import erl
from erl.learning import optimizer
from erl.report.analysis.runs import load_runs, state_of
from erl.runs.checkpoints import Checkpoints
from erl.runs.endings import Tally, ending_after
from erl.runs.history import check_run, read_metrics
from erl.training.step.update_guard import UpdateGuard, Witness, witnesses_of
from tests import made, needs, tiny
from tests.collection.test_adaptive_order import ADAPTIVE

FATAL = ["algorithm.name=rl", "env.options.dense=true", "train={learning_rate: 1, steps: 3}"]


@pytest.fixture
def train(settings_for):
    return lambda *more, run="run": erl.train(erl.load_config(None, settings_for(*more, run=run)))


def column(run, key):
    return [step.get(key) for step in read_metrics(run)]


@pytest.mark.parametrize("rate", [1e-3, 0.0])
def test_a_shortened_update_is_an_update_at_the_lower_rate(model, monkeypatch, rate):
    monkeypatch.setattr(optimizer, "_CHUNK", 1000)
    shortened, direct = (made.learner(model, "train.weight_decay=0.5") for _ in range(2))
    for learner, second_rate in ((shortened, 0.3), (direct, rate)):
        learner.update(made.varied_samples(1), 11, 1e-2)
        learner.optimizers["policy"].trained["model.model.norm.weight"].requires_grad_(False)  # as an unused expert
        learner.update(made.varied_samples(), 11, second_rate)
    shortened.shorten_update(0.1)
    shortened.shorten_update(rate)
    for ours, expected in zip(shortened.model.parameters(), direct.model.parameters(), strict=True):
        torch.testing.assert_close(ours, expected, atol=1e-6, rtol=0)


def test_witnesses_are_the_favoured_tokens_of_each_term_and_fresh_replies_that_won():
    drawn = {"sampler_logprobs": np.array([-2.0])}
    episodes = [made.episode(0), made.episode(1)]
    trained = [
        *(made.sample([1, token], [1]) for token in (3, 3, 4)),
        made.sample([1, 5], [1], -1.0, episode=1),
        made.sample([1, 6, 7], [1, 2], np.array([-1, 1]), term="on_policy"),
    ]
    untrained = [made.sample([1, 8], [1], 0.0, **drawn), made.sample([1, 9], [1], 0.0, episode=1, **drawn)]
    before = [-1.0 * row.positions for row in trained]
    found = witnesses_of(episodes, trained, before, untrained)
    assert [(each.row.ids[-1], *each.before) for each in found] == [(9, -2), (3, -1), (7, -2), (4, -1)]
    assert len(witnesses_of(episodes, trained, before, [])) == 3


@pytest.mark.parametrize(
    ("losses", "rate", "shortened_to"),
    [
        (lambda rate: [-50] * 5, 1, []),
        (lambda rate: [3.1] * 5, 1, []),
        (lambda rate: [14, 0, 0, 0, 0], 1, []),
        (lambda rate: [3.3 * rate] * 5, 1 / 16, [1 / 4, 1 / 16]),
        (lambda rate: [2 * rate] * 4 + [9 * rate], 1 / 16, [1 / 4, 1 / 16]),
        (lambda rate: [math.nan] * 5, 1 / 1024, [*(0.25**count for count in range(1, 6)), 0]),
    ],
    ids=[
        "a rise",
        "within the allowance",
        "one of five",
        "a wreck",
        "understated at first",
        "at any rate",
    ],
)
def test_the_rate_is_cut_until_the_update_is_harmless(losses, rate, shortened_to):
    rates = [1]
    learner = SimpleNamespace(
        shorten_update=rates.append,
        logprobs=lambda rows: [np.array([-60.0 - loss]) for loss in losses(rates[-1])[: len(rows)]],
    )
    guard = UpdateGuard(made.config("train.learning_rate=1"))
    witnesses = [Witness(made.sample([1, 2], [1]), np.array([True]), np.array([-60.0]))] * 5
    assert guard.check(learner, witnesses, 1) == guard.config.train.learning_rate == rate
    assert rates[1:] == shortened_to


@pytest.mark.parametrize(("positions", "rows"), [([1, 2, 3], 4), ([1, 2, 4], 2), ([1, 3, 5, 7], 2)])
def test_the_first_look_is_at_four_replies_in_at_least_two_rows(positions, rows):
    scored = []
    before = np.zeros(len(positions))
    learner = SimpleNamespace(logprobs=lambda samples: scored.append(len(samples)) or [before] * len(samples))
    witness = Witness(made.sample(range(8), positions), before == 0, before)
    UpdateGuard(made.config()).check(learner, [witness] * 9, 1)
    assert scored == [rows]


def test_a_healthy_run_is_bit_for_bit_the_run_without_a_guard(train):
    settings = ["env.options.dense=true", "train={updates_per_step: 2, steps: 3}", "model.lora_rank=4"]
    guarded, plain = (tiny.outcome(train(*settings, f"train.guard={on}", run=str(on))) for on in (True, False))
    assert all(step.pop("guard/fall") < 1 for step in guarded["metrics"])
    assert guarded == plain


def test_a_fatal_rate_is_lowered_and_stays_so_through_a_resume(train, caplog):
    with caplog.at_level(logging.WARNING, "erl"):
        run = train(*FATAL)
    rates = column(run, "learning_rate")
    assert rates[-1] <= rates[0] == column(run, "guard/learning_rate")[0] < 1
    assert "Taken back. An update of step 1 made good replies far less likely" in caplog.text
    assert "Taken back" in (run / "report.html").read_text()

    first = train(*FATAL, "train.steps=1", run="resumed")
    lower = train(*FATAL, f"train={{steps: 1, learning_rate: {rates[0]}, guard: false}}", run="lower")
    torch.testing.assert_close(tiny.tensors(first / "model"), tiny.tensors(lower / "model"), atol=1e-6, rtol=0)
    assert tiny.outcome(train(*FATAL, run="resumed")) == tiny.outcome(run)

    branch = train(*FATAL, f"run.start_from={run}", "train={steps: 4, learning_rate: 1e-4}", run="branch")
    assert column(branch, "learning_rate")[-1] == 1e-4
    assert column(train(*FATAL, "train={steps: 4, guard: false}"), "learning_rate")[-1] == 1


def test_a_model_that_has_learned_survives_a_rate_that_destroys_it_unguarded(train):
    start = train("algorithm.name=sft", "train={steps: 12, tasks_per_step: 9, learning_rate: 2e-3}", run="start")
    assert not any(column(start, "guard/taken_back"))
    settings = [*FATAL, f"model.name={start}", "train={learning_rate: 0.1, tasks_per_step: 9}", "eval.every=3"]
    guarded, plain = (
        column(train(*settings, f"train.guard={on}", run=str(on)), "eval/success") for on in (True, False)
    )
    assert 3 * plain[-1] < guarded[0] < guarded[-1] + 0.1


def test_an_averaged_teacher_never_follows_the_wreck(train, model):
    run = train(*FATAL, "train.steps=1", "algorithm={name: erl, teacher: average, weights: {teacher: 0.01}}")
    teacher = tiny.tensors(Checkpoints(run).latest().folder, "teacher")
    moved = max((teacher[name] - start).abs().max() for name, start in tiny.tensors(model).items())
    assert moved == approx(0.05 * column(run, "guard/learning_rate")[0], rel=0.01)


@needs.package("deepspeed")
def test_two_ranks_take_back_and_draw_as_one_does(settings_for, train, model, tmp_path):
    settings = [*ADAPTIVE, "algorithm.estimator=ppo", "train={learning_rate: 1, steps: 4, tasks_per_step: 6}"]
    runs = [
        settings_for(*settings, "train.zero_stage=3", f"train.steps={steps}", run=name)
        for name, steps in (("two", 4), ("resumed", 2), ("resumed", 4))
    ]
    command = [sys.executable, "-m", "tests.training.guard_on_two_ranks", model, tmp_path, json.dumps(runs)]
    result = subprocess.run(command, cwd=needs.ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-4000:]
    one, two = train(*settings), tmp_path / "two"
    assert tiny.outcome(tmp_path / "resumed") == tiny.outcome(two)
    assert column(one, "learning_rate") == column(two, "learning_rate")
    assert column(two, "learning_rate")[0] < 1
    assert Checkpoints(one).latest().feed == Checkpoints(two).latest().feed
    assert Checkpoints(two).latest().feed["order"]["skipped"]["Gift"] > 0


IDLE = {"learning_rate": 1e-3, "updates/done": 0, "no_signal/first": 1.0, "success/first": 0.0}


@pytest.mark.parametrize(
    ("step", "settings", "said"),
    [
        ({}, [], "no_gradient: has had no gradient for 50 steps: no attempt won"),
        ({"updates/done": 1}, [], "no attempt won"),  # of the KL alone
        ({"success/first": 0.5}, [], "no_gradient: has had no gradient for 50 steps: it won 50%"),
        ({"success/first": 1.0}, [], "solved: has little left to learn"),
        ({"no_signal/first": 0.0, "updates/non_finite": 1}, [], "not finite"),
        ({"updates/done": 1, "no_signal/distill": 0.0}, [], None),
        ({"updates/done": 1}, ["algorithm.entropy_bonus=0.1"], None),
        ({"learning_rate": 0.0}, [], None),
        ({}, ["train.steps=102"], None),
        ({}, ["train.guard=false"], None),
    ],
)
def test_half_a_run_with_no_gradient_ends_it(step, settings, said):
    tally = Tally.of([IDLE | step | {"step": number} for number in range(1, 51)], None)
    ending = ending_after(50, tally, made.config("train.steps=100", *settings))
    assert said in f"{ending.reason}: {ending.why}" if said else ending is None


def test_a_run_that_never_wins_is_saved_and_fails_and_one_that_always_wins_finishes(train, tmp_path):
    def settings(reward):
        (tmp_path / f"earns{reward}.py").write_text(
            "import erl\n"
            "class Fixed(erl.Env):\n"
            "    def reset(self, task): return erl.Start(observation='sun')\n"
            f"    def step(self, text): return erl.Step(reward={reward}, done=True)\n"
        )
        small = ["algorithm={name: rl, kl: 0}", "train={steps: 30, tasks_per_step: 1}", "eval={every: 99, tasks: 1}"]
        return [f"env.name={tmp_path}/earns{reward}.py:Fixed", *small]

    run = tmp_path / "run"
    for _ in range(2):
        with pytest.raises(erl.RunError, match=r"no gradient for 20 steps: no attempt won.*train\.guard=false"):
            train(*settings(0))
        assert (check_run(run)["ending"]["reason"], check_run(run)["exported_step"]) == ("no_gradient", 20)
    assert column(run, "eval/success")[-1] == 0
    assert "no attempt won" in state_of(*load_runs([run])).why
    assert column(train(*settings(0), f"run.start_from={run}", "train.steps=22", run="branch"), "step")[-1] == 22
    assert column(train(*settings(0), "train={guard: false, steps: 22}"), "step")[-1] == 22

    won = train(*settings(1), run="won")
    assert (check_run(won)["ending"]["reason"], column(won, "step")[-1]) == ("solved", 20)
    assert state_of(*load_runs([won])).finished
