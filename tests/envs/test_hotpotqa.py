import asyncio
import csv
import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import erl
from erl.envs.catalog import load_sources
from erl.envs.replies import CutOff
from erl.envs.runtime.checks import EnvFault
from erl.envs.runtime.pool import EnvPool, play_expert
from erl.errors import InputError
from tests import needs
from tests.envs.playing import load, play, serving, write_lines

ROW = {
    "_id": "q1",
    "question": "Which river runs through the birthplace of Mira Vale?",
    "answer": "Upper Tamsin",
    "type": "bridge",
    "supporting_facts": [["Orlo", 0], ["Mira Vale", 0]],
    "context": [
        ["Mira Vale", ["Mira Vale is a painter.", " She was born in Orlo."]],
        ["Orlo", ["Orlo lies on the Upper Tamsin."]],
    ],
}
OTHER = {"question": "What is a quince?", "answer": "fruit", "context": [["Quince", ["A quince is a fruit."]]]}
DATA = needs.DATA / "hotpotqa"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ERL_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def source(tmp_path):
    return load(name="hotpotqa", train=write_lines(tmp_path / "train.jsonl", [ROW]), max_turns=3)


def test_two_searches_and_the_answer_win(source):
    start, first, second, last = play(source, "search: painter", "search: orlo", "answer: the upper Tamsin.")
    assert start.gold == ("Upper Tamsin",)
    assert first.observation == "[1] Mira Vale: Mira Vale is a painter. She was born in Orlo."
    assert second.observation.startswith("[1] Orlo: ")
    assert second.observation.endswith("answer now.")
    assert (first.done, last.done, last.reward, last.success) == (False, True, 1, True)


def test_a_partial_answer_earns_its_f1_and_is_no_success(source):
    step = play(source, "answer: Tamsin")[1]
    assert (step.reward, step.success) == (pytest.approx(2 / 3), False)


@pytest.mark.parametrize("reply", ["answer: Tamsin", "answer: Nile", "search: river", "hm"])
def test_feedback_holds_neither_the_answer_nor_a_gold_title(source, reply):
    start, step = play(source, reply)
    assert step.feedback
    assert not [
        word for word in ("Upper", "Tamsin", "Orlo") if word in step.feedback + start.system + start.observation
    ]


def test_bare_text_is_the_answer_on_the_last_turn_only(source):
    assert [step.reward for step in play(source, *["Upper Tamsin"] * 3)[1:]] == [0, 0, 1]


def test_any_text_is_one_turn(source):
    pieces = st.sampled_from(
        ["search:", "<answer>", '{"name":', '{"query":', '"', "}", "\ud800", "\0", "\n", "orlo", "["]
    )

    @settings(derandomize=True, max_examples=200, deadline=None, database=None)
    @given(st.lists(pieces | st.text(max_size=4), max_size=8).map("".join))
    def check(reply):
        env = source.suite.make()
        env.reset(source.train[0].data)
        step = env.step(reply)
        assert step.observation.encode()
        assert step.reward == 0

    check()


def test_the_expert_starts_from_the_article_that_the_question_names(source):
    env = source.suite.make()
    env.reset(source.train[0].data)
    assert env.expert() == ["search: Mira Vale", "search: Orlo", "answer: Upper Tamsin"]


def test_the_pool_holds_both_splits_even_when_one_is_loaded(tmp_path):
    files = {
        "env.train": write_lines(tmp_path / "a.jsonl", [ROW]),
        "env.eval": write_lines(tmp_path / "b.jsonl", [OTHER]),
    }
    source = load_sources(erl.load_config("hotpotqa", files).env, 0, evaluation=False)["hotpotqa"]
    assert "[1] Quince" in play(source, "search: quince")[1].observation


def test_a_prepared_suite_can_be_sent_to_a_worker(source):
    source.suite.prepare(source.train)
    assert pickle.loads(pickle.dumps(source.suite)).search().find("painter", 1)[0].title == "Mira Vale"


