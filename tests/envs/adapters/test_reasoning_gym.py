import importlib.metadata
import random
import sys

import numpy as np
import pytest

import erl
from erl.envs.adapters import reasoning_gym as adapter
from erl.envs.replies import CutOff
from erl.errors import InputError
from erl.runs.history import read_episodes, read_metrics
from tests import needs
from tests.envs.playing import load, play

pytestmark = needs.package("reasoning_gym")

SLOW = ("arc_agi", "knight_swap")  # to generate; their scorers use int() and json.loads


def gym(task, train=None, **options):
    return load(name="reasoning_gym", run_in="inline", train=train, options={"task": task, **options})


def started(name, seed=7):
    env = adapter.ReasoningGymEnv(adapter.ReasoningGymOptions())
    return env, env.reset({"task": name, "seed": seed})


def test_only_a_score_of_1_is_rewarded_unless_partial_credit_is_asked_for():
    source = gym("chain_sum", config={"min_terms": 2, "max_terms": 2})
    (gold,) = play(source)[0].gold
    for reply in (f"<answer>1</answer> no, <answer>\n{gold}\n</answer>", f"\\boxed{{{gold}}}", gold):
        assert play(source, reply)[1].success
    assert play(source, CutOff(f"<think>It is <answer>{gold}</answer>"))[1].reward == 0
    near = play(source, f"about {gold}")[1]
    assert (near.reward, near.success) == (0, False)
    assert gold not in near.feedback
    credited = play(gym("chain_sum", config={"min_terms": 2, "max_terms": 2}, partial_credit=True), f"about {gold}")[1]
    assert credited.reward == near.metrics["score"] == len(gold) / len(f"about {gold}")
    assert credited.success is False


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("gsm_symbolic", "-{}"),
        ("gsm_symbolic", "{} or 3"),
        ("fraction_simplification", "{} million"),
        ("number_format", "{}1"),
        ("time_intervals", "{} or 3"),
    ],
)
def test_another_value_earns_0_where_the_librarys_scorer_is_lax(name, wrong):
    for seed in range(4):
        env, start = started(name, seed)
        (gold,) = start.gold
        assert [env.step(f"<answer>{answer}</answer>").reward for answer in (gold, wrong.format(gold))] == [1, 0]


def test_the_splits_share_no_seed_and_take_the_tasks_in_turn():
    source = gym(["gcd", "lcm"], train_tasks=4, eval_tasks=2)
    assert [task.kind for task in source.train] == ["gcd", "lcm", "gcd", "lcm"]
    assert len({task.data["seed"] for task in source.train + source.eval}) == 6


@pytest.mark.parametrize("name", ["list_functions", "pool_matrix"])
def test_a_generator_that_uses_the_global_random_numbers_repeats_and_leaves_them_alone(name):
    starts = []
    for seed in (1, 2):
        adapter._generated.cache_clear()
        random.seed(seed)
        np.random.seed(seed)
        starts.append([started(name, item)[1] for item in range(20)])
        assert random.random() == random.Random(seed).random()
        assert np.random.random() == np.random.RandomState(seed).random()
    assert starts[0] == starts[1]


def test_every_offered_task_compiles_no_reply_and_rewards_its_answer_and_no_nonsense(tmp_path):
    from reasoning_gym.factory import DATASETS

    compiled = []
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    sys.addaudithook(lambda event, details: event == "compile" and compiled.append(tmp_path.name in str(details[0])))
    offered = sorted(DATASETS.keys() - adapter.REFUSED.keys() - set(SLOW))
    assert len(offered) + len(SLOW) == 92
    for name in offered:
        env, start = started(name)
        nans = str([np.nan] * (1 + "".join(start.gold).count(","))).replace("nan", "NaN")
        for nonsense in (code, "nan", nans, "[]", "{}", "?"):
            assert env.step(f"<answer>{nonsense}</answer>").success == (nonsense in start.gold), (name, nonsense)
        assert all(env.step(reply).success for reply in env.expert() or ()), name
    assert not any(compiled)
    assert not list(tmp_path.iterdir())
    started("n_queens")[0].step(code)  # which shows that the two checks can fail
    assert any(compiled)
    assert list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("task", "config", "message"),
    [
        ("countdown", {}, "runs the model's answer as Python"),
        (["gcd", "composite"], {}, "composite is refused"),
        ("chainsum", {}, "Did you mean chain_sum"),
        ([], {}, "Set env.options.task"),
        ("chain_sum", {"max_term": 3}, "Did you mean env.options.config.max_terms"),
        ("chain_sum", {"seed": 3}, "Unknown key"),
        ("chain_sum", {"min_terms": 0}, "does not take these settings"),
    ],
)
def test_unsafe_tasks_and_bad_settings_are_refused(task, config, message):
    with pytest.raises(InputError, match=message):
        gym(task, config=config)


def test_a_task_file_lists_items_and_cannot_name_a_refused_task(tmp_path):
    (tmp_path / "a.csv").write_text("task,seed\ngcd,7\n")
    assert play(gym([], tmp_path / "a.csv"))[0].observation == started("gcd")[1].observation
    (tmp_path / "a.csv").write_text("task,seed\nn_queens,7\n")
    with pytest.raises(InputError, match="line 2: n_queens is refused"):
        gym("gcd", tmp_path / "a.csv")


def test_a_version_whose_scorers_were_not_read_is_refused(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.2.0")
    with pytest.raises(InputError, match="pip install reasoning-gym=="):
        gym("gcd")


def test_three_tasks_complete_erl_steps(settings_for):
    settings = ["env.name=reasoning_gym", "env.train=null", "env.eval=null", "env.run_in=auto", "env.workers=1"]
    settings += ["env.options={task: [chain_sum, gcd, leg_counting], train_tasks: 3}", "train.tasks_per_step=3"]
    run = erl.train(erl.load_config(None, settings_for(*settings, "rollout.max_context_tokens=1024")))
    assert [metrics["episodes/errors"] for metrics in read_metrics(run)] == [0, 0]
    retried = [episode for episode in read_episodes(run, 2) if episode["second"]]
    assert len({episode["task"] for episode in retried}) == 3
    assert all(episode["second"]["observation"] == episode["first"]["observation"] for episode in retried)
    assert "env/score" in read_metrics(run)[-1]
