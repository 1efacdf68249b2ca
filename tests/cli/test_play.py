import io
import json

import pytest

from erl.cli.play import main

ECHO = """
import erl

class Echo(erl.Env):
    def reset(self, task):
        print("debugging")
        return erl.Start(observation="Go.")

    def step(self, text):
        return erl.Step(observation=text, reward=1 / len(text))
"""


@pytest.fixture
def run(monkeypatch, capsys):
    def run(typed, *arguments):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        status = main(list(arguments))
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def lake(tmp_path):
    (path := tmp_path / "boards.jsonl").write_text('{"layout": "SHF/FFG"}\n{"layout": "SFG"}\n')
    return "frozenlake", f"env.train={path}"


@pytest.fixture
def echo(tmp_path):
    (tmp_path / "echo.py").write_text(ECHO)
    (tmp_path / "tasks.jsonl").write_text('{"n": 1}\n')
    return f"env.name={tmp_path / 'echo.py'}:Echo", f"env.train={tmp_path / 'tasks.jsonl'}"


def test_json_gives_the_start_and_each_turn_of_the_chosen_task(run, lake):
    status, output, _ = run("right\r\nRight\nleft\n", *lake, "--task", "1", "--json")
    records = [json.loads(line) for line in output.splitlines()]
    assert status == 0
    assert [(record["observation"], record["reward"], record["done"]) for record in records] == [
        ("A D B", 0, False),
        ("D A B", 0, False),
        ("D D A\nYou won.", 1, True),
    ]


def test_play_ends_at_the_turn_limit_with_the_feedback(run, lake):
    status, output, _ = run("up\nup\nup\n", *lake, "env.max_turns=2")
    assert (status, output.count("> up")) == (0, 2)
    assert "Out of turns" in output
    assert "changed nothing" in output


@pytest.mark.parametrize("number", ["2", "-1"])
def test_a_task_that_does_not_exist_is_wrong_input(run, lake, number):
    status, _, errors = run("", *lake, "--task", number)
    assert status == 2
    assert "from 0 to 1" in errors


@pytest.mark.parametrize("run_in", ["thread", "process"])
def test_an_environments_prints_and_control_characters_stay_off_the_screen(run, echo, run_in):
    status, output, _ = run("\x1b[2J\n", *echo, f"env.run_in={run_in}")
    assert status == 0
    assert output == "Go.\n\n> \\x1b[2J\n\\x1b[2J\n[reward 0.25]\n"


def test_a_fault_is_one_message(run, echo):
    status, _, errors = run("\n", *echo)
    assert status == 1
    assert "ZeroDivisionError" in errors
    assert "echo.py, line" in errors
