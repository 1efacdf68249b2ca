import asyncio
import contextlib
import json
import os
import random
import re
import shutil
import sys
from pathlib import Path

import pytest

from erl.config.load import load_config
from erl.envs.catalog import open_suites
from erl.envs.runtime.pool import EnvPool
from erl.errors import InputError
from tests import needs
from tests.envs.game_tasks import play, suite_of

pytestmark = [needs.data, needs.package("alfworld")]

ROOT = needs.DATA / "alfworld"
GAMES = ROOT / "json_2.1.1"


def smallest(tasks):
    return min(tasks, key=lambda task: os.path.getsize(task.data["file"]))


def test_the_expert_wins_a_game_of_each_type_from_plain_raw_and_missing_walkthroughs():
    splits = ["valid_seen", "valid_unseen", "valid_train"] * 2
    kinds = sorted({task.kind for task in suite_of("alfworld", train=GAMES / "valid_seen").tasks("train")})
    for split, kind in zip(splits, kinds, strict=True):
        suite = suite_of("alfworld", train=GAMES / split, task_types=[kind])
        _, steps = play(suite, smallest(suite.tasks("train")).data)
        assert [step.reward for step in steps] == [0] * (len(steps) - 1) + [1]
        assert steps[-1].done


@pytest.mark.parametrize(
    ("folder", "verb"), [(ROOT / "older_grammar", "put O in/on R"), (GAMES / "valid_unseen", "move O to R")]
)
def test_games_of_either_grammar_are_won_and_the_prompt_names_their_verb(folder, verb):
    """ALFWorld's verb for putting a thing down changed between releases."""
    suite = suite_of("alfworld", train=folder, task_types=["pick_two_obj_and_place"])
    data = smallest(suite.tasks("train")).data
    env = suite.make()
    assert verb in env.reset(data).system
    plan = env.expert()
    assert plan[-1].split()[::3] == verb.split()[::2]
    _, thing, number, _, *place = plan[-1].split()
    for last in (plan[-1], f"Put the {thing} {number} on the {' '.join(place)}."):
        assert play(suite, data, [*plan[:-1], last])[1][-1].success


def test_interleaved_attempts_see_what_the_stock_environment_shows(monkeypatch, tmp_path):
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["mine"])
    suite = suite_of("alfworld", train=GAMES / "valid_seen", task_types=["pick_and_place_simple"], admissible=True)
    data = smallest(suite.tasks("train")).data
    ours, other = suite.make(), suite.make()
    start, _ = ours.reset(data), other.reset(data)
    assert sys.argv == ["mine"]

    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
    from textworld.envs.pddl import PddlEnv

    stock = AlfredDemangler(PddlEnv())
    stock.load(data["file"])
    state = stock.reset()
    assert state.feedback.replace("\n\n", "\n").endswith(start.observation.partition("\nPossible")[0])
    rng, plan = random.Random(0), ours.expert()
    for turn in range(len(plan) + 25):
        commands = [command for command in state["admissible_commands"] if command != plan[-1]]
        verb = rng.choice(sorted({command.split()[0] for command in commands}))
        command = plan[turn] if turn < len(plan) - 1 else rng.choice([c for c in commands if c.startswith(verb)])
        other.step(rng.choice(commands))
        state, _, won = stock.step(command)
        step = ours.step(command.upper())
        assert step.done == won
        if won:
            break
        listed = ", ".join(state["admissible_commands"])
        assert step.observation == f"{state.feedback.strip()}\nPossible commands: {listed}"
    assert turn > len(plan)


def test_eight_games_at_once_give_the_transcripts_that_they_give_one_by_one():
    """ALFWorld games corrupt each other in threads."""
    config = load_config("alfworld", {"env.train": GAMES / "valid_seen", "env.workers": 1})
    suites = open_suites(config.env, 0)
    tasks = sorted(suites["alfworld"].tasks("train"), key=lambda task: os.path.getsize(task.data["file"]))[:4]

    async def transcript(task, delay):
        async with pool.open(task) as game:
            start = await game.reset()
            return start, [await game.step(text) for text in ["look"] * delay + await game.expert()]

    async def together():
        return await asyncio.gather(*(transcript(*attempt) for attempt in attempts))

    attempts = [(task, delay) for task in tasks for delay in (0, 2)]
    with contextlib.closing(EnvPool(suites)) as pool:
        at_once = asyncio.run(together())
        assert at_once == [asyncio.run(transcript(*attempt)) for attempt in attempts]
    assert all(steps[-1].success for _, steps in at_once)


def test_two_hundred_resets_leave_memory_and_open_files_flat():
    """The stock environment leaks a copy of its native library with every game."""
    suite = suite_of("alfworld", train=GAMES / "valid_seen", task_types=["pick_and_place_simple"])
    data = smallest(suite.tasks("train")).data

    def usage(resets):
        for _ in range(resets):
            play(suite, data, [])
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096, len(os.listdir("/proc/self/fd"))

    (memory, files), (later_memory, later_files) = usage(20), usage(200)
    assert later_memory - memory < 10 * 2**20
    assert later_files <= files


def test_feedback_counts_what_did_nothing_and_names_no_file():
    suite = suite_of("alfworld", train=GAMES / "valid_seen", task_types=["pick_and_place_simple"])
    start, steps = play(suite, smallest(suite.tasks("train")).data, ["\0" * 9999, "look", "take moon 1 from sky 1"])
    assert steps[-1].observation == "Nothing happens."
    assert '2 of 3 replies had no effect. The last: "take moon 1 from sky 1"' in steps[-1].feedback
    assert not any(word in repr((start, steps)) for word in ("trial_", "pick_and", "ALFRED", "Possible"))


