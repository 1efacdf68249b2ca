import gc
import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from erl.envs.games.textworld import compiled_game
from erl.errors import InputError
from tests import needs
from tests.envs.game_tasks import play, suite_of

pytestmark = [needs.package("textworld"), pytest.mark.filterwarnings("ignore:Game .* is not fully supported")]

QUEST = {"game": "w2-o3-q2", "seed": 1, "held_out": False}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def _cached(cache, monkeypatch):
    monkeypatch.setenv("ERL_CACHE", str(cache))


def walkthrough(suite, data):
    env = suite.make()
    env.reset(data)
    return env.expert()


def test_a_quest_is_compiled_once_and_won_with_compact_observations(cache):
    suite = suite_of("textworld")
    start, steps = play(suite, QUEST)
    assert [(step.reward, step.done) for step in steps] == [(0, False), (1, True)]
    shown = start.observation + "".join(step.observation for step in steps)
    assert not any(noise in shown for noise in ("$", ">", "  ", "\n\n", "RESTART", "__"))
    (game,) = cache.rglob("w2-o3-q2/*/game.z8")
    compiled = game.stat().st_mtime_ns
    assert play(suite, QUEST) == (start, steps)
    assert game.stat().st_mtime_ns == compiled


def test_games_are_compiled_ahead_only_on_request(cache):
    for precompile in (False, True):
        suite = suite_of("textworld", games="w1-o2-q1", train_tasks=1, precompile=precompile)
        suite.prepare(suite.tasks("train"))
        assert len(list(cache.rglob("w1-o2-q1/*/game.z8"))) == precompile


def test_score_rewards_are_each_turns_change_and_sum_to_one():
    data = {"game": "simple-dense", "seed": 1, "held_out": True}
    rewards = [step.reward for step in play(suite_of("textworld", reward="score"), data)[1]]
    assert sum(rewards) == pytest.approx(1)
    assert sum(reward > 0 for reward in rewards) > 4
    assert [step.reward for step in play(suite_of("textworld"), data)[1]] == [0] * (len(rewards) - 1) + [1]


def test_a_cooking_game_is_won_and_a_lost_one_is_done_without_success():
    suite, data = suite_of("textworld"), {"game": "cooking-take1-cook", "seed": 1, "held_out": False}
    assert play(suite, data)[1][-1].success
    plan = walkthrough(suite, data)
    cooking = next(turn for turn, command in enumerate(plan) if command.startswith("cook"))
    burnt = play(suite, data, [*plan[: cooking + 1], plan[cooking]])[1][-1]
    assert (burnt.done, burnt.success, burnt.reward) == (True, False, 0)


def test_no_reply_reaches_the_interpreters_own_commands_or_touches_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    suite = suite_of("textworld")
    first, second = walkthrough(suite, QUEST)
    junk = ["save", "script", "look. save", "look then restart", "undo", "quit", "y", "tw-extra-infos score", ""]
    junk += ["look\\u\0", "take " + "x" * 9999, "take \U0001f600 \ud800 é", "look *** The End ***", "take", "restart"]
    _, steps = play(suite, QUEST, [first, *junk, f"I think:\n```{second.upper()}```"])
    assert [step.done for step in steps] == [False] * (len(junk) + 1) + [True]
    assert not list(tmp_path.iterdir())


def test_admissible_commands_are_listed_on_request():
    suite = suite_of("textworld", admissible=True)
    start, steps = play(suite, QUEST)
    for observation, command in zip([start.observation, steps[0].observation], walkthrough(suite, QUEST), strict=True):
        assert command in observation.partition("Possible commands: ")[2]


def test_two_hundred_resets_leave_memory_open_files_and_temporary_files_flat(tmp_path, monkeypatch):
    """A native game leaks."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    suite = suite_of("textworld")

    def usage(resets):
        for _ in range(resets):
            play(suite, QUEST, ["look"])
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096, len(os.listdir("/proc/self/fd"))

    (memory, files), (later_memory, later_files) = usage(20), usage(200)
    assert later_memory - memory < 20 * 2**20
    assert later_files <= files
    assert not list(tmp_path.iterdir())


def test_a_folder_of_games_is_played_and_a_broken_one_is_named(cache, tmp_path):
    expected = play(suite_of("textworld"), QUEST)
    shutil.copytree(next(cache.rglob("w2-o3-q2/*/game.z8")).parent, tmp_path / "deep")
    suite = suite_of("textworld", train=tmp_path)
    (task,) = suite.tasks("train")
    assert (task.id, play(suite, task.data)) == ("deep/game.z8", expected)
    os.truncate(tmp_path / "deep/game.z8", 1000)
    with pytest.raises(InputError, match="cut short"):
        suite.tasks("train")
    (tmp_path / "deep/game.json").unlink()
    with pytest.raises(InputError, match=r"needs game\.json beside it"):
        suite.tasks("train")


def test_generated_tasks_mix_their_kinds_keep_splits_apart_and_read_back(tmp_path):
    suite = suite_of("textworld", games=["w2-o3-q4", "w8-o3-q4"], eval_games="w8-o12-q4", train_tasks=4, eval_tasks=3)
    train, evaluation = suite.tasks("train"), suite.tasks("eval")
    assert [task.kind for task in train + evaluation] == ["w2-o3-q4", "w8-o3-q4"] * 2 + ["w8-o12-q4"] * 3
    assert len({task.data["seed"] for task in train + evaluation}) == 7
    (path := tmp_path / "tasks.jsonl").write_text("\n".join(json.dumps(task.data) for task in evaluation))
    assert suite_of("textworld", eval=path).tasks("eval") == evaluation


@pytest.mark.parametrize("name", ["w2-o3", "simple", "../w2-o3-q4", "cooking-recipe1-take2"])
def test_an_unknown_kind_of_game_is_refused(name):
    with pytest.raises(InputError, match=r"env\.options\.games"):
        suite_of("textworld", games=name)


def test_the_system_prompt_can_be_replaced():
    assert play(suite_of("textworld", system="Play."), QUEST)[0].system == "Play."


def test_a_game_is_looked_for_where_the_first_release_cached_it(cache):
    game = cache / "textworld" / "v1-1.8.0" / "w9-o9-q9" / "test-7" / "game.z8"
    game.parent.mkdir(parents=True)
    assert compiled_game("w9-o9-q9", 7, held_out=True) == game
