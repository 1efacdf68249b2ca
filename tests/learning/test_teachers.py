"""The teacher's term."""

import json

import pytest
import torch
from pytest import approx

import erl
from erl.learning import logprobs
from erl.learning.losses import bucketed_kl
from erl.planning.preflight import read_for_training
from erl.report.page.excerpts import excerpt_of
from erl.runs.history import read_episodes, read_metrics
from tests import made, naive, tiny

TAUGHT = "algorithm.weights.teacher=1"


def taught_gradient(student, teacher):
    plain = naive.load(student)
    steady = naive.load(teacher)
    loss = sum(0.3 * naive.teacher_kl(plain, steady, row, view) for row, view in made.taught_rows())
    return naive.gradient(plain, (loss + sum(naive.sample_loss(plain, each) for each in made.varied_samples())) / 11)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A student and a teacher with more tokens than are kept apart."""
    return [tiny.save(tmp_path_factory.mktemp("wide"), seed=seed, vocab_size=48) for seed in (0, 1)]


@pytest.mark.parametrize(("kept", "expected"), [(3, 0.5918), (2, 0.5918), (1, 0.4133)])
def test_by_hand(kept, expected):
    student = torch.tensor([1 / 2, 1 / 4, 1 / 4]).log()
    teacher = torch.tensor([1 / 8, 3 / 4, 1 / 8]).log()
    assert bucketed_kl(student[:kept], teacher[:kept]).item() == approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("teacher", "split"),
    [
        ("frozen", "micro_batch_tokens: 8"),
        ("average", "share_prefixes: false"),
        (None, "micro_batch_tokens: 24"),
        (None, "micro_batch_tokens: 999"),
    ],
)
def test_the_gradient_is_the_naive_one_under_any_split(wide, teacher, split, monkeypatch):
    monkeypatch.setitem(logprobs.CHUNK_LOGITS, "cpu", 3 * 48)
    monkeypatch.setitem(logprobs.SPAN_CHUNKS, "cpu", 2)
    student, other = wide
    learner = made.learner(
        student, TAUGHT, f"algorithm.teacher={teacher or other}", f"train={{{split}}}", reference=True
    )
    update = learner.update(made.taught_samples(learner), 11, 1e-3)
    assert naive.gap(made.first_gradient(learner), taught_gradient(student, student if teacher else other)) < 1e-4
    assert update.sums["loss/teacher"] == approx(0.3 * update.sums["divergence"], rel=1e-5)
    rows = [row for row, _ in made.taught_rows()] + made.varied_samples()
    assert update.sums["targets"] == sum(len(row.positions) for row in rows)


@pytest.mark.parametrize("padded", ["student", "teacher"])
def test_either_model_may_be_off_the_fast_path(wide, padded, monkeypatch):
    student, teacher = wide
    path = student if padded == "student" else teacher
    monkeypatch.setattr(
        "erl.models.fast_path._beyond_a_short_test",
        lambda model: "a test says so" if model.name_or_path == path else None,
    )
    learner = made.learner(student, TAUGHT, f"algorithm.teacher={teacher}")
    row = made.varied_samples()[0]
    (found,) = learner.teacher_logprobs([row])
    expected = naive.logprobs(naive.load(teacher), row.ids, row.positions, row.temperature)
    assert found == approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("rank", [0, 4])
def test_the_average_moves_a_twentieth_of_the_way(model, rank):
    learner = made.learner(model, TAUGHT, "algorithm.teacher=average", f"model.lora_rank={rank}")
    learner.update(made.varied_samples(), 11, 0.1)
    learner.end_step()
    expected = naive.load(model)
    for name, weight in learner.weights(checkpoint_format=False):
        expected.get_parameter(name).data = 0.95 * expected.get_parameter(name).data + 0.05 * weight
    row = made.varied_samples()[0]
    (found,) = learner.teacher_logprobs([row])
    assert found == approx(naive.logprobs(expected, row.ids, row.positions, row.temperature).tolist(), abs=1e-4)


def test_a_run_with_an_average_resumes_bit_for_bit(settings_for):
    def train(steps, run):
        settings = [TAUGHT, "algorithm={name: rl, teacher: average}", "sampler.deterministic=true"]
        return erl.train(erl.load_config(None, settings_for(*settings, f"train.steps={steps}", run=run)))

    train(2, "resumed")
    run = train(3, "resumed")
    assert tiny.outcome(run) == tiny.outcome(train(3, "unbroken"))
    assert all(step["teacher/kl"] > 0 and step["loss/teacher"] > 0 for step in read_metrics(run))
    for episode in read_episodes(run, 3):
        assert bool(excerpt_of(episode, {}).get("teacher")) != episode["first"]["success"]


def test_another_model_is_distilled_and_must_stay_the_same(settings_for, tmp_path):
    def train(steps):
        alone = ["algorithm={name: rl, kl: 0, weights: {first: 0, teacher: 1}}", "rollout.group_size=1"]
        length = f"train={{steps: {steps}, tasks_per_step: 9}}"
        return erl.train(erl.load_config(None, settings_for(*alone, f"algorithm.teacher={tmp_path / 'other'}", length)))

    (tmp_path / "other").mkdir()
    tiny.save(tmp_path / "other", seed=1)
    divergences = [step["teacher/kl"] for step in read_metrics(train(15))]
    assert sum(divergences[-3:]) < 0.7 * sum(divergences[:3])
    assert all(episode["first"]["trained"] for episode in read_episodes(tmp_path / "run", 1))
    tiny.save(tmp_path / "other", seed=2)
    with pytest.raises(erl.InputError, match="its weights have changed"):
        train(16)

    file = tmp_path / "other" / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    tokenizer["model"]["vocab"]["planet"] = tokenizer["model"]["vocab"].pop("moon")
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(erl.InputError, match="teacher: its tokenizer is not that of model"):
        train(16)


def test_the_plan_counts_each_kind(settings_for, wide):
    def plan(*settings):
        return read_for_training(erl.load_config(None, settings_for("algorithm.kl=0", *settings))).plan

    without = plan()
    average = plan(TAUGHT, "algorithm.teacher=average")
    assert (without.job.has_reference, plan(TAUGHT).job.has_reference) == (False, True)
    assert average.peak - without.peak == approx(4 * without.parameters)
    assert average.disk - without.disk == 3 * 4 * without.parameters
    named = plan(TAUGHT, f"algorithm.teacher={wide[1]}")
    assert named.resident["teacher"] > average.resident["teacher"]
    assert named.peak - sum(named.resident.values()) == approx(without.peak - sum(without.resident.values()))
    with pytest.raises(erl.InputError, match="teacher: no such folder"):
        plan(TAUGHT, "algorithm.teacher=./not/here")


@pytest.mark.parametrize(
    ("settings", "problem"), [("teacher: average", "does nothing"), ("name: sft, weights: {teacher: 1}", "has none")]
)
def test_a_combination_that_makes_no_sense_is_refused(settings, problem):
    with pytest.raises(erl.InputError, match=problem):
        made.config(f"algorithm={{{settings}}}")
