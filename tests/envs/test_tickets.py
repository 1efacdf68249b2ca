import pytest

import erl
from erl.envs.catalog import load_sources
from erl.envs.tickets import queue_named
from tests import needs

QUEUES = ["card arrival", "card not working", "virtual card not working", "exchange rate"]


def source(*settings, seed=0):
    return load_sources(erl.load_config(None, ["env.name=tickets", *settings]).env, seed)["tickets"]


@pytest.mark.parametrize(
    ("reply", "queue"),
    [
        ('This message belongs in the queue "Card_Arrival".', "card arrival"),
        ("virtual card not working", "virtual card not working"),
        ("discard arrivals", None),
        ("exchange rate or card arrival", None),
        ("card not working, virtual card not working", None),
        ("exchange rate exchange rate", "exchange rate"),
    ],
)
def test_a_reply_names_one_queue_in_whole_words(reply, queue):
    assert queue_named(reply, QUEUES) == queue


def test_a_miss_is_told_the_right_queue_and_repeating_that_wins():
    tickets = source("env.options.generated=true")
    env, task = tickets.suite.make(), tickets.train[0].data
    start = env.reset(task)
    assert task["queue"] not in start.system + start.observation
    miss = env.step("billing")
    assert (miss.reward, env.step(miss.feedback).reward, env.step(*env.expert()).reward) == (0, 1, 1)


def test_generated_evaluation_has_new_sentences_and_the_seed_names_the_queues():
    one, other = (source("env.options.generated=true", seed=seed) for seed in (0, 1))
    assert not {task.data["message"] for task in one.train} & {task.data["message"] for task in one.eval}
    printers = [
        {task.data["queue"] for task in each.train + each.eval if "printer" in task.data["message"]}
        for each in (one, other)
    ]
    assert [len(queues) for queues in printers] == [1, 1]
    assert printers[0] != printers[1]


@needs.data
def test_banking77_has_77_queues_which_the_prompt_can_list():
    files = [f"env.{split}={needs.DATA}/banking77/{name}.csv" for split, name in (("train", "train"), ("eval", "test"))]
    tickets = source(*files, "env.options.list_queues=true")
    assert (len(tickets.train), len(tickets.eval)) == (10003, 3080)
    assert tickets.suite.make().reset(tickets.train[0].data).system.count(",") == 76


def test_queues_that_only_a_sign_tells_apart_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nGood,1\nFine,1\nPoor,-1\n")
    with pytest.raises(erl.InputError, match=r"line 4: .* '-1' from '1'"):
        source(f"env.train={tmp_path}/a.csv")


def test_without_data_the_download_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("ERL_CACHE", str(tmp_path))
    with pytest.raises(erl.InputError, match="erl-data download banking77"):
        source()
