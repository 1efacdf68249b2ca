"""A tiny model goes from chance to over 80% on a two-turn task."""

import json

import pytest

import erl
from erl.planning.preflight import read_for_training
from erl.runs.history import read_episodes, read_metrics
from tests import tiny


def scores(run):
    return [step["eval/success"] for step in read_metrics(run) if "eval/success" in step]


@pytest.mark.parametrize("name", ["rl", "erl"])
@pytest.mark.parametrize("estimator", ["grpo", "rloo", "gigpo", "reinforce_pp", "ppo"])
def test_every_estimator_learns(settings_for, name, estimator):
    run = erl.train(
        erl.load_config(None, settings_for(*tiny.LEARN, f"algorithm={{name: {name}, estimator: {estimator}}}"))
    )
    assert scores(run)[0] < 0.12 < 0.8 < scores(run)[-1]


def test_lora_learns(settings_for):
    run = erl.train(erl.load_config(None, settings_for(*tiny.LEARN, "model.lora_rank=8", "train.learning_rate=3e-3")))
    assert scores(run)[0] < 0.12 < 0.8 < scores(run)[-1]
    assert (run / "adapter" / "adapter_config.json").is_file()


def test_sft_then_rl_learns_on_disjoint_tasks_within_the_budget(settings_for):
    budget = "sft={steps: 3, demonstrations: 3, budget: 35, learning_rate: 1e-3}"
    config = erl.load_config(None, settings_for(*tiny.LEARN, budget, "algorithm.name=rl"))
    untrained = erl.evaluate(config)["eval/success"]
    run = erl.train(config)
    assert untrained < scores(run)[0] < 0.8 < scores(run)[-1]
    assert len(read_metrics(run / "sft")) == 3
    practised, shown = (
        {e["task"] for e in read_episodes(run, 1)},
        {task.id for task in read_for_training(config).expert_tasks},
    )
    assert (len(practised), len(shown), practised & shown) == (5, 3, set())


def test_sft_learns_from_a_file_of_chats(settings_for, tmp_path):
    pairs = [("sun", "a"), ("moon", "b"), ("star", "c")]
    roles = ["system", "user", "assistant", "user", "assistant"]
    chats = [
        [{"role": r, "content": c} for r, c in zip(roles, ["echo", *one, *two], strict=True)]
        for one in pairs
        for two in pairs
    ]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    run = erl.train(
        erl.load_config(
            None, settings_for(*tiny.LEARN, "algorithm.name=sft", f"sft.data={tmp_path}/chats.jsonl", "env.train=null")
        )
    )
    assert scores(run)[0] < 0.12 < 0.8 < scores(run)[-1]
    assert read_metrics(run)[1]["tokens/trained"] == 18 * 4  # two replies, each with its end
