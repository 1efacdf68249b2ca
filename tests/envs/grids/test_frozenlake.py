import json

import pytest

from erl.errors import InputError
from tests.envs.game_tasks import play, suite_of

BOARD = {"layout": ["SFH", "HFG"]}


def layouts(suite, split):
    return [tuple(task.data["layout"]) for task in suite.tasks(split)]


def test_the_edge_and_nonsense_cost_a_turn_and_the_goal_wins():
    start, steps = play(suite_of("frozenlake"), BOARD, ["up", "hmm", "Right", "```DOWN```", "right"])
    assert start.observation == steps[0].observation == "A D C\nC D B"
    assert steps[2].observation == "D A C\nC D B"
    assert [(step.reward, step.done) for step in steps] == [(0, False)] * 4 + [(1, True)]


def test_a_hole_loses_and_nothing_shown_names_the_game_or_its_rules():
    start, (step,) = play(suite_of("frozenlake"), BOARD, ["Down"])
    assert (step.reward, step.done, step.success) == (0, True, False)
    assert "moved A onto C" in step.feedback
    shown = (start.system + step.observation + step.feedback).lower()
    assert not any(word in shown for word in ("frozen", "lake", "hole", "goal"))


def test_symbols_come_from_the_task_or_else_the_options():
    suite = suite_of("frozenlake", symbols="PGO_")
    assert play(suite, BOARD, [])[0].observation == "P _ O\nO _ G"
    assert play(suite, BOARD | {"symbols": "1234"}, [])[0].observation == "1 4 3\n3 4 2"


def test_generated_boards_are_distinct_of_every_side_and_won_within_eight_moves():
    suite = suite_of("frozenlake", train_tasks=300)
    boards = layouts(suite, "train")
    assert len(set(boards)) == 300
    assert set(map(len, boards)) == set(range(2, 10))
    games = [play(suite, {"layout": board})[1] for board in boards]
    assert all(steps[-1].success for steps in games)
    assert max(map(len, games)) == 8


def test_boards_follow_the_seed_and_splits_share_none_even_across_seeds():
    first, again, other = (suite_of("frozenlake", seed, max_side=3, train_tasks=800) for seed in (0, 0, 1))
    assert layouts(first, "train") == layouts(again, "train") != layouts(other, "train")
    assert not set(layouts(first, "train")) & {*layouts(first, "eval"), *layouts(other, "eval")}


def test_asking_for_more_boards_than_exist_gives_them_all_and_a_warning(caplog):
    suite = suite_of("frozenlake", max_side=2)
    assert len(layouts(suite, "train") + layouts(suite, "eval")) == 8 * 4 + 4 * 3  # S beside G, and across from it
    assert "distinct train boards" in caplog.text


@pytest.mark.parametrize("layout", [["SFH", "HFG"], "SFH/HFG", "s f h\r\nh f g\n", '["SFH", "HFG"]'])
def test_a_task_file_gives_its_boards(tmp_path, layout):
    (path := tmp_path / "boards.jsonl").write_text(json.dumps({"layout": layout, "symbols": "wxyz"}))
    assert [task.data for task in suite_of("frozenlake", train=path).tasks("train")] == [BOARD | {"symbols": "wxyz"}]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"layout": ["SX", "FG"]}, "'X'"),
        ({"layout": ["SF", "G"]}, "differ in length"),
        ({"layout": ["SS", "FG"]}, "one S"),
        ({"layout": ["SH", "HG"]}, "cannot be won"),
        ({"layout": 5}, "list of rows"),
        ({"layout": "SG", "symbols": "AABC"}, "four different"),
    ],
)
def test_a_bad_board_is_named_by_its_line(tmp_path, row, cause):
    (path := tmp_path / "boards.jsonl").write_text(f"{json.dumps(BOARD)}\n{json.dumps(row)}\n")
    with pytest.raises(InputError, match=f"boards.jsonl, line 2.*{cause}"):
        suite_of("frozenlake", train=path).tasks("train")


def test_an_empty_range_of_sides_is_refused():
    with pytest.raises(InputError, match=r"env\.options\.min_side"):
        suite_of("frozenlake", min_side=5, max_side=4)


@pytest.mark.parametrize("name", ["frozenlake", "sokoban"])
def test_the_system_prompt_can_be_replaced(name):
    own = suite_of(name, system="Move.", train_tasks=1)
    task = own.tasks("train")[0].data
    assert own.make().reset(task).system == "Move."
    assert suite_of(name).make().reset(task).system.endswith("Reply with one action.")


def test_a_hint_says_that_the_edge_stopped_a_move():
    _, (stopped, moved) = play(suite_of("frozenlake", hints=True), {"layout": ["SF", "FG"]}, ["Up", "Down"])
    assert stopped.observation.startswith("A D\nD B\nThat move had no effect")
    assert moved.observation == "D D\nA B\nThat move had an effect."
