"""Whole steps through `erl.train`."""

import json

import pytest
import torch
import transformers
from pytest import approx

import erl
from erl.runs.history import read_episodes, read_memory, read_metrics
from erl.training.step.trainer import Trainer
from tests import naive, needs, tiny

DENSE = ["env.options.dense=true", "rollout.group_size=6"]


@pytest.fixture
def train(settings_for):
    return lambda *more, run="run": erl.train(erl.load_config(None, settings_for(*more, run=run)))


@pytest.fixture
def results(monkeypatch):
    """What each step returned."""
    seen, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *given: seen.append(step(*given)) or seen[-1])
    return seen


@pytest.mark.parametrize("beta", [0, 0.3])
def test_the_loss_and_gradient_are_those_of_the_naive_formulas(train, model, results, beta):
    """At step 2, so that the policy has left its reference. Adam's first moments give the gradient."""
    weights = {"first": 1.0, "reflection": 0.5, "second": 2.0, "distill": 3.0}
    settings = [
        *DENSE,
        f"algorithm.kl={beta}",
        f"algorithm.weights={json.dumps(weights)}",
        "train={max_grad_norm: 0, learning_rate: 3e-3, micro_batch_tokens: 99}",
    ]
    run = train(*settings, "train.steps=1")
    policy = naive.load(run / "model")
    train(*settings, "train.steps=2")
    before, after = (tiny.tensors(run / "checkpoints" / f"step-00000{step}", "policy") for step in (1, 2))
    found = {name[6:-8]: (after[name] - 0.9 * before[name]) * 10 for name in after if name.endswith(".exp_avg")}
    loss = naive.erl_loss(policy, naive.load(model), results[1].episodes, weights, beta, 0.7)
    assert {sample.term for sample in results[1].trained if sample.advantages.any()} == set(weights)
    assert results[1].metrics["loss"] == approx(loss.item(), abs=1e-5)
    assert naive.gap(found, naive.gradient(policy, loss)) < 1e-5


def test_a_run_leaves_the_documented_folder(train):
    run = train(*DENSE, "eval.every=5", "train.steps=3")
    assert {"config.yaml", "metrics.jsonl", "episodes", "checkpoints", "report.html", "model", "run.json"} <= {
        p.name for p in run.iterdir()
    }
    metrics = read_metrics(run)
    assert [("eval/success" in step, step["step"]) for step in metrics] == [
        (True, 0),
        (False, 1),
        (False, 2),
        (True, 3),
    ]
    assert all(step["sampler/mismatch"] < 1e-4 and step["grad_norm"] > 0 for step in metrics[1:])
    episodes = read_episodes(run, 3)
    retried = [episode for episode in episodes if episode["reflection"]]
    assert metrics[3]["success/retry"] == sum(bool(e["second"] and e["second"]["success"]) for e in retried) / len(
        retried
    )
    sampled = [turn for e in episodes for attempt in (e["first"], e["second"]) if attempt for turn in attempt["turns"]]
    assert metrics[3]["tokens/sampled"] == sum(
        len(each["token_ids"]) for each in sampled + [e["reflection"] for e in retried]
    )
    assert transformers.AutoTokenizer.from_pretrained(run / "model").chat_template == tiny.CHATML
    glossary = (needs.ROOT / "docs" / "formats.md").read_text()
    for key in metrics[3]:
        assert any(f"`{name}`" in glossary for name in (key, f"{key.split('/')[0]}/TERM", f"{key.split('@')[0]}@K")), (
            key
        )


def test_with_the_gate_closed_erl_is_exactly_plain_rl(train, monkeypatch):
    monkeypatch.setattr("erl.experience.episode.deserves_retry", lambda first: False)
    monkeypatch.setattr("erl.collection.groups.worth_metrics", lambda *_: {})  # which plain RL does not log
    assert tiny.outcome(train(*DENSE, run="erl")) == tiny.outcome(train(*DENSE, "algorithm.name=rl", run="rl"))


def test_a_step_with_no_signal_changes_nothing_and_still_measures_the_mismatch(train, model, tmp_path):
    run = train("algorithm.kl=0", "train.weight_decay=0.1", "env.max_turns=1")
    assert [
        (step["updates/done"], step["no_signal/first"], step["sampler/mismatch"] < 1e-4) for step in read_metrics(run)
    ] == [(0, 1, True)] * 2
    assert all(torch.equal(tensor, tiny.tensors(run / "model")[name]) for name, tensor in tiny.tensors(model).items())


