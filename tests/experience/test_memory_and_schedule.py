import collections

import pytest
from hypothesis import given
from hypothesis import strategies as st

import erl
from erl.collection.schedule import Schedule
from erl.config.schema import AlgorithmConfig
from erl.credit.leaks import holds_answer
from erl.experience.memory import open_memory
from erl.experience.prompts import Prompts
from erl.planning.preflight import read_for_training
from erl.types import Remembered
from tests import made
from tests.made import episode, reflection


def after(episodes, **settings):
    memory = open_memory(AlgorithmConfig(**settings))
    memory.update(episodes)
    return memory


def test_memory_is_the_best_successful_lesson_of_each_source():
    episodes = [
        episode(0, 1, thought=reflection("good")),
        episode(0, 2, thought=reflection("best", leaked=True)),
        episode(0, 1, thought=reflection("as good, but later")),
        episode(0, 0.9, thought=reflection("failed"), source="other"),
        episode(0, 1, thought=reflection("third"), source="third"),
    ]
    assert after(episodes).state() == {"env": "best", "third": "third"}
    assert after(episodes, leak_guard=True).recall(episodes[0].task) == "good"
    assert after(episodes, memory=False).recall(episodes[0].task) == ""


def test_a_memory_opened_from_its_state_recalls_the_same_and_reports_only_what_is_new():
    known, new = episode(0, 1, thought=reflection("known")), episode(0, 1, thought=reflection("new"), source="other")
    memory = open_memory(AlgorithmConfig(), after([known]).state())
    assert memory.recall(known.task) == "known"
    assert memory.update([known, new]) == [Remembered("other", "new")]


def test_yes_and_no_give_nothing_away():
    assert not holds_answer("Yes, no doubt.", ["yes", "No"])
    assert holds_answer("It was Beatles.", ["The Beatles"])


def test_every_task_comes_once_a_pass_in_a_new_order():
    schedule = Schedule({"a": range(10)}, {}, per_step=4, seed=0)
    drawn = [task for step in range(1, 6) for task in schedule.at(step)]
    assert sorted(drawn[:10]) == sorted(drawn[10:]) == list(range(10))
    assert drawn[:10] != drawn[10:]
    assert Schedule({"a": range(10)}, {}, per_step=4, seed=0).at(4) == drawn[12:16]
    assert Schedule({"a": range(10)}, {}, per_step=4, seed=1).at(1) != drawn[:4]


@given(weights=st.lists(st.floats(0.01, 10), min_size=1, max_size=4), per_step=st.integers(1, 7))
def test_a_mixture_follows_its_weights_and_fills_every_step(weights, per_step):
    named = dict(zip("abcd", weights, strict=False))
    schedule = Schedule({name: [name] for name in named}, named, per_step, seed=0)
    steps = [schedule.at(step) for step in range(1, 101)]
    assert {len(step) for step in steps} == {per_step}
    counts = collections.Counter(name for step in steps for name in step)
    assert all(abs(counts[name] - 100 * per_step * weight / sum(weights)) <= 2 for name, weight in named.items())


@pytest.mark.parametrize(
    ("algorithm", "templates", "reason"),
    [
        ("{}", "reflection: '{{ transcript }}'", "`reflection`"),
        ("{memory: 'mine.py:Mine'}", "reflection: '{{ transcript }}'", "`reflection`"),
        ("{reflect_in: attempt}", "follow_up: Why?", "`follow_up`"),
        ("{memory: bank, retries: 2}", "lesson: '{{ system }}'", "`lesson`"),
        ("{memory: 'mine.py:Mine', reflection: feedback}", "{}", "only a reflector"),
        ("{memory: 'mine.py:Mine', name: rl}", "{}", "only a reflector"),
        ("{}", "reflection: '{{ transcript }} {{ memory }}'", None),
        ("{}", "follow_up: Why?", None),
        ("{memory: false}", "reflection: '{{ transcript }}'", None),
        ("{memory: bank, retries: 2}", "reflection: '{{ transcript }}'", None),
        ("{lessons_only: true}", "reflection: '{{ transcript }}'", None),
        ("{reflection: feedback}", "reflection: '{{ transcript }}'", None),
    ],
)
def test_a_memory_that_is_filled_and_never_shown_is_told_of(algorithm, templates, reason, tmp_path):
    (tmp_path / "mine.yaml").write_text(templates)
    config = made.config(f"algorithm={algorithm}", f"algorithm.prompts={tmp_path}/mine.yaml")
    warning = Prompts(config.algorithm).why_memory_is_unseen()
    assert reason in warning if reason else warning is None


def test_that_is_said_before_training(settings_for, caplog):
    read_for_training(erl.load_config(None, settings_for("algorithm={prompts: bare, memory: true}")))
    assert "algorithm.memory is filled" in caplog.text
