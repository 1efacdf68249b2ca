import contextlib
import json
import sqlite3

import pytest

import erl
from erl.cli.data import main as erl_data
from erl.envs.catalog import load_sources, open_suites
from erl.envs.replies import CutOff
from erl.envs.runtime.checks import EnvFault
from erl.envs.sql.grading import query_in
from erl.errors import InputError
from erl.tasks.downloads import GEOQUERY
from tests import needs
from tests.envs.playing import serving

SCHEMA = """
CREATE TABLE city(name TEXT, state TEXT, people INT, area REAL);
INSERT INTO city VALUES ('Austin', 'texas', 900, 0.1), ('Waco', 'texas', 100, 0.2), ('Reno', 'nevada', 100, 0.3);
CREATE TABLE river(name TEXT, traverse TEXT, "length km" INT);
INSERT INTO river VALUES ('red', 'texas', 2000), ('red', 'new mexico', 2000);
"""
NAMES = "SELECT name FROM city"
COUNTING = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "


@pytest.fixture(autouse=True)
def database(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ERL_CACHE", str(tmp_path / "cache"))
    path = tmp_path / "us #1?.db"
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(SCHEMA)
    return path


def env_config(*golds, **options):
    with open("tasks.jsonl", "w") as file:
        file.writelines(json.dumps({"Question": f"Which {n}?", "SQL": gold}) + "\n" for n, gold in enumerate(golds))
    options = {"database": "us #1?.db"} | options
    return erl.load_config(None, {"env.name": "sql", "env.train": "tasks.jsonl", "env.options": options}).env


def started(gold=NAMES, question="Which?", **options):
    env = open_suites(env_config(gold, **options), 0)["sql"].make()
    return env, env.reset({"question": question, "query": gold})


def answer(reply, gold=NAMES, question="Which?", **options):
    return started(gold, question, **options)[0].step(reply)


@pytest.mark.parametrize(
    ("reply", "gold", "reward"),
    [
        (f"{NAMES} ORDER BY name DESC", NAMES, 1),
        (NAMES, f"{NAMES} ORDER BY name", 0),
        (f"{NAMES} ORDER BY 1", f"{NAMES} order\nby name", 1),
        (f"{NAMES} ORDER BY 1 DESC", f"{NAMES} WHERE name IN ({NAMES} ORDER BY 1) AND name != 'order by'", 1),
        (f"{NAMES} LIMIT 2", NAMES, 0),
        (f"{NAMES} UNION SELECT name FROM river", NAMES, 0),
        ("SELECT DISTINCT state FROM city", "SELECT state FROM city", 0),
        ("SELECT name, state FROM city", NAMES, 0),
        ("SELECT max(people), min(people) FROM city", "SELECT min(people), max(people) FROM city", 0),
        ("SELECT people * 1.0 AS other FROM city", "SELECT people FROM city", 1),
        ("SELECT CAST(people AS TEXT) FROM city", "SELECT people FROM city", 0),
        ("SELECT upper(name) FROM city", NAMES, 0),
        ("SELECT max(area) * 2 FROM city", "SELECT 0.1 + 0.2 + max(area) FROM city", 1),
        ("SELECT area + 1e-9 FROM city", "SELECT area FROM city", 0),
        ("SELECT 1e15 + 1 + people FROM city", "SELECT 1e15 + people FROM city", 0),
        ("SELECT nullif(people, 100) FROM city ORDER BY 1", "SELECT nullif(people, 100) FROM city", 1),
        ("SELECT 3", "SELECT count(*) FROM city", 0),
        ("SELECT count(*) FROM CITY", "SELECT count(name) FROM city", 1),
        ("SELECT name FROM city, json_each('[1]')", NAMES, 1),
        (f"{NAMES} WHERE 0", f"{NAMES} WHERE people > 1000", 0),
    ],
)
def test_rows_are_compared(reply, gold, reward):
    assert answer(reply, gold).reward == reward


def test_distinct_forgives_repeats_and_nothing_else():
    gold = "SELECT state FROM city"
    assert answer("SELECT DISTINCT state FROM city", gold, distinct=True).reward == 1
    assert answer(f"{gold} WHERE people > 100", gold, distinct=True).reward == 0


@pytest.mark.parametrize(
    ("reply", "query"),
    [
        ("```sql\nSELECT 1\n```\nOr better:\n```\nSELECT 2\n```\nIt gives:\n```\n2\n```", "SELECT 2"),
        ("<think>SELECT 1;</think>We select it so: select ';' from t; That's all; bye.", "select ';' from t;"),
        ("Use `SELECT 1` here.", "SELECT 1"),
        ("<sql>SELECT 1</sql>", "SELECT 1"),
        ("With pleasure.\nwith a(b) as (SELECT 1) SELECT b FROM a", "with a(b) as (SELECT 1) SELECT b FROM a"),
        ("INSERT INTO t SELECT 1", "INSERT INTO t SELECT 1"),
        (CutOff("```sql\nSELECT 1; -- this"), "SELECT 1;"),
        (CutOff("SELECT a FROM t WHERE b > 1"), None),
        (CutOff("SELECT a\n\nFROM t\n\nWhere b\n\nThis query; it"), "SELECT a\n\nFROM t\n\nWhere b"),
        ("Austin", None),
    ],
)
def test_the_query_is_found_in_a_reply(reply, query):
    assert query_in(reply) == query


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ("DELETE FROM city", "only read"),
        ("WITH a AS (SELECT 1) UPDATE city SET people = 0 RETURNING name", "only read"),
        ("CREATE TEMP TABLE a AS SELECT name FROM city", "only read"),
        ("ATTACH 'other.db' AS other", "only read"),
        ("VACUUM INTO 'other.db'", "only read"),
        ("PRAGMA journal_mode = WAL", "only read"),
        ("SELECT * FROM pragma_database_list", "failed"),
        ("SELECT load_extension('other')", "not authorized"),
        (f"{NAMES}; DROP TABLE city", "one statement"),
        (f"{NAMES} WHERE name = '\0'", "null character"),
        (f"{NAMES} WHERE name = '\ud800'", "failed"),
        (f"{COUNTING} SELECT i FROM n", "more than 50 rows"),
        ("SELECT randomblob(2000000)", "too big"),
        (f"{COUNTING} SELECT zeroblob(999999) FROM n", "too much memory"),
        (f"{COUNTING} SELECT zeroblob(900000) FROM n ORDER BY -i", "too much memory"),
    ],
)
def test_a_query_only_reads_and_is_bounded(database, query, said):
    before = database.read_bytes()
    step = answer(query, max_rows=50, seconds=20)
    assert (step.reward, step.done) == (0, True)
    assert said in step.feedback
    assert database.read_bytes() == before
    assert {path.name for path in database.parent.iterdir()} == {database.name, "tasks.jsonl"}


