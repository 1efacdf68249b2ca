import subprocess
import sys

from erl.envs.swe.grading import Status, hidden_test_command, read_statuses
from erl.envs.swe.records import write_diff


def output_of(folder, *arguments):
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    words = [sys.executable, *arguments]
    return subprocess.run(
        words, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ).stdout.decode()


def test_pytest_names_are_found_whole_or_cut_at_a_space(tmp_path, record):
    (tmp_path / "test_a.py").write_text(
        "import pytest\n"
        "@pytest.mark.parametrize('text', ['good one', 'mixed good', 'mixed bad'])\n"
        "def test_text(text): assert 'good' in text\n"
        "@pytest.fixture\n"
        "def leaky(): yield; raise OSError\n"
        "def test_teardown(leaky): pass\n"
    )
    (tmp_path / "test_b.py").write_text("import missing_until_fixed\n")
    record |= {
        "test_command": "",
        "FAIL_TO_PASS": ["test_b.py::test_new"],
        "PASS_TO_PASS": ["test_a.py::test_text[good"],
    }
    assert read_statuses(output_of(tmp_path, *hidden_test_command(record).split()[1:])).items() >= {
        ("test_a.py::test_text[good one]", Status.PASSED),
        ("test_a.py::test_text[good", Status.PASSED),
        ("test_a.py::test_text[mixed", Status.FAILED),
        ("test_a.py::test_teardown", Status.FAILED),
    }


def test_unittest_names_are_found_as_django_records_hold_them(tmp_path):
    (tmp_path / "cases.py").write_text(
        "import unittest\n"
        "class Cases(unittest.TestCase):\n"
        "    def test_bad(self): self.fail()\n"
        "    def test_noisy(self): print('chatter', flush=True)\n"
        "    def test_skipped(self): self.skipTest('no')\n"
        "    def test_told(self): 'It has a docstring.'\n"
    )
    statuses = read_statuses(output_of(tmp_path, "-m", "unittest", "-v", "cases"))
    assert statuses["test_bad (cases.Cases.test_bad)"] is Status.FAILED
    assert statuses["test_noisy (cases.Cases.test_noisy)"] is Status.PASSED
    assert statuses["It has a docstring."] is Status.PASSED
    assert "test_skipped (cases.Cases.test_skipped)" not in statuses


def test_sympy_names_are_found():
    output = "sympy/core/tests/test_a.py[3] \ntest_one ok\ntest_two F\ntest_three ok                [FAIL]\n"
    assert read_statuses(output) == {"test_one": Status.PASSED, "test_two": Status.FAILED, "test_three": Status.PASSED}


def test_django_runs_the_modules_of_its_tests(record):
    record |= {
        "repo": "django/django",
        "test_command": "",
        "test_patch": write_diff("tests/queries/test_q.py", "a\n", "b\n") + write_diff("tests/data.txt", "a\n", "b\n"),
        "FAIL_TO_PASS": ["test_or (lookup.tests.LookupTests)", "A docstring; not a name."],
    }
    assert hidden_test_command(record).endswith("--parallel 1 lookup.tests queries.test_q")
