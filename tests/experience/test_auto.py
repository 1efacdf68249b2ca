"""What a retry is worth, the choice that follows from it, and the retry as a chat's next turn."""

import asyncio
import json
import random
from collections import Counter
from dataclasses import replace

import pytest
from pytest import approx

import erl
from erl.credit.terms import make_rows
from erl.experience.arms import Tally, arms_for, step_yield, tally_first_attempts, tally_retries, worth_metrics
from erl.experience.auto import Chooser
from erl.experience.lessons import Failure
from erl.experience.memory import open_memory
from erl.runs.history import read_episodes, read_metrics
from erl.types import Episode, Round
from tests import made, needs, tiny
from tests.experience.test_chains import TASK, WIN, chat, experience_of, step  # noqa: F401

AUTO = "algorithm.reflection=auto"
SHAPE = ["train.tasks_per_step=8", "rollout.group_size=4", "algorithm.kl=0"]


def test_gains_and_costs_by_hand():
    """The rows are 1 3 6 and 1 3 7, the reflection's 1 15 7 2, and the retry's 1 7 3 6."""
    config = made.config(*SHAPE)
    lost = [made.episode(0, 1), made.episode(made.attempt(0, replies=[[7]]))]
    mixed = [made.episode(0, 1), made.episode(made.attempt(1, replies=[[7]]))]
    assert tally_first_attempts([lost], config) == Tally(tasks=1, gains=0, tokens=4, serial=1)
    assert tally_first_attempts([mixed], config) == Tally(tasks=1, gains=1, tokens=4 + 3 * 4, serial=1)
    assert tally_retries([lost], config) == Tally(tasks=1, gains=1, tokens=6 + 3 * 9, serial=3)
    assert tally_retries([mixed], config).gains == 0
    assert tally_retries([[made.episode(0, 0)]], config) == Tally(tasks=1, gains=0, tokens=6, serial=3)

    first = Tally(tasks=18, gains=5, tokens=1800, serial=180)  # a step costs 8 x 100, and waits for 32 x 10
    retries = Tally(tasks=8, gains=5, tokens=400, serial=80)
    assert step_yield(first, Tally(), 0.5, config) == approx(1000 * 2 / 1120)
    assert step_yield(first, retries, 0.5, config) == approx(1000 * (2 + 2) / (1120 + 4 * 50 + 32 * 10))


def test_a_retry_that_may_not_be_distilled_gains_nothing():
    told = made.episode(0, made.attempt(1, gold=("x",)), thought=made.reflection(leaked=True))
    assert tally_retries([[told]], made.config()).gains == 1
    assert tally_retries([[told]], made.config("algorithm.leak_guard=true")).gains == 0


def simulate(chooser, steps, mixed, wins, seed=0):
    """Each step's arms and overhead. A share `mixed` of tasks has one success, and the arms win as `wins` says."""
    config = made.config(*SHAPE, AUTO)
    history = []
    for number in steps:
        rng = random.Random(f"{seed} {number}")
        groups = []
        for slot in range(8):
            rewards = [0, 0, 0, int(rng.random() < mixed)]
            prompt = (*range(200), *rng.choices(range(99), k=15))
            firsts = [made.attempt(each, prompt=prompt, replies=[rng.choices(range(99), k=25)]) for each in rewards]
            group = [made.episode(first, task=str(slot)) for first in firsts]
            arm = chooser.arm_for(number, slot)
            if arm is not None and not any(rewards):
                reward = int(rng.random() < wins.get(arm.name, 0))
                lesson = tuple(rng.choices(range(99), k=20))
                retry = made.attempt(reward, prompt=prompt + lesson, lessonless=prompt, replies=[[5] * 25])
                group[0] = replace(group[0], rounds=(Round("lesson", retry=retry, arm=arm.name),))
            groups.append(group)
        chooser.observe(groups)
        episodes = [episode for group in groups for episode in group]
        arms = [episode.rounds[0].arm for episode in episodes if episode.rounds]
        history.append((arms, worth_metrics(episodes, config)))
    return history