def test_an_endless_query_is_stopped():
    assert "more than 0.05 seconds" in answer(f"{COUNTING} SELECT max(i) FROM n", seconds=0.05).feedback


ADVICE = [
    ("SELECT name FROM river WHERE river.state = 'texas'", "Use traverse = 'texas'."),
    ("SELECT peoples FROM city WHERE state = 'texas'", "The nearest column is city.people."),
    ("SELECT name FROM rivers", 'The nearest table is river(name, traverse, "length km").'),
    ("SELECT name FROM city WHERE state = 'Texas'", "Use state = 'texas'."),
    ("SELECT name FROM city WHERE state = 'new mexico'", "'new mexico' is in river.traverse."),
    ("SELECT name FROM city WHERE state = 'tx'", "No column holds 'tx'."),
    ("SELECT name FROM river WHERE traverse = 'tx'", "traverse has values such as 'texas' and 'new mexico'."),
    ("SELECT area FROM city", "wrong: 0.1; 0.2; 0.3.\n\"big\": over 500\n'texas' is in city.state."),
]


@pytest.mark.parametrize(("query", "said"), ADVICE)
def test_feedback_comes_from_the_database_and_is_the_same_whatever_the_gold_query(query, said):
    golds = [f"{NAMES} WHERE people > 500", "SELECT traverse, 1 FROM river ORDER BY 1", "SELECT count(*) FROM city"]
    options = {"glossary": {"big": "over 500", "wet": "has a river"}, "glossary_in_prompt": True}
    heard = set()
    for gold in golds:
        env, start = started(gold, "What is big in Texas?", **options)
        step = env.step(query)
        heard.add((start.system, start.observation, step.observation, step.feedback))
    assert len(heard) == 1
    assert said in step.feedback
    assert "wet" not in step.feedback


def feedback_on(query, question, **options):
    return started(question=question, **options)[0].step(query).feedback


def test_an_unknown_column_is_answered_by_the_one_that_holds_its_values(database):
    assert "in place of" not in feedback_on("SELECT state FROM river", "Where?")
    with contextlib.closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("INSERT INTO city VALUES ('Taos', 'new mexico', 5, 0.1)")
    assert feedback_on("SELECT state FROM river", "Where?").endswith("Use traverse in place of state.")
    assert "in place of" not in feedback_on("SELECT people FROM river", "Where?")