def test_splits_come_from_alfworld_data_and_the_type_filter_is_for_training_only(monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(ROOT))
    suite = suite_of("alfworld", train_split="valid_train", eval_split="valid_seen", task_types="look_at_obj_in_light")
    assert {task.kind for task in suite.tasks("train")} == {"look_at_obj_in_light"}
    evaluation = suite.tasks("eval")
    assert (len(evaluation), len({task.kind for task in evaluation})) == (140, 6)
    assert not any(str(ROOT) in task.id for task in evaluation)


def test_games_that_are_not_marked_solvable_are_left_out():
    assert len(suite_of("alfworld", train=ROOT / "older_grammar").tasks("train")) == 4


def test_a_task_file_lists_games_and_a_renamed_folder_keeps_its_type(tmp_path):
    original = suite_of("alfworld", train=GAMES / "valid_unseen").tasks("train")[0]
    shutil.copytree(Path(original.data["file"]).parent, tmp_path / "mine")
    (path := tmp_path / "tasks.jsonl").write_text(json.dumps({"file": "mine/game.tw-pddl"}))
    assert [task.kind for task in suite_of("alfworld", train=path).tasks("train")] == [original.kind]


def test_missing_and_broken_data_are_refused_with_the_way_out(monkeypatch, tmp_path):
    monkeypatch.delenv("ALFWORLD_DATA", raising=False)
    monkeypatch.setenv("ERL_CACHE", str(tmp_path))
    with pytest.raises(InputError, match="erl-data download alfworld"):
        suite_of("alfworld").tasks("train")
    with pytest.raises(InputError, match=r"no \.tw-pddl game"):
        suite_of("alfworld", train=tmp_path).tasks("train")
    (folder := tmp_path / "pick_and_place_simple-Mug" / "trial").mkdir(parents=True)
    (folder / "game.tw-pddl").write_text('{"pddl_problem": "(define')
    with pytest.raises(InputError, match=r"game\.tw-pddl is cut short"):
        suite_of("alfworld", train=tmp_path).tasks("train")
    with pytest.raises(InputError, match=r"env\.run_in=thread"):
        open_suites(load_config("alfworld", ["env.run_in=thread"]).env, 0)


def test_the_system_prompt_can_be_replaced():
    suite = suite_of("alfworld", train=GAMES / "valid_seen", system="Tidy up.")
    assert suite.make().reset(smallest(suite.tasks("train")).data).system == "Tidy up."


@pytest.mark.parametrize("planner", ["rules", "explorer"])
def test_the_rules_win_a_game_of_each_type_and_no_hint_blames_them(planner):
    suite = suite_of("alfworld", train=GAMES / "valid_unseen", planner=planner, hints=True)
    tasks = suite.tasks("train")
    for kind in {task.kind for task in tasks}:
        _, steps = play(suite, smallest([task for task in tasks if task.kind == kind]).data)
        assert steps[-1].success
        assert not any(step.mistake for step in steps)


def test_the_explorer_looks_in_vain_before_it_finds_the_thing():
    suite = suite_of("alfworld", train=GAMES / "valid_train", planner="explorer")
    task = next(task for task in suite.tasks("train") if "Cloth-None-Toilet-417" in task.id)
    _, steps = play(suite, task.data)
    assert [step.observation.startswith("You arrive") for step in steps[:3]] == [True, True, True]
    assert ["cloth " in step.observation for step in steps[:4]] == [False, False, False, True]
    assert steps[-1].success


def test_a_hint_blames_the_first_mistake_and_gives_a_command_that_was_right_there():
    options = {"task_types": ["pick_and_place_simple"], "planner": "rules", "hints": True}
    suite = suite_of("alfworld", train=GAMES / "valid_seen", **options)
    data = smallest(suite.tasks("train")).data
    env = suite.make()
    env.reset(data)
    plan = env.expert()
    _, steps = play(suite, data, [plan[0], "take moon 1 from sky 1", "dance"])
    assert [step.mistake for step in steps] == [None, 2, 2]
    assert steps[-1].feedback == f"At turn 2, say: {plan[1]}"


def test_terse_observations_name_the_same_things():
    suites = [suite_of("alfworld", train=GAMES / "valid_seen", terse=flag) for flag in (False, True)]
    data = smallest(suites[0].tasks("train")).data
    plain, terse = (play(suite, data, [])[0].observation for suite in suites)
    ranges = re.findall(r"(\w+) (\d+)(?:-(\d+))?", terse)
    named = {(kind, str(each)) for kind, low, high in ranges for each in range(int(low), int(high or low) + 1)}
    assert named == set(re.findall(r"(\w+) (\d+)", plain))
    assert len(terse) < 0.8 * len(plain)


def test_a_parsed_game_is_kept_and_a_damaged_one_is_parsed_again(monkeypatch, tmp_path):
    from erl.envs.games.alfworld_engine import Household

    monkeypatch.setenv("ERL_CACHE", str(tmp_path))
    path = Path(smallest(suite_of("alfworld", train=GAMES / "valid_seen").tasks("train")).data["file"])
    expected = Household(path).intro
    (kept,) = tmp_path.rglob("*.json.gz")
    kept.write_bytes(kept.read_bytes()[:100])
    assert Household(path).intro == expected
    monkeypatch.setattr("fast_downward.pddl2sas", None)
    assert Household(path).intro == expected
