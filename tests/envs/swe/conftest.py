"""A small repository with two bugs, and its record."""

import json
import shutil
import venv
from pathlib import Path

import pytest

from erl.config.schema import SourceConfig
from erl.envs.swe.records import write_diff
from erl.envs.swe.suite import SweSuite

BUGGY = "def add(a, b):\n    return a - b\n\n\ndef double(a):\n    return a * 3\n\n\ndef negate(a):\n    return -a\n"
FIXED = BUGGY.replace("a - b", "a + b").replace("a * 3", "a * 2")
VISIBLE = "from calc import *\n\n\ndef test_negate():\n    assert negate(1) == -1\n"
HIDDEN = VISIBLE + (
    "\n\ndef test_hidden_add():\n    assert add(1, 2) == 3\n\n\ndef test_hidden_double():\n    assert double(2) == 4\n"
)
RECORD = {
    "instance_id": "acme__calc-1",
    "repo": "acme/calc",
    "problem_statement": "add and double give wrong answers.",
    "patch": write_diff("calc/__init__.py", BUGGY, FIXED),
    "test_patch": write_diff("tests/test_calc.py", VISIBLE, HIDDEN),
    "FAIL_TO_PASS": ["tests/test_calc.py::test_hidden_add", "tests/test_calc.py::test_hidden_double"],
    "PASS_TO_PASS": ["tests/test_calc.py::test_negate"],
}


@pytest.fixture(scope="session")
def repositories(tmp_path_factory):
    root = tmp_path_factory.mktemp("repositories")
    folder = root / RECORD["instance_id"]
    files = {"calc/__init__.py": BUGGY, "tests/test_calc.py": VISIBLE, "setup.cfg": "", ".git/later-commit": FIXED}
    for name, text in files.items():
        (folder / "repo" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "repo" / name).write_text(text)
    venv.create(folder / "venv", symlinks=True)
    _copy_pytest(next((folder / "venv").glob("lib/*/site-packages")))
    return root


def _copy_pytest(site):

    ours = Path(pytest.__file__).parents[1]
    for name in ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments"):
        for path in [ours / name, *ours.glob(f"{name}-*.dist-info")]:
            shutil.copytree(path, site / path.name)
    shutil.copy(ours / "py.py", site)


@pytest.fixture
def record():
    return dict(RECORD)


@pytest.fixture
def make_suite(repositories, record, tmp_path):
    """Builds a suite over `record`, as the test has left it."""

    def make(max_turns=8, **options):
        (tmp_path / "tasks.jsonl").write_text(json.dumps(record) + "\n")
        if "container" not in options:
            options.setdefault("repositories", str(repositories))
        source = SourceConfig("swe", str(tmp_path / "tasks.jsonl"), max_turns=max_turns, options=options)
        return SweSuite("swe", source, "env", 0)

    return make


@pytest.fixture
def start(make_suite):
    """Starts an attempt, with the trainer's trial of the sandbox first if `prepare`."""
    envs = []

    def begin(prepare=False, **settings):
        suite = make_suite(**settings)
        tasks = suite.tasks("train")
        suite.prepare(tasks if prepare else [])
        envs.append(suite.make())
        envs[-1].reset(tasks[0].data)
        return envs[-1]

    yield begin
    for env in envs:
        env.close()
