import re

import pytest

from erl.terminal.ending import show_episode
from tests.report.folders import HOSTILE, attempt, episode, hostile_episode, reflection, wide_episode


def test_an_episode_is_shown_in_the_order_that_it_happened(capsys):
    show_episode(episode(first=attempt(turns=30)))
    out = capsys.readouterr().out
    assert re.search(r"failed.*> Left.*22 more turns.*You fell.*Go right.*succeeded.*> Right", out, re.DOTALL)
    assert len(out.splitlines()) < 20


@pytest.mark.parametrize(("written", "last"), [(None, "feedback"), (reflection("Hm", lesson=None), "no lesson in")])
def test_an_episode_may_stop_short_of_a_retry(capsys, written, last):
    show_episode(episode(reflection=written, second=None))
    assert capsys.readouterr().out.splitlines()[-1].startswith(last)


def test_markup_and_escapes_in_an_episode_show_as_text(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(2 * len(HOSTILE)))
    show_episode(hostile_episode())
    out = capsys.readouterr().out
    assert "\x1b" not in out
    assert r"{{ 7*7 }} {% raw %} ${x} [bold red]loud[/] [/nothing] :smile: \x1b[31mred" in out


def test_a_chain_of_retries_is_shown_with_thoughts_tools_and_lessons_of_any_kind(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    show_episode(wide_episode())
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[1:9] == [
        "first attempt failed, reward 0, tidy 0.5",
        "user: Where is the key?",
        "assistant: look(room=1)",
        "Go.",
        "thinks: Perhaps the drawer.",
        '> open(what="drawer") It is empty.',
        "(context 2)",
        "thinks: Or else the",
    ]
    assert lines[9] == "> (cut off while thinking)"
    labelled = [line for line in lines[10:] if re.match("lesson|retry|feedback", line)]
    assert labelled == [
        "feedback You fell.",
        "lesson The transcript, as it was.",
        "retry 1 failed, reward 0",
        "feedback You fell.",
        "lesson Try the vase.",
        "retry 2 succeeded, reward 1",
    ]


def test_a_reply_that_may_have_only_one_token_is_not_called_cut(capsys):
    first = attempt()
    first["turns"][0] |= {"token_ids": [5], "stop": "length", "cut": "text"}
    show_episode(episode(first=first))
    assert "cut off" not in capsys.readouterr().out