def test_memory_is_frozen_during_a_step_and_read_in_the_next(train, results, tmp_path):
    (tmp_path / "prompts.yaml").write_text("system: ''\nreflection: '{{ memory }} reflect'\nlesson: '{{ lesson }}'")
    run = train(
        f"algorithm.prompts={tmp_path}/prompts.yaml",
        f"env.train={tiny.task_file(tmp_path, 1)}",
        "rollout.group_size=32",
    )
    change = read_memory(run)[0]
    prompts = [
        {tiny.tokenizer().decode(each.prompt_ids) for e in result.episodes for each in e.reflections}
        for result in results
    ]
    assert change["step"] == 1
    assert prompts == [{f"<start> user {text}reflect <end> <start> assistant"} for text in ("", change["lesson"] + " ")]


def test_faults_are_counted_and_too_many_stop_the_run(train):
    (step,) = read_metrics(train("env.options.fail_on=sun", "train={steps: 1, tasks_per_step: 9}", "algorithm.name=rl"))
    assert (step["episodes/total"], step["episodes/errors"]) == (36, 12)
    with pytest.raises(erl.RunError, match="the service is down"):
        train("env.options.fail_on=all", run="broken")


def test_weights_of_another_version_stop_the_run(train, monkeypatch):
    monkeypatch.setattr(
        "erl.sampling.local.sampler.TransformersSampler._version", property(lambda _: 0, lambda *_: None), raising=False
    )
    with pytest.raises(erl.RunError, match="version 0, not 1"):
        train()


def test_several_updates_go_off_policy_and_a_repair_removes_the_drift(train):
    settings = [
        *DENSE,
        "train={steps: 1, updates_per_step: 4, minibatches: 2, learning_rate: 5e-3}",
        "algorithm.ratio=sequence",
    ]
    (plain,), (repaired,) = (
        read_metrics(train(*settings)),
        read_metrics(train(*settings, "algorithm.repair=project", run="b")),
    )
    assert (plain["updates/done"], plain["clipped"] > 0, plain["sampler/mismatch"] < 1e-4) == (4, True, True)
    assert repaired["shared_token_drift"] < 1e-4 < 0.01 < plain["shared_token_drift"]


def test_the_critic_warms_up_alone_and_then_the_rate_rises(train):
    metrics = read_metrics(
        train(*DENSE, "algorithm={estimator: ppo, critic: {warmup_steps: 1}}", "train={steps: 4, warmup_steps: 2}")
    )
    assert [(step["learning_rate"], step["updates/done"]) for step in metrics] == [
        (0, 0),
        (5e-4, 1),
        (1e-3, 1),
        (1e-3, 1),
    ]
    assert all(step["critic/grad_norm"] > 0 for step in metrics)


def test_on_policy_distillation_trains_beside_the_other_terms(train):
    assert all(step["loss/on_policy"] for step in read_metrics(train(*DENSE, "algorithm.weights.on_policy=1")))


def test_a_mixture_trains_by_weight_and_evaluates_each_set_apart(train, tmp_path):
    def source(turns, weight):
        tasks = tiny.task_file(tmp_path, turns)
        return f"{{name: '{needs.ROOT}/tests/echo.py:Echo', train: '{tasks}', eval: '{tasks}', weight: {weight}}}"

    mix = f"env.mix={{short: {source(1, 3)}, long: {source(2, 1)}, unseen: {source(3, 0)}}}"
    run = train("env={train: null, eval: null}", mix, "eval={every: 1, samples: 1}", "train.steps=1")
    assert [episode["source"] for episode in read_episodes(run, 1)] == ["short"] * 12 + ["long"] * 4
    assert {"eval/short/success", "eval/long/success", "eval/unseen/success"} <= read_metrics(run)[0].keys()


def test_bfloat16_arithmetic_stays_close_and_the_model_is_saved_in_float32(train):
    run = train(*DENSE, "model.dtype=bfloat16")
    assert all(step["sampler/mismatch"] < 0.05 for step in read_metrics(run))
    assert {tensor.dtype for tensor in tiny.tensors(run / "model").values()} == {torch.float32}


def test_nothing_is_scored_or_trained_while_no_row_has_an_advantage_and_the_kl_is_zero(train, monkeypatch, tmp_path):
    (tmp_path / "env.py").write_text(
        "import erl\n"
        "class Env(erl.Env):\n"
        "    def reset(self, task): return erl.Start(observation='sun')\n"
        "    def step(self, text): return erl.Step(reward=0, done=True)\n"
    )
    monkeypatch.setattr("erl.learning.learner.Learner.reference_logprobs", None)
    steps = read_metrics(train(f"env.name={tmp_path}/env.py:Env", "algorithm.kl=0.1"))
    assert [(step["updates/done"], step["tokens/trained"]) for step in steps] == [(0, 0), (0, 0)]
    assert max(step["sampler/mismatch"] for step in steps) < 1e-4
