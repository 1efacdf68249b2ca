import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from erl.config.load import load_config
from erl.envs.catalog import load_sources
from tests import needs

EXPERIMENTS = re.findall(r"`erl-train guide/textworld ([^`]+)`", (needs.ROOT / "docs/configuration.md").read_text())


@needs.package("textworld")
def test_each_documented_experiment_is_a_valid_change_to_the_guides_recipe():
    assert len(EXPERIMENTS) == 7
    for overrides in EXPERIMENTS:
        config = load_config("guide/textworld", overrides.split())
        assert config != load_config("guide/textworld")
        assert len(load_sources(config.env, 0)["textworld"].train) == 5000


@pytest.mark.parametrize("game", ["frozenlake", "sokoban"])
def test_a_papers_baseline_plays_the_same_boards_with_ten_rollouts_and_no_retry(game):
    method, baseline = load_config(f"paper/{game}"), load_config(f"paper/{game}-grpo")
    assert (method.env, method.train) == (baseline.env, baseline.train)
    assert (baseline.algorithm.name, baseline.rollout.group_size) == ("rl", 10)


def test_the_alfworld_example_names_a_folder_that_has_no_splits(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [needs.ROOT / "examples/alfworld.sh", tmp_path]
    result = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert result.returncode == 2
    assert f"{tmp_path} has none of the folders: train valid_train" in result.stderr
