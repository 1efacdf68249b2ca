"""A score counts every task, in the evaluation and in the probe."""

from collections import Counter
from types import SimpleNamespace

import pytest
from pytest import approx

from erl.collection.collector import Collector
from erl.errors import RunError
from erl.evaluation.probe import probe
from erl.evaluation.scores import play, summarise
from erl.experience.episode import Experience
from erl.experience.prompts import Prompts
from erl.types import Attempt, Round, Task
from tests import made

FAULT = Attempt.fault("step timed out")
ACTOR = SimpleNamespace(for_evaluation=lambda settings: None)


class Told:
    """An agent whose attempt is a function of the task's id, the lesson, and how often this one has been played."""

    def __init__(self, outcome):
        self.outcome = outcome
        self.plays = Counter()

    async def attempt(self, actor, task, key, lesson=None):
        text = lesson and lesson.text
        self.plays[key, text] += 1
        outcome = self.outcome(task.id, text, self.plays[key, text])
        return outcome if outcome is FAULT else made.attempt(outcome)


class Taught(Experience):
    async def write_lesson(self, kind, failure, key):
        return Round(None if kind == "none" else kind)


def evaluated(agent, ids, *overrides):
    config = made.config("eval.samples=2", *overrides)
    tasks = [Task(name, "env", {}, kind="hard" if name == "hangs" else "easy") for name in ids]
    with Collector(made.ALONE) as collector:
        return play(ACTOR, agent, collector, {"env": tasks}, config, {}), config


def probed(outcome, ids, *overrides):
    agent = Told(outcome)
    played, config = evaluated(agent, ids, *overrides)
    with Collector(made.ALONE) as collector:
        return probe(Taught(None, agent, Prompts(config.algorithm), config), collector, played).metrics


def test_a_fault_is_played_once_more_with_its_seed_and_then_counts_as_not_solved():
    outcomes = {"solved": [1], "failed": [0, 1], "blip": [FAULT, 1], "hangs": [FAULT, FAULT, 1]}
    agent = Told(lambda name, _, plays: outcomes[name][plays - 1])
    scores = summarise(*evaluated(agent, outcomes))
    assert [scores[f"eval/{key}"] for key in ("success", "reward", "pass@2")] == [0.5, 0.5, 0.5]
    assert (scores["eval/tasks"], scores["eval/errors"], scores["eval/hard/success"]) == (4, 2, 0)
    assert sorted(agent.plays.values()) == [1, 1, 1, 1, 2, 2, 2, 2]


def test_where_failure_costs_a_fault_costs_as_much():
    outcomes = {"solved": 1, "failed": -2, "hangs": FAULT}
    assert summarise(*evaluated(Told(lambda name, *_: outcomes[name]), outcomes))["eval/reward"] == approx(-1)


def test_an_outage_gives_no_score():
    with pytest.raises(RunError, match="step timed out"):
        summarise(*evaluated(Told(lambda *_: FAULT), "ab"))


def test_a_retry_of_the_probe_that_faults_twice_is_a_failure():
    def outcome(name, lesson, plays):
        if lesson == "feedback" and (name == "hangs" or plays == 1):
            return FAULT
        return int(lesson == "feedback")

    scores = probed(outcome, ["hangs", "blip"])
    assert (scores["probe/tasks"], scores["probe/feedback"], scores["probe/errors"]) == (2, 0.5, 4)  # next_turn's too
    assert scores["probe/yield/feedback"] > scores["probe/yield/plain"] == 0


def test_the_probe_does_not_say_that_nothing_failed_where_attempts_faulted():
    assert "ended in a fault" in probed(lambda name, *_: FAULT if name == "a" else 1, "abc")["probe/verdict"]


@pytest.mark.parametrize(
    ("outcome", "overrides", "advice"),
    [
        (lambda *_: 0, [], "Try SFT first"),
        (lambda name, *_: int(name == "a"), [], "Try SFT first"),  # each task is always or never solved
        (lambda name, lesson, _: int(name == "a" and lesson == "feedback"), [], "algorithm.reflection=feedback"),
        (lambda *_: 0, ["eval.temperature=0"], "Probe again with eval.temperature=null"),
    ],
)
def test_plain_rl_is_not_advised_where_no_two_attempts_at_a_task_differ(outcome, overrides, advice):
    said = probed(outcome, "abcdefgh", *overrides)["probe/advice"]
    assert advice in said
    assert "algorithm.name=rl" not in said


def test_plain_rl_is_advised_where_a_dense_reward_differs_though_nothing_succeeds():
    rewards = iter(number / 1000 for number in range(1000))
    assert "algorithm.name=rl" in probed(lambda *_: next(rewards), "ab")["probe/advice"]
