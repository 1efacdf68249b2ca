"""The docs, the examples, the list of benchmarks and the wheel."""

import json
import os
import re
import shlex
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
DOCS = needs.ROOT / "docs"
PAGES = [needs.ROOT / "README.md", needs.ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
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
    assert generated == (DOCS / "configuration.md").read_text(), "run `make docs`"


def anchors(page):
    """As GitHub makes them of a page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_docs_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    table = (needs.ROOT / "README.md").read_text().partition("## Docs")[2]
    assert sorted(re.findall(r"\(docs/(.*?)\)", table)) == sorted(page.name for page in DOCS.glob("*.md"))


def test_the_pages_that_the_code_names_exist():
    files = [file for folder in ("erl", "configs") for file in (needs.ROOT / folder).rglob("*.*")]
    sources = [file.read_text() for file in files if file.suffix in (".py", ".yaml")]
    named = {name for source in sources for name in re.findall(r"docs/([\w-]+\.md)", source)}
    assert named <= {page.name for page in DOCS.glob("*.md")}


def test_the_tutorial_goes_from_its_first_command_to_a_model_that_answers(model, tmp_path):
    """Each recipe gets a tiny model and one short step. The install, a `bash` block, is how the tests got here."""
    page = (DOCS / "tutorial.md").read_text()
    shortened = shlex.join([f"model.name={model}", *SHORT, "env.max_turns=6"])  # Paint has six turns
    printed = {}
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
        loads_a_recipe = re.match(r"erl-(train|eval) (?!runs/)", line)
        printed[line] = run("bash", "-c", f"{line} {shortened}" if loads_a_recipe else line, cwd=tmp_path)
    assert printed["echo billing | erl-play helpdesk"] in page
    assert (tmp_path / "report.html").exists()
    assert (tmp_path / "runs" / "helpdesk" / "report.html").exists()
    (program,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    run(sys.executable, "-c", program, cwd=tmp_path)


def test_the_commands_for_the_papers_experiments_load():
    from erl.envs.catalog import open_suites

    commands = re.findall(r"`erl-train ((?:paper|guide)/[^`]*)`", (DOCS / "configuration.md").read_text())
    assert len(commands) >= 14
    for recipe, *overrides in map(shlex.split, commands):
        open_suites(erl.load_config(recipe, overrides).env, 0)


def test_the_benchmarks_that_are_listed_are_those_that_the_docs_cite():
    docs = "".join(page.read_text() for page in PAGES) + (needs.ROOT / "Makefile").read_text()
    in_commands = set(re.findall(r"python -m benchmarks ([a-z][\w/]*)", docs))
    in_tables = set(re.findall(r"\| `(\w+)[^`]*` \|$", docs, re.MULTILINE))
    listing = run(sys.executable, "-m", "benchmarks", cwd=needs.ROOT).rpartition("\n\n")[2]
    assert in_commands <= {line.split()[0] for line in listing.splitlines()} <= in_commands | in_tables


@needs.package("openai")
@needs.package("psutil")
def test_every_benchmark_imports_and_prints_its_help():
    """In one process, which imports torch once."""
    program = """
import contextlib
from benchmarks.__main__ import NAMES, run

for name in NAMES:
    with contextlib.suppress(SystemExit):
        run(name, ["--help"])
print(len(NAMES))
"""
    printed = run(sys.executable, "-c", program, cwd=needs.ROOT)
    assert printed.count("usage: ") == int(printed.split()[-1])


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
