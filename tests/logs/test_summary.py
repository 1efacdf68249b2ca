from erl.cli import data
from tests.logs.formats import chat, reply, save, user


def check(path, *chats):
    return data.main(["check", "logs", f"env.train={save(path, chats)}", "env.options.held_out=0"])


def test_check_counts_the_turns_and_shows_one_of_each(tmp_path, capsys):
    path = tmp_path / "logs.jsonl"
    status = check(
        path,
        chat(user("2 + 2?"), reply("4"), label=True),
        chat(user("Käse?"), reply("Milk", label=False), user("No,\n\x1b[2Jcheese."), reply("Cheese")),
        chat(user("3 + 3?"), reply("7"), label=False),
        chat(user("Well?"), reply("")),
    )
    assert status == 0
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    lines = [" ".join(line.replace(str(path), "FILE").split()) for line in printed.splitlines()]
    assert lines[:9] == [
        "env.train: 4 conversations, 5 turns: 1 good, 2 bad, 1 unmarked, 1 unusable",
        "1 bad with no feedback",
        "1 unusable because it is empty",
        "good: FILE, line 1",
        "asked: 2 + 2?",
        "replied: 4",
        "bad: FILE, line 2",
        "asked: Käse?",
        "replied: Milk",
    ]
    assert lines[9].startswith("next message: No,")
    assert {"unmarked: FILE, line 2", "unusable: FILE, line 4", "env.train: 3 tasks"} <= set(lines)


def test_check_counts_the_turns_of_logs_that_training_refuses(tmp_path, capsys):
    assert check(tmp_path / "logs.jsonl", chat(user("2 + 2?"), reply("4"))) == 2
    printed = capsys.readouterr()
    assert "0 good, 0 bad, 1 unmarked" in printed.out
    assert "nothing says which replies failed" in printed.err
