import itertools
import json

import pytest

from erl.envs.grids.sokoban import moves_in_empty_room, solve
from erl.errors import InputError
from tests import needs
from tests.envs.game_tasks import play, suite_of

LEVELS = "; first\n  ####\n###  #\n#@$ .#\n######\n\nTitle: two boxes\n#######\n#-$-+-#\n#_$.*-#\n#-----#\n#######\n"


def test_a_box_is_pushed_but_not_pulled_nor_pushed_into_another():
    layout = ["######", "#@$$.#", "# .  #", "######"]
    start, steps = play(suite_of("sokoban"), {"layout": layout}, ["Right", "Down", "Right", "Up"])
    assert start.observation == steps[0].observation == "E E E E E E\nE A B B C E\nE D C D D E\nE E E E E E"
    assert steps[2].observation == steps[3].observation == "E E E E E E\nE D B B C E\nE D a D D E\nE E E E E E"
    assert "changed nothing" in steps[3].feedback
    assert not any(step.done or step.reward for step in steps)


def test_the_last_box_on_its_goal_wins():
    _, (step,) = play(suite_of("sokoban"), {"layout": ["######", "#@$.*#", "######"]}, ["right"])
    assert (step.reward, step.done, step.success) == (1, True, True)
    assert "E D A b b E" in step.observation


def test_the_generators_formula_agrees_with_the_solver_on_every_board_of_side_six():
    floor = frozenset(itertools.product(range(4), repeat=2))
    for agent, box, goal in itertools.permutations(floor, 3):
        plan = solve(agent, frozenset([box]), frozenset([goal]), floor)
        assert moves_in_empty_room(agent, box, goal, 4) == (plan and len(plan))


def test_generated_boards_are_won_within_eight_moves_and_read_back_from_a_file(tmp_path):
    suite = suite_of("sokoban", train_tasks=200)
    boards = [task.data for task in suite.tasks("train")]
    games = [play(suite, board)[1] for board in boards]
    assert all(steps[-1].success for steps in games)
    assert max(map(len, games)) == 8
    assert {len(board["layout"]) for board in boards} == {6, 7, 8}
    assert not any(task.data in boards for task in suite.tasks("eval"))
    (path := tmp_path / "boards.jsonl").write_text("\n".join(map(json.dumps, boards)))
    assert suite_of("sokoban", train=path).tasks("train") == suite.tasks("train")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_standard_text_levels_are_read_and_solved(tmp_path, encoding, newline):
    (path := tmp_path / "levels.xsb").write_text(LEVELS, encoding=encoding, newline=newline)
    suite = suite_of("sokoban", train=path)
    first, second = suite.tasks("train")
    assert first.data == {"layout": ["######", "###  #", "#@$ .#", "######"]}
    assert play(suite, second.data)[1][-1].success


@pytest.mark.parametrize(
    ("middle", "cause"),
    [("#@$$.#", "2 boxes and 1 goals"), ("# $ .#", "one player"), ("#@$x.#", "'x'"), (" *@$.#", "enclose")],
)
def test_a_bad_level_is_named_by_its_line(tmp_path, middle, cause):
    (path := tmp_path / "levels.txt").write_text(f"; title\n######\n{middle}\n######\n")
    with pytest.raises(InputError, match=f"levels.txt, line 2.*{cause}"):
        suite_of("sokoban", train=path).tasks("train")


def test_a_level_with_a_cornered_box_has_no_expert():
    env = suite_of("sokoban").make()
    env.reset({"layout": ["#####", "#$@.#", "#####"]})
    assert env.expert() is None


@needs.data
def test_the_expert_wins_the_papers_test_boards_and_a_boxoban_level():
    suite = suite_of("sokoban", train=needs.DATA / "sokoban/boxoban.txt", eval=needs.DATA / "sokoban/test.parquet")
    games = [play(suite, task.data)[1] for task in suite.tasks("eval")]
    assert sum(steps[-1].success and len(steps) <= 8 for steps in games) == 100
    levels = suite.tasks("train")
    assert len(levels) == 1000
    assert play(suite, levels[0].data)[1][-1].success


def test_hints_say_whether_each_move_had_an_effect_and_the_moves_count_down():
    suite = suite_of("sokoban", hints=True, moves_left=True)
    start, steps = play(suite, {"layout": ["#####", "#@  #", "# $.#", "#####"]}, ["Up", "Right", "pass"])
    turns = suite.source.max_turns
    assert start.observation.endswith(f"E E E E E\nMoves left: {turns}.")
    assert "no effect: a wall" in steps[0].observation
    assert steps[1].observation.endswith(f"That move had an effect.\nMoves left: {turns - 2}.")
    assert "effect" not in steps[2].observation
    assert steps[2].observation.endswith(f"Moves left: {turns - 3}.")