def chooser_of(*overrides):
    return Chooser(made.config(*SHAPE, "rollout.max_reflection_tokens=32", AUTO, *overrides))


def tried(history):
    return Counter(arm for arms, _ in history for arm in arms)


@pytest.mark.parametrize("seed", range(3))
def test_where_no_retry_pays_little_is_spent_and_every_arm_is_still_tried(seed):
    history = simulate(chooser_of(), range(1, 81), mixed=0.3, wins={}, seed=seed)[3:]
    for span in (history[:27], history):
        assert sum(each["cost/retry"] for _, each in span) < 0.08 * sum(each["cost/first"] for _, each in span)
    assert len(tried(history)) == 5


def test_while_nothing_succeeds_every_lost_task_gets_a_lesson():
    history = simulate(chooser_of(), range(1, 22), mixed=0, wins={})
    assert "reflection" not in tried(history[:1])
    assert tried(history[1:]) == dict.fromkeys(["feedback", "transcript", "next_turn", "reflection"], 40)


def test_the_search_favours_the_arm_that_fills_a_bank():
    counts = tried(simulate(chooser_of("algorithm={memory: bank, retries: 2}"), [1], mixed=0, wins={}))
    assert counts == {"feedback": 1, "transcript": 1, "next_turn": 1, "reflection": 5}


def test_it_spends_on_the_arm_that_wins_and_follows_when_that_changes():
    chooser = chooser_of()
    counts = tried(simulate(chooser, range(1, 31), mixed=0.1, wins={"transcript": 0.8, "feedback": 0.1})[10:])
    assert 0.8 < counts["transcript"] / counts.total() < 1
    counts = tried(simulate(chooser, range(31, 91), mixed=0.1, wins={"reflection": 0.8})[40:])
    assert counts["reflection"] / counts.total() > 0.8
    assert chooser.metrics()["auto/chosen/reflection"] == 1


def test_a_chooser_goes_on_from_its_state_and_a_branch_may_have_other_arms():
    unbroken = chooser_of()
    simulate(unbroken, range(1, 13), mixed=0.3, wins={"plain": 0.1})
    state = json.loads(json.dumps(unbroken.state()))
    resumed = chooser_of()
    resumed.restore(state)
    assert simulate(resumed, range(13, 30), 0.3, {}) == simulate(unbroken, range(13, 30), 0.3, {})
    branch = chooser_of("algorithm.weights.on_policy=1")
    branch.restore(state)
    assert "plain" not in tried(simulate(branch, range(13, 60), 0.3, {}))


def test_an_outside_agent_has_no_next_turn():
    config = made.config(AUTO)
    config = replace(config, env=replace(config.env, name="agent"))
    assert [arm.name for arm in arms_for(config)] == ["feedback", "transcript", "reflection", "plain"]


@pytest.mark.parametrize("setting", ["algorithm.retry_per=lost_task", AUTO])
def test_only_a_task_with_no_success_is_retried(step, setting):  # noqa: F811
    episodes, _ = step(["knock", WIN, "knock", "knock"], setting, "rollout.group_size=4")
    assert not any(episode.rounds for episode in episodes)
    episodes, _ = step(["knock"], setting, "rollout.group_size=4")
    assert [len(episode.rounds) for episode in episodes] == [1, 0, 0, 0]


def test_only_the_reflections_arm_reads_and_fills_a_bank(chat):  # noqa: F811
    config = made.config(AUTO, "algorithm={memory: bank, retries: 2}")
    for arm in arms_for(config):
        experience, _ = experience_of(chat, [WIN], config)
        failure = Failure(replace(made.attempt(0), feedback="Wrong words."))
        (read,) = asyncio.run(experience.reflect_and_retry(TASK, failure, ["Banked."], (0,), arm))
        rounds = asyncio.run(experience.reflect_and_retry(TASK, failure, [], (0,), arm))
        admitted = open_memory(config.algorithm).update([Episode(TASK, 0, 0, failure.attempt, rounds)])
        assert rounds[-1].succeeded
        assert bool(read.recalled) == bool(admitted) == (arm.name == "reflection")


