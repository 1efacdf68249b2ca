import pytest

import erl
from erl.errors import InputError
from tests.envs.playing import load, play, write_lines

CODE = """
def length(reply, task):
    missing = int(task["letters"]) - len(reply)
    return missing == 0, f"{missing} letters short."

def plain(reply, task):
    return 0.5

def forgetful(reply, task): ...

def lonely(reply): ...
"""


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "rewards.py").write_text(CODE)
    return lambda row, **options: load(name="table", train=write_lines(tmp_path / "a.jsonl", [row]), options=options)


@pytest.mark.parametrize(
    ("reward", "gold", "reply", "earned"),
    [
        ("exact", "Paris", " paris.\n", 1),
        ("exact", "Paris", "It is in France.\nAnswer: **Paris**", 1),
        ("exact", "Paris", "Paris or Rome", 0),
        ("exact", "-1.5", "15", 0),
        ("exact", "A", "", 0),
        ("exact", "search engine", "search engine", 1),
        ("f1", "October 1922", "answer: 1922", 2 / 3),
        ("number", "6 x 180 = 1080\n#### 1,080", "6 times 180 makes $1,080.00.", 1),
        ("number", 0.5, "\\boxed{.50}", 1),
        ("number", -3, "answer: 3", 0),
        ("number", -3, "2-5 is -3", 1),
        ("number", 4, "four", 0),
    ],
)
def test_built_in_rewards(table, reward, gold, reply, earned):
    source = table({"question": "?", "answer": gold}, reward=reward)
    start, step = play(source, reply)
    assert (step.reward, step.done) == (pytest.approx(earned), True)
    assert start.gold[0] not in step.feedback.split()
    env = source.suite.make()
    env.reset(source.train[0].data)
    assert env.step(env.expert()[0]).reward == 1


def test_a_users_function_reads_any_column_and_gives_feedback(table):
    source = table({"prompt": "A word?", "letters": 4}, reward="rewards.py:length")
    miss, hit = play(source, "ab")[1], play(source, "abcd")[1]
    assert (miss.reward, miss.feedback, hit.reward) == (0, "2 letters short.", 1)
    assert play(table({"prompt": "?"}, reward="rewards.py:plain"), "x")[1].reward == 0.5


def test_the_path_of_a_function_means_the_same_from_another_folder(table, tmp_path):
    config = erl.load_config(None, ["env.name=table", "env.options.reward=rewards.py:plain"])
    assert config.env.options["reward"] == f"{tmp_path}/rewards.py:plain"


def test_a_chat_prompt_gives_the_system_prompt_and_the_observation(table):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2+2?"}]
    assert play(table({"prompt": chat, "reward_model": {"ground_truth": "4"}})) == [
        erl.Start("Be brief.", "2+2?", ("4",))
    ]


@pytest.mark.parametrize(
    ("row", "reward", "message"),
    [
        ({"prompt": "?"}, "exact", "line 1: no value for answer"),
        ({"text": "?", "answer": 1}, "exact", "line 1: no value for prompt"),
        ({"prompt": "?", "answer": "1,5"}, "number", "line 1: the answer '1,5' is not a number"),
        ({"prompt": [{"role": "assistant", "content": "x"}], "answer": 1}, "exact", "one user message"),
        ({"prompt": "?"}, "exakt", "Did you mean exact"),
        ({"prompt": "?"}, "rewards.py:lonely", "two arguments"),
        ({"prompt": "?"}, "rewards.py:forgetful", "must return a number"),
    ],
)
def test_bad_rows_and_functions_are_refused(table, row, reward, message):
    with pytest.raises(InputError, match=message):
        play(table(row, reward=reward), "x")
