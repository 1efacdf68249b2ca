"""`train.task_order=adaptive`. tests/training/test_guard.py has it on two ranks."""

import json
from collections import Counter
from dataclasses import replace

import pytest

import erl
from erl.collection.schedule import AdaptiveSchedule, Schedule, period_of, streak_after
from erl.runs.checkpoints import Checkpoints
from erl.runs.history import episode_steps, read_episodes
from erl.types import Attempt, Task
from tests import made, needs, tiny

ADAPTIVE = [
    f"env.name={needs.ROOT}/tests/echo.py:Gift",
    "env.options.dense=true",
    "algorithm={name: rl, kl: 0}",
    "train={task_order: adaptive, steps: 6}",
]


def tasks(source, count):
    return [Task(str(number), source, {}) for number in range(count)]


def group(firsts, retry=None):
    return [made.episode(first, None if first else retry) for first in firsts]


def drawn(schedule, steps, outcome):
    found = []
    for step in steps:
        for task in schedule.at(step):
            schedule.observe([replace(episode, task=task) for episode in outcome(task)])
            found.append(task)
        schedule.keep_only(())
    return found


def mostly_easy(task):
    return group([1, 1, 1, int(task.id) % 10 > 0])


@pytest.mark.parametrize(
    ("before", "episodes", "after"),
    [
        (4, group([1, 1]), 6),
        (-9, group([1, 1]), 2),
        (4, group([0, 0]), -2),
        (-9, group([0, 0], retry=0), -11),
        (-9, group([0, 0], retry=1), 0),
        (-9, group([0, 0.5]), 0),
        (4, group([1, 0]), 0),
        (4, group([1, 2]), 0),
    ],
)
def test_any_signal_ends_a_streak(before, episodes, after):
    assert streak_after(before, episodes) == after


def test_periods():
    assert [period_of(streak) for streak in (-999, -16, -15, 0, 1, 4, 999)] == [4, 2, 1, 1, 2, 8, 32]


@pytest.mark.parametrize("firsts", [[0, 1], [Attempt.fault("down")] * 16])
def test_with_signal_or_faults_everywhere_it_is_the_shuffled_order(firsts):
    shuffled, adaptive = (kind({"a": tasks("a", 7)}, {}, 3, 0) for kind in (Schedule, AdaptiveSchedule))
    expected = [task for step in range(1, 20) for task in shuffled.at(step)]
    assert drawn(adaptive, range(1, 20), lambda _: group(firsts)) == expected


def test_won_tasks_are_drawn_seldom_but_again_and_a_mixture_keeps_its_shares():
    schedule = AdaptiveSchedule({"a": tasks("a", 50), "b": tasks("b", 1)}, {"a": 3, "b": 1}, 8, 0)
    late = drawn(schedule, range(1, 201), lambda task: mostly_easy(task) if task.source == "a" else group([1]))[800:]
    assert Counter(task.source for task in late) == {"a": 600, "b": 200}
    assert sum(int(task.id) % 10 == 0 for task in late if task.source == "a") > 0.7 * 600
    assert len({task.id for task in late if task.source == "a"}) == 50


def test_a_lost_task_is_kept_while_a_retry_wins_it():
    outcomes = [group([0, 1]), group([0, 0], retry=1), group([0, 0], retry=0)]
    schedule = AdaptiveSchedule({"a": tasks("a", 3)}, {}, 1, 0)
    counts = Counter(task.id for task in drawn(schedule, range(1, 400), lambda task: outcomes[int(task.id)]))
    assert counts["1"] >= counts["0"] - 1 > 3 * counts["2"] > 0


def test_a_step_that_has_begun_keeps_its_tasks_unless_a_branch_has_others():
    first, second, branch = (AdaptiveSchedule({"a": tasks("a", count)}, {}, 4, 0) for count in (30, 30, 2))
    drawn(first, range(1, 20), mostly_easy)
    begun = first.at(20)
    for schedule in (second, branch):
        schedule.restore(json.loads(json.dumps(first.state())))
    assert second.at(20) == begun
    assert drawn(second, range(21, 40), mostly_easy) == drawn(first, range(21, 40), mostly_easy)
    assert {task.id for task in branch.at(20)} <= {"0", "1"}


def test_a_run_leaves_out_won_tasks_and_resumes_bit_for_bit(settings_for):
    def train(*more, run):
        return erl.train(erl.load_config(None, settings_for(*ADAPTIVE, *more, run=run)))

    whole = train(run="whole")
    train("train.steps=3", run="resumed")
    assert tiny.outcome(train(run="resumed")) == tiny.outcome(whole)
    assert Checkpoints(whole).latest().feed["order"]["skipped"]["Gift"] > 9


def test_a_stale_run_resumes_with_the_tasks_that_it_had_begun(settings_for, tmp_path):
    (tmp_path / "end.py").write_text("def after_four(finished):\n    return finished.step == 4\n")
    settings = settings_for(*ADAPTIVE, "rollout.max_staleness=1", f"run.callbacks=[{tmp_path}/end.py:after_four]")
    run = erl.train(erl.load_config(None, settings))
    feed = Checkpoints(run).latest().feed
    begun = [feed["order"]["drawn"][str(step)][slot][1] for step, slot in feed["untrained"]]
    erl.train(erl.load_config(None, [*settings, "rollout.max_staleness=0"]))
    assert (len(begun), episode_steps(run)[-1]) == (4, 6)
    assert [episode["task"] for episode in read_episodes(run, 5) if episode["member"] == 0] == begun
