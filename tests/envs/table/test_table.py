import pytest

import erl
from erl.config.changes import changed_keys
from erl.errors import InputError
from tests import needs
from tests.envs.playing import load, play, write_lines

CODE = """
import asyncio
import erl

loops = set()

def length(reply, task):
    missing = int(task["letters"]) - len(reply)
    return missing == 0, f"{missing} letters short."

def plain(reply, task):
    return 0.5

def forgetful(reply, task): ...

def lonely(reply): ...

def tidy(reply, task):
    return reply.startswith("answer:"), "Begin with the label."

def stepping(reply, task):
    return erl.Step(reward=0.3, success=True, feedback="Near enough.", metrics={"letters": len(reply)})

def careless(reply, task):
    return erl.Step(reward="high")

async def waiting(reply, task):
    await asyncio.sleep(0)
    loops.add(asyncio.get_running_loop())
    return len(loops)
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
        (
            {"prompt": [{"role": "robot"}, {"role": "user", "content": "x"}], "answer": 1},
            "exact",
            "line 1: the earlier",
        ),
        ({"prompt": "?"}, "rewards.py:careless", "env.options.reward must return a number as its reward"),
        ({"prompt": "<image>?", "answer": 1, "images": [{"path": "a"}]}, "exact", "line 1: `images` cannot be shown"),
        ({"prompt": "?", "answer": 1, "Image": "a/1.PNG"}, "exact", "line 1: `image` cannot be shown"),
        ({"prompt": "?"}, "exakt", "Did you mean exact"),
        ({"prompt": "?"}, "rewards.py:lonely", "two arguments"),
        ({"prompt": "?"}, "rewards.py:forgetful", "must return a number"),
    ],
)
def test_bad_rows_and_functions_are_refused(table, row, reward, message):
    with pytest.raises(InputError, match=message):
        play(table(row, reward=reward), "x")


def test_earlier_turns_are_shown_and_tell_tasks_apart(table):
    turns = [
        {"role": "user", "content": [{"type": "text", "text": "I am Ada."}]},
        {"role": "assistant", "content": "Hi."},
    ]
    question = {"role": "user", "content": "Who am I?"}
    source = table({"messages": [*turns, question], "answer": "Ada"}, system="Be brief.")
    (start,) = play(source)
    assert (start.system, start.observation) == ("Be brief.", "Who am I?")
    assert start.messages == ({"role": "user", "content": "I am Ada."}, turns[1])
    assert source.fingerprint != table({"messages": [question], "answer": "Ada"}).fingerprint


def test_results_among_the_earlier_turns_are_put_in_the_order_of_their_calls(table):
    ask = {"role": "user", "content": "?"}
    calls = {"role": "assistant", "tool_calls": [{"id": key, "name": "look", "arguments": {}} for key in "ab"]}
    results = [{"role": "tool", "tool_call_id": key, "content": key} for key in "ba"]
    (start,) = play(table({"messages": [ask, calls, *results, ask], "answer": 1}))
    assert [message["content"] for message in start.messages[2:]] == ["a", "b"]


def test_a_run_may_name_its_encoding_when_it_resumes(tmp_path):
    (tmp_path / "a.csv").write_bytes("prompt,answer\nTown?,Tromsø\n".encode("cp1252"))
    settings = {"name": "table", "train": str(tmp_path / "a.csv")}
    with pytest.raises(InputError, match=r"env\.encoding"):
        load(**settings)
    assert load(**settings, encoding="cp1252").train[0].data["answers"] == ["Tromsø"]
    before = erl.load_config(None, ["env.name=table"])
    after = erl.load_config(None, ["env.name=table", "env.encoding=cp1252", "sft.encoding=cp1250"])
    assert not changed_keys(before, after)


def test_a_function_may_return_a_step(table):
    step = play(table({"prompt": "?"}, reward="rewards.py:stepping"), "four")[1]
    assert step == erl.Step("Near enough.", 0.3, True, True, "Near enough.", {"letters": 4})


def test_an_async_function_runs_on_one_lasting_loop(table):
    source = table({"prompt": "?"}, reward="rewards.py:waiting")
    assert [play(source, "x")[1].reward for _ in range(2)] == [1, 1]


@pytest.mark.parametrize(
    ("correct", "tidy", "reply", "reward", "success"),
    [
        ({"weight": 0.8}, {"weight": 0.2}, "answer: 4", 1.0, True),
        ({"weight": 0.8}, {"weight": 0.2}, "answer: 5", 0.2, False),
        ({"weight": 0.8}, {"weight": 0.2}, "4", 0.8, False),
        ({"weight": 0.8}, {"weight": 0.2, "required": False}, "4", 0.8, True),
        ({"weight": 2}, {"weight": 1}, "answer: 5", 1.0, False),
        ({"weight": 0.5}, {"weight": -0.1}, "4", 0.5, True),
    ],
)
def test_rewards_add_up_and_success_needs_each_required_one(table, correct, tidy, reply, reward, success):
    rewards = {"correct": {"function": "number", **correct}, "tidy": {"function": "rewards.py:tidy", **tidy}}
    step = play(table({"prompt": "2+2?", "answer": 4}, rewards=rewards), reply)[1]
    assert (step.reward, step.success) == (pytest.approx(reward), success)
    assert step.metrics == {"correct": "4" in reply, "tidy": "answer" in reply}
    assert step.feedback.endswith("\ntidy: Begin with the label.")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": "f1", "rewards": {"a": {"function": "f1"}}}, "both reward and rewards"),
        ({"rewards": {"a": {"weight": 1}}}, "Set env.options.rewards.a.function"),
        ({"rewards": {"a": {"function": "numbr"}}}, "rewards.a.function: no reward"),
        ({"rewards": {"a": {"function": "f1", "weight": 0}}}, "no reward decides success"),
        ({"rewards": {"a b": {"function": "f1"}}}, "must be letters"),
        ({"rewards": {"a": {"function": "f1", "criteria": "x"}}}, "judge` only"),
        ({"judge": {"url": "http://localhost/v1"}}, "no reward uses it"),
    ],
)
def test_bad_rewards_are_refused(table, options, message):
    with pytest.raises(InputError, match=message):
        table({"prompt": "?", "answer": 1}, **options)


def test_a_worked_solution_is_demonstrated_whole_and_its_result_is_guarded(table):
    worked = "3*4=12 pens.\n#### 12"
    source = table({"question": "?", "answer": worked})
    env = source.suite.make()
    assert env.reset(source.train[0].data).gold == (worked, "12")
    assert env.expert() == [worked]


@needs.package("math_verify")
def test_math_runs_where_its_time_limits_work(table):
    start, step = play(table({"problem": "?", "answer": r"\frac{\sqrt{2}}{2}"}, reward="math"), r"\boxed{2^{-1/2}}")
    assert "\\boxed{}" in start.system
    assert step.reward == 1
