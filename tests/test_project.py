"""The docs, the examples and the wheel."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import erl
from erl.config.load import recipe_names
from erl.runs.history import read_metrics
from tests import needs

BIN = Path(sys.executable).parent
PAGES = [needs.ROOT / "README.md", needs.ROOT / "CHANGELOG.md", *sorted((needs.ROOT / "docs").glob("*.md"))]
SHORT = [
    "train={steps: 1, tasks_per_step: 1}",
    "rollout={group_size: 2, max_turn_tokens: 2, max_reflection_tokens: 2}",
    "env.max_turns=2",
    "eval={tasks: 1, samples: 1}",
]


def run(*command, cwd, **variables):
    environment = (
        os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "ERL_CACHE": f"{cwd}/cache"} | variables
    )
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


def test_the_configuration_page_is_current(tmp_path):
    generated = run(sys.executable, needs.ROOT / "scripts" / "configuration_docs.py", cwd=tmp_path)
    assert generated == (needs.ROOT / "docs" / "configuration.md").read_text(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_docs_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_commands_for_the_papers_experiments_load():
    import shlex

    from erl.envs.catalog import open_suites

    commands = re.findall(r"`erl-train ((?:paper|guide)/[^`]*)`", (needs.ROOT / "docs" / "recipes.md").read_text())
    assert len(commands) >= 14
    for recipe, *overrides in map(shlex.split, commands):
        open_suites(erl.load_config(recipe, overrides).env, 0)


def test_the_own_environment_example_trains_and_evaluates(model, tmp_path):
    assert "eval/success" in run(
        sys.executable, needs.ROOT / "examples" / "guess.py", f"model.name={model}", *SHORT, cwd=tmp_path
    )
    assert len(read_metrics(tmp_path / "runs" / "guess")) == 1


@needs.data
@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("hotpotqa", []),
        pytest.param(
            "alfworld", ["sft={demonstrations: 2, steps: 1}", "env.max_turns=12"], marks=needs.package("alfworld")
        ),
    ],
)
def test_the_example_scripts_go_from_data_to_a_score(name, more, model, tmp_path):
    printed = run(
        needs.ROOT / "examples" / f"{name}.sh",
        needs.DATA / name,
        f"model.name={model}",
        *SHORT,
        "eval.every=0",
        *more,
        cwd=tmp_path,
    )
    assert "first-attempt success" in printed
    assert read_metrics(tmp_path / "runs" / name)[0]["tokens/sampled"] > 0


def test_a_wheel_holds_every_file_and_runs_the_demo_in_an_empty_folder(tmp_path):
    source, site, empty = tmp_path / "source", tmp_path / "site", tmp_path / "empty"
    shutil.copytree(
        needs.ROOT,
        source,
        ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "step-*", "model"),
    )
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-compile",
        "--target",
        site,
        source,
        cwd=tmp_path,
    )

    def files(folder):
        return {
            path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts
        }

    assert files(site / "erl") == files(needs.ROOT / "erl") | {
        Path("recipes", f"{name}.yaml") for name in recipe_names()
    }
    empty.mkdir()
    assert str(site) in run(
        sys.executable, "-c", "import erl.config.load as m; print(m.RECIPES)", cwd=empty, PYTHONPATH=str(site)
    )
    printed = run(site / "bin" / "erl-train", cwd=empty, PYTHONPATH=str(site))
    scores = [step["eval/success"] for step in read_metrics(empty / "runs" / "demo") if "eval/success" in step]
    assert scores[0] < 0.05 < 0.8 < scores[-1]
    assert all(
        part in printed
        for part in ("the lesson that the model wrote", "before training", "runs/demo/report.html", "With a real model")
    )
    probe = json.loads(
        run(site / "bin" / "erl-eval", "demo", "--probe", "--json", "eval.samples=2", cwd=empty, PYTHONPATH=str(site))
    )
    assert probe["probe/helps"]
