import pytest

import erl
from erl.runs.history import read_episodes, read_metrics
from tests.envs.playing import write_lines


def tidy(reply, task):
    return len(reply) == 1


@pytest.mark.parametrize(("when", "distilled_rewards"), [("better", {1.0}), ("rewarded", {0.2, 1.0})])
def test_a_wrong_but_tidy_answer_is_no_success_and_is_distilled_only_if_any_reward_will_do(
    settings_for, tmp_path, when, distilled_rewards
):
    tasks = write_lines(tmp_path / "a.jsonl", [{"prompt": word, "answer": word} for word in "abc"])
    correct = "correct: {function: exact, weight: 0.8}"
    rewards = f"env.options.rewards={{{correct}, format: {{function: '{__file__}:tidy', weight: 0.2}}}}"
    settings = ["env.name=table", f"env.train={tasks}", "env.eval=null", rewards, "env.options.system=echo"]
    settings += ["rollout.max_turn_tokens=1", "train={steps: 2, tasks_per_step: 24}", f"algorithm.distill_when={when}"]
    run = erl.train(erl.load_config(None, settings_for(*settings)))

    episodes = [episode for step in (1, 2) for episode in read_episodes(run, step)]
    attempts = [attempt for episode in episodes for attempt in (episode["first"], episode["second"]) if attempt]
    for attempt in attempts:
        assert attempt["success"] == (attempt["turns"][0]["text"].strip() == attempt["observation"])
    assert any(episode["second"] and episode["second"]["reward"] == 0.2 for episode in episodes)
    assert {episode["second"]["reward"] for episode in episodes if episode["distilled"]} == distilled_rewards
    last = read_metrics(run)[-1]
    assert 0 < last["env/correct"] < last["env/format"] < 1
