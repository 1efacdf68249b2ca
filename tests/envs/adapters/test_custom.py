import sys

import pytest

from erl.errors import InputError
from tests.envs.playing import load, play, write_lines

CODE = """
import erl

class Guess(erl.Env):
    def __init__(self, greeting="Go."):
        self.greeting = greeting

    def reset(self, task):
        self.secret = task["secret"]
        return erl.Start(system="Guess my digit.", observation=self.greeting)

    def step(self, text):
        won = text.strip() == str(self.secret)
        return erl.Step(observation="Yes." if won else "No.", reward=float(won), done=won)

class Needy(Guess):
    def __init__(self, level): ...

class Unfinished(erl.Env):
    def reset(self, task): ...

class Stranger: ...
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    (tmp_path / "my_guess.py").write_text(CODE)
    write_lines(tmp_path / "tasks.jsonl", [{"secret": 3}, {"secret": 7}])
    (tmp_path / "tasks.csv").write_bytes("Secret\r\n3\r\n7\r\n".encode("utf-8-sig"))
    yield
    sys.modules.pop("my_guess", None)


@pytest.mark.parametrize(
    ("name", "file", "run_in"),
    [
        ("my_guess.py:Guess", "tasks.jsonl", "auto"),
        ("my_guess:Guess", "tasks.csv", "auto"),
        ("my_guess.py:Guess", "tasks.csv", "process"),
        ("my_guess:Guess", "tasks.jsonl", "process"),
    ],
)
def test_a_class_plays_its_rows_with_its_options(name, file, run_in):
    start, miss, hit = play(load(name=name, train=file, run_in=run_in, options={"greeting": "Hi."}), "3", "7", task=1)
    assert (start.observation, miss.reward, hit.reward, hit.done) == ("Hi.", 0, 1, True)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("my_guess.py:Guess", {"greting": 1}, "Did you mean env.options.greeting"),
        ("my_guess.py:Needy", {}, "Set env.options.level"),
        ("my_guess.py:Gues", {}, "Did you mean Guess"),
        ("my_guess.py:Unfinished", {}, "no step method"),
        ("my_guess.py:Stranger", {}, "subclass of erl.Env"),
        ("absent.py:Guess", {}, "no such file"),
        ("absent:Guess", {}, "No module named 'absent'"),
    ],
)
def test_a_wrong_class_or_option_is_refused(name, options, message):
    with pytest.raises(InputError, match=message):
        load(name=name, train="tasks.jsonl", options=options)


def test_a_failing_import_names_its_line(tmp_path):
    (tmp_path / "broken.py").write_text("\n1 / 0\n")
    with pytest.raises(InputError, match=r"broken.py, line 2\): ZeroDivisionError"):
        load(name="broken.py:Guess", train="tasks.jsonl")


def test_a_missing_column_ends_the_run_and_names_the_file(tmp_path):
    source = load(name="my_guess.py:Guess", train=write_lines(tmp_path / "other.jsonl", [{"digit": 3}]))
    with pytest.raises(InputError, match=r"other.jsonl.*no column 'secret'. Its columns: digit"):
        play(source)


def test_a_csv_copy_of_the_training_tasks_is_reported_as_overlap(caplog):
    load(name="my_guess.py:Guess", train="tasks.jsonl", eval="tasks.csv")
    assert "2 of the 2 tasks of env.eval are also in env.train" in caplog.text


def test_an_attempt_gets_the_class_itself_and_not_a_subclass():
    assert type(load(name="my_guess:Guess", train="tasks.jsonl").suite.make()) is sys.modules["my_guess"].Guess
