import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from erl.envs.actions import read_command, read_word
from erl.envs.replies import CutOff

MOVES = ("Up", "Down", "Left", "Right")
VERBS = ("go", "take", "open", "look", "put")


@pytest.mark.parametrize(
    "reply",
    [
        "Left",
        " LEFT.\n",
        "```Left```",
        "Up is a hole, so:\n```text\nleft\n```\nThat should be right.",
        "```Up``` fails, so ```left",
        "<think>Up? ```Down```?</think>left",
        "<answer>Left</answer> and not up",
        "Action: **Left**\nRight would lose.",
        '{"action": "left"}',
        "\\boxed{\\text{Left}} is right",
        "Left\n\nBecause down is a hole.",
        "I go **left**, which is right.",
        "Up and down are blocked, so I go left.",
    ],
)
def test_a_move_is_found_however_it_is_written(reply):
    assert read_word(reply, MOVES) == "Left"


@pytest.mark.parametrize("reply", ["", "upright leftovers", "<think>Up</think>", "``````"])
def test_a_reply_without_a_move_has_none(reply):
    assert read_word(reply, MOVES) is None


@pytest.mark.parametrize(
    "reply",
    [
        "take mug 1 from desk 2",
        "> Take the Mug 1 from the desk 2.",
        "Look, it is here.\n```\ntake mug 1 from desk 2\n```",
        "Thought: go on\nAction: take  mug 1 from desk 2",
        "I should look closer.\n1. take mug 1 from desk 2",
        "After a look round, I will take mug 1 from desk 2.",
        "I choose `take mug 1 from desk 2` before I go",
        "<action>take mug 1 from desk 2</action>",
        "take mug 1 from desk 2 and then quit",
        "take mug 1 from desk 2. save. quit",
    ],
)
def test_a_command_is_found_however_it_is_written(reply):
    assert read_command(reply, VERBS) == "take mug 1 from desk 2"


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.sampled_from([*VERBS, " ", "\n", "```", "then", ".", "-", "_", "\\", "\0"]) | st.text(max_size=3)))
def test_any_text_gives_one_plain_command_or_none(pieces):
    command = read_command("".join(pieces), VERBS)
    if command is not None:
        assert re.fullmatch(r"[\w '/-]+", command)
        assert command.split()[0] in VERBS
        assert "then" not in command.split()


@pytest.mark.parametrize(
    ("reply", "move"),
    [
        ("Left", "Left"),
        ("**left**.", "Left"),
        ("Left\nRight would be bad because", "Left"),
        ("Not Up.\nAction: Left", "Left"),
        ("Not Up. ```Left``` since Right is", "Left"),
        ("I could go Left, but Right would be bad because", None),
        ("I could go Left", None),
        ("Move: Left would be bad, so", None),
        ("I can go:\n- Left\n- Right", None),
    ],
)
def test_a_reply_that_was_cut_off_is_a_move_only_where_the_move_is_complete(reply, move):
    assert read_word(CutOff(reply), MOVES) == move


@pytest.mark.parametrize(
    ("reply", "command"),
    [
        ("take mug 1 from desk 2", "take mug 1 from desk 2"),
        ("I see it. <action>take mug 1</action> Then I", "take mug 1"),
        ("I see it.\nAction: take mug 1", "take mug 1"),
        ("take mug 1 from", None),
        ("I could take mug 1, but", None),
        ("take mug 1 would be bad because it", None),
    ],
)
def test_a_reply_that_was_cut_off_is_a_command_only_where_the_command_is_complete(reply, command):
    assert read_command(CutOff(reply), VERBS) == command