def test_a_retry_that_wins_reliably_is_kept_though_first_attempts_gain_more_cheaply():
    chooser = chooser_of()
    simulate(chooser, range(1, 61), mixed=0.7, wins=dict.fromkeys(["feedback", "transcript", "next_turn"], 0.45))
    metrics = chooser.metrics()
    (chosen,) = [arm for arm in ("feedback", "transcript", "next_turn") if metrics[f"auto/chosen/{arm}"]]
    assert metrics[f"auto/yield/{chosen}"] < metrics["auto/yield/none"]


def test_a_next_turn_goes_on_from_the_failed_ids_and_is_distilled_without_them(step):  # noqa: F811
    settings = ["algorithm={reflection: feedback, retry_from: end, retries: 2}"]
    (episode,), sampler = step([[105, 106], "knock", WIN], *settings)
    first, second, third = (request.prompt_ids for request in sampler.requests)
    assert second[: len(first) + 3] == (*first, 105, 106, 2)
    assert third[: len(second)] == second
    assert sampler.prompt(2).endswith("Try again.\nTry other words.<|im_end|>\n<|im_start|>assistant\n")
    (distilled,) = [row for row in make_rows([episode], made.config(*settings), 2000) if row.term == "distill"]
    assert distilled.ids == first + episode.rounds[1].retry.calls[0].completion.ids


def test_with_no_room_in_the_failed_chat_the_retry_begins_a_new_one(step):  # noqa: F811
    settings = ["algorithm={reflection: feedback, retry_from: end}", "rollout.max_turn_tokens=1500"]
    (episode,), sampler = step([[105] * 1100, WIN], *settings)
    assert episode.rounds[0].succeeded
    assert "Try other words." in episode.rounds[0].retry.system
    assert len(sampler.requests[1].prompt_ids) < 100


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ("reflection: auto, lesson: replace", "lesson=append"),
        ("reflection: auto, lessons_only: true, memory: bank, retries: 2", "cannot go with algorithm.reflection=auto"),
        ("retry_from: end, lesson: replace", "after the failed turns"),
        ("retry_from: end, weights: {on_policy: 1}", "holds the attempt"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, problem):
    with pytest.raises(erl.InputError, match=problem):
        made.config(f"algorithm={{{settings}}}")


@pytest.fixture
def settings(settings_for, tmp_path):
    """One turn, so that some tasks are lost and some retries win."""
    tasks = f"env.train={tiny.task_file(tmp_path, 1)}"
    return lambda *more, run="run": settings_for(AUTO, tasks, "sampler.deterministic=true", *more, run=run)


def test_a_run_says_what_it_chose_and_resumes_bit_for_bit(settings, capsys):
    unbroken = erl.train(erl.load_config(None, settings("train.steps=10", run="unbroken")))
    assert "auto chose " in capsys.readouterr().out
    assert "After step 10, auto chose" in (unbroken / "report.html").read_text()
    assert [each["auto/searching"] for each in read_metrics(unbroken)][4:] == [0] * 6
    assert {episode.get("arm") for episode in read_episodes(unbroken, 1)} & {"feedback", "transcript", "next_turn"}
    erl.train(erl.load_config(None, settings("train.steps=5")))
    assert tiny.outcome(erl.train(erl.load_config(None, settings("train.steps=10")))) == tiny.outcome(unbroken)


def test_two_ranks_choose_as_one_does(settings, tmp_path):
    needs.package("deepspeed")
    alone = read_metrics(erl.train(erl.load_config(None, settings("train.steps=6"))))
    tiny.run("erl-train", *settings("train.steps=6", "train.ranks=2", run="two"))
    for one, two in zip(alone, read_metrics(tmp_path / "two"), strict=True):
        assert {key: two[key] for key in one if key.startswith(("auto/", "cost/"))}.items() <= one.items()
