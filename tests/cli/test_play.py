import io
import json

import pytest

from erl.cli.play import main
from tests import needs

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


@pytest.fixture
def shop(echo):
    return "env.name=tests.envs.runtime.shop:Shop", echo[1]


def test_tools_are_listed_and_called_by_name(run, shop):
    status, output, _ = run('add {"item": \nadd {"item": "tea"}\npay\n', *shop)
    assert status == 0
    assert '{"name": "add", "description": "Put an item in the basket."' in output
    assert "Error: The call could not be read." in output
    assert output.endswith("Success at turn 3, with reward 1.\nMetrics: tool_calls 3, tool_errors 1\n")


def test_earlier_turns_are_shown_at_the_start_and_to_the_retry(run, echo, tmp_path):
    earlier = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Good day."}]
    (tmp_path / "echo.py").write_text(ECHO.replace('"Go."', f'"Go.", messages={earlier}'))
    assert run("", *echo)[1] == "[user]\nHello.\n\n[assistant]\nGood day.\n\nGo.\n"
    output = run("no\n", *echo, "env.max_turns=1", "--json", "--prompts")[1]
    start, *_, retry = map(json.loads, output.splitlines())
    assert start["messages"] == retry["messages"][1:-1] == earlier


def test_prompts_shows_the_reflector_the_failure_and_the_retry_a_place_for_the_lesson(run, shop):
    output = run('price {"item": "tea"}\npay\n', *shop, "--prompts")[1]
    _, reflector, retry = output.split("=== What the ")
    assert reflector.startswith("reflector is shown ===\n[system]\nYou review your own attempts")
    assert all(part in reflector for part in ("Buy tea.", "price", "Environment: 3", "Paid."))
    assert retry.endswith("(the lesson that the reflector writes)\n\n[user]\nBuy tea.\n")


@pytest.mark.parametrize(("kind", "lesson"), [("transcript", "You: up"), ("feedback", "changed nothing"), ("none", "")])
def test_prompts_follows_the_kind_of_reflection(run, lake, kind, lesson):
    output = run("up\n", *lake, "env.max_turns=1", f"algorithm.reflection={kind}", "--json", "--prompts")[1]
    start, _, retry = map(json.loads, output.splitlines())
    added = retry["messages"][0]["content"].removeprefix(start["system"])
    assert (retry["prompt"], lesson in added, bool(added)) == ("retry", True, bool(lesson))


@pytest.mark.parametrize(
    ("typed", "setting", "reason"),
    [
        ("right\nright\n", "seed=0", "a success"),
        ("up\n", "seed=0", "input ended"),
        ("up\nup\n", "algorithm.name=rl", "rl"),
    ],
)
def test_prompts_says_why_there_are_none(run, lake, typed, setting, reason):
    status, output, errors = run(typed, *lake, "env.max_turns=2", setting, "--task", "1", "--prompts")
    assert (status, "===" in output, reason in errors) == (0, False, True)


def test_the_manuals_example_of_tools_is_won(run, echo, tmp_path):
    page = (needs.ROOT / "docs" / "own-environment.md").read_text()
    (tmp_path / "stock.py").write_text(page.partition("# stock.py\n")[2].partition("```")[0])
    (tmp_path / "tasks.jsonl").write_text('{"item": "tea"}\n')
    output = run('count {"item": "tea"}\n12\n', f"env.name={tmp_path}/stock.py:Stock", echo[1])[1]
    assert '> count {"item": "tea"}\n12\n' in output
    assert "Success at turn 2" in output