def test_a_value_that_the_question_labels_with_a_table_is_looked_for_there():
    assert feedback_on("SELECT area FROM city", "How long is the Red River?").endswith("Use river.name = 'red'.")
    assert "Use" not in feedback_on("SELECT traverse FROM river WHERE name = 'red'", "How long is the Red River?")


@pytest.mark.parametrize(("question", "uses"), [("Big cities?", True), ("A big city?", True), ("A big river?", False)])
def test_a_term_of_the_glossary_is_known_in_its_plural(question, uses):
    assert ("over 500" in feedback_on("SELECT area FROM city", question, glossary={"big city": "over 500"})) == uses


def test_the_glossary_and_a_second_try_are_given_only_when_asked_for():
    env, start = started(glossary={"big": "over 500"})
    assert "city(name, state, people, area)" in start.system
    assert "over 500" not in start.system
    assert env.step("No idea.").done
    env, start = started(glossary={"big": "over 500"}, glossary_in_prompt=True, tries=2)
    assert "over 500" in start.system
    first = env.step("SELECT nme FROM city")
    assert (first.done, first.metrics["first_try"]) == (False, 0)
    assert "city.name" in first.observation
    assert env.step(NAMES).reward == 1


def test_questions_that_rows_cannot_grade_are_left_out(caplog):
    blank = [f"{NAMES} WHERE 0", "SELECT count(*), max(area) FROM city WHERE 0", "SELECT 1"]
    tasks = load_sources(env_config(NAMES, "SELECT gone FROM city", *blank), 0)["sql"].train
    assert [task.data["query"] for task in tasks] == [NAMES]
    assert "Left out 4 of the 5 questions" in caplog.text
    assert "line 2: no such column" in caplog.text


def test_a_gold_query_that_fails_later_is_a_fault():
    with pytest.raises(EnvFault, match="the gold query failed"):
        answer(NAMES, "SELECT gone FROM city")


def test_other_answers_in_the_database_are_other_tasks(database):
    before = load_sources(env_config(NAMES), 0)["sql"].fingerprint
    with contextlib.closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("DELETE FROM city WHERE name = 'Reno'")
    assert load_sources(env_config(NAMES), 0)["sql"].fingerprint != before


@pytest.mark.parametrize(
    ("gold", "options", "message"),
    [
        (NAMES, {"database": None}, "Set env.options.database"),
        (NAMES, {"database": "gone.db"}, "env.options.database: no such file"),
        (NAMES, {"database": "tasks.jsonl"}, "tasks.jsonl as a SQLite database"),
        (NAMES, {"tries": 9}, "more than env.max_turns"),
        (7, {}, "line 1: the query must be text"),
        ("SELECT a FROM b", {}, "no gold query gives rows.*line 1: no such table"),
        (f"{COUNTING} SELECT max(i) FROM n", {"seconds": 0.05}, "line 1.*Raise env.options.seconds"),
    ],
)
def test_bad_input_is_named(gold, options, message):
    with pytest.raises(InputError, match=message):
        load_sources(env_config(gold, **options), 0)


def download(files):
    with serving(lambda path, _: (200, files[path[1:]])) as url:
        return erl_data(["download", "geoquery", "--mirror", url])


def test_geoquery_is_downloaded_to_where_its_recipe_looks(database, capsys):
    splits = [("train", "texas"), ("train", "nevada"), ("test", "ohio"), ("dev", "texas")]
    sentences = [{"question-split": split, "text": "in s0", "variables": {"s0": state}} for split, state in splits]
    questions = json.dumps([{"sentences": sentences, "sql": [f'{NAMES} WHERE state = "s0" ;']}]).encode()
    assert erl_data(["check", "geoquery"]) != 0
    assert "erl-data download geoquery" in capsys.readouterr().err
    assert download({GEOQUERY["questions"]: questions, GEOQUERY["database"]: b"<html>Moved</html>"}) == 1
    assert download({GEOQUERY["database"]: database.read_bytes()}) == 0
    assert erl_data(["check", "geoquery", "env.options.eval_split=dev", "--play", "2"]) == 0
    printed = capsys.readouterr().out
    assert "env.train: 2 tasks\n  2 started; the expert won 2" in printed
    assert "env.eval: 1 tasks" in printed


@needs.data
@pytest.mark.parametrize(("split", "count"), [("dev", 48), ("test", 269)])
def test_every_gold_query_of_geoquery_wins(split, count):
    config = erl.load_config("geoquery", {"env.train": str(needs.DATA / "geoquery"), "env.options.eval_split": split})
    source = load_sources(config.env, 0, train=False)["sql"]
    assert len(source.eval) == count
    for task in source.eval:
        env = source.suite.make()
        env.reset(task.data)
        assert env.step(*env.expert()).reward == 1