def test_csv_and_flashrag_rows_give_the_official_rows_result(tmp_path, source):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in ROW.values()]
        csv.writer(file, delimiter=";").writerows([ROW, cells])
    titles, sentences = zip(*ROW["context"], strict=True)
    metadata = {
        "type": "bridge",
        "supporting_facts": {"title": ["Orlo", "Mira Vale"]},
        "context": {"title": titles, "sentences": sentences},
    }
    flashrag = {"id": "q1", "question": ROW["question"], "golden_answers": [ROW["answer"]], "metadata": metadata}
    for path in (tmp_path / "a.csv", write_lines(tmp_path / "b.jsonl", [flashrag])):
        other = load(name="hotpotqa", train=path, max_turns=3)
        assert other.train == source.train
        assert play(other, "search: orlo") == play(source, "search: orlo")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answer": None}, "no value for answer"),
        ({"question": ["x"]}, "the question must be text"),
        ({"context": [["title only"]]}, "context must be"),
        ({"supporting_facts": 3}, "supporting_facts must be"),
    ],
)
def test_a_bad_row_is_named(tmp_path, change, message):
    with pytest.raises(InputError, match=f"a.jsonl, line 2: {message}"):
        load(name="hotpotqa", train=write_lines(tmp_path / "a.jsonl", [OTHER, ROW | change]))


def test_repeated_ids_are_told_apart(tmp_path):
    tasks = load(name="hotpotqa", train=write_lines(tmp_path / "a.jsonl", [ROW, OTHER | {"_id": "q1"}])).train
    assert [task.id for task in tasks] == ["q1", "q1#1"]


def test_without_files_the_download_is_named_and_with_one_it_is_not_needed(source):
    assert source.eval == []
    with pytest.raises(InputError, match="erl-data download hotpotqa"):
        load(name="hotpotqa")


@needs.data
@pytest.mark.parametrize(
    ("name", "count"), [("train.json", 600), ("layouts/official_rows.jsonl", 30), ("layouts/hf_columns.jsonl", 30)]
)
def test_on_real_data_the_expert_wins_and_its_searches_find_the_gold_articles(name, count):
    source = load(name="hotpotqa", train=DATA / name)
    found = []
    for task in source.train:
        env = source.suite.make()
        env.reset(task.data)
        steps = [env.step(reply) for reply in env.expert()]
        assert steps[-1].success
        seen = "\n".join(step.observation for step in steps)
        found += [f"] {title}: " in seen for title in task.data["supporting_facts"]]
    assert len(source.train) == count
    assert sum(found) > 0.95 * len(found)


@needs.data
def test_questions_without_paragraphs_load_with_a_warning(tmp_path, caplog):
    (tmp_path / "questions.parquet").symlink_to(DATA / "layouts" / "questions_only.parquet")
    source = load(name="hotpotqa", train=tmp_path / "questions.parquet")
    assert "1024 of the 1024 questions" in caplog.text
    _, search, answer = play(source, "search: Ed Wood", "Yes")
    assert (search.observation, answer.reward) == ("Nothing was found. Try other words.", 1)


def with_tools(tmp_path, **options):
    train = write_lines(tmp_path / "train.jsonl", [ROW])
    return load(name="hotpotqa", train=train, options={"actions": "tools", **options})


def expert_attempt(source):
    return asyncio.run(play_expert(EnvPool({source.suite.name: source.suite}), source.train[0]))


def test_with_tools_the_expert_searches_by_tool_call_and_finds_what_a_line_of_text_finds(source, tmp_path):
    by_text = expert_attempt(source)
    by_call = expert_attempt(with_tools(tmp_path))
    assert (by_text.start.tools, by_call.start.tools[0]["function"]["name"]) == ((), "search")
    assert [len(reply.tool_calls) for reply, _ in by_call.turns] == [1, 1, 0]
    assert by_call.turns[0][1].observation == by_text.turns[0][1].observation
    assert by_call.success


@pytest.mark.parametrize(
    ("reply", "done", "reward"),
    [("Upper Tamsin", True, 1), ("search: Orlo", False, 0), (CutOff("Upper Tamsin, or"), False, 0), ("", False, 0)],
)
def test_with_tools_a_finished_reply_with_no_call_is_the_answer(tmp_path, reply, done, reward):
    step = play(with_tools(tmp_path), reply)[1]
    assert (step.done, step.reward) == (done, reward)


def test_a_failed_search_is_a_fault_and_not_a_tools_result(tmp_path):
    def answer(path, body):
        return (200, b'{"result": [[]]}') if b"France" in body else (500, b"")

    with serving(answer) as url, pytest.raises(EnvFault, match="status 500"):
        expert_attempt(with_tools(tmp_path, url=url, retries=0))


@pytest.mark.parametrize("actions", ["text", "tools"])
def test_the_system_prompt_can_be_replaced(tmp_path, actions):
    assert play(with_tools(tmp_path, actions=actions, system="Find {it}."))[0].system == "Find {it}."
