"""A job runs the user's files as they are when it begins."""

import importlib
import os
import subprocess
import sys

import pytest

from erl.system.user_code import forget_edited, import_graph, load_object


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    yield
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


def write(folder, files):
    """All in the same second, so that bytecode cannot tell an edit of the same length."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        os.utime(folder / name, (1e9, 1e9))


def job(place):
    forget_edited([place])
    return load_object(f"{place}:value", "key")()


@pytest.mark.parametrize("place", ["my_main.py", "my_main"])
@pytest.mark.parametrize(
    ("main", "edited"),
    [
        ("def value(): return N\nN = 1", "my_main.py"),
        ("from my_helper import N\ndef value(): return N", "my_helper.py"),
        ("def value():\n    import my_helper\n    return my_helper.N", "my_helper.py"),
        ("from my_package import outer\ndef value(): return outer.N", "my_package/inner.py"),
        ("import my_space.deep\ndef value(): return my_space.deep.N", "my_space/deep.py"),
    ],
)
def test_the_next_job_runs_an_edit_to_the_file_or_to_what_it_imports(tmp_path, place, main, edited):
    files = dict.fromkeys(["my_helper.py", "my_package/inner.py", "my_space/deep.py"], "N = 1")
    files |= {"my_main.py": main, "my_package/__init__.py": "", "my_package/outer.py": "from .inner import N"}
    write(tmp_path, files)
    assert job(place) == 1
    write(tmp_path, {edited: files[edited].replace("N = 1", "N = 2")})
    assert job(place) == 2


def test_another_process_does_not_load_bytecode_from_before_the_edit(tmp_path):
    write(tmp_path, {"my_main.py": "from my_helper import N\ndef value(): return N", "my_helper.py": "N = 1"})
    assert job("my_main.py") == 1
    write(tmp_path, {"my_helper.py": "N = 2"})
    forget_edited(["my_main.py"])
    assert subprocess.check_output([sys.executable, "-c", "import my_main; print(my_main.value())"]) == b"2\n"


def test_a_module_that_is_up_to_date_keeps_its_state(tmp_path):
    main = "from my_helper import calls\ndef value(): calls.append(1); return len(calls)"
    write(tmp_path, {"my_main.py": main, "my_helper.py": "calls = []"})
    assert [job("my_main.py"), job("my_main.py")] == [1, 2]
    write(tmp_path, {"my_main.py": main.replace("return", "return 10 *")})
    assert job("my_main.py") == 30


def test_a_module_that_the_user_imported_is_kept_unless_it_was_edited_since(tmp_path):
    sys.path.append(str(tmp_path))
    for name in ("my_kept", "my_edited"):
        (tmp_path / f"{name}.py").write_text("N = 1\ndef value(): return N")
        importlib.invalidate_caches()
        importlib.import_module(name).N = 5
    later = (tmp_path / "my_edited.py").stat().st_mtime + 5
    os.utime(tmp_path / "my_edited.py", (later, later))
    assert (job("my_kept"), job("my_edited")) == (5, 1)


def test_files_that_share_a_helper_or_only_its_name_each_get_the_right_one(tmp_path):
    main = "from my_helper import N\ndef value(): return N"
    write(tmp_path, dict.fromkeys(["a/my_main.py", "a/my_other.py", "b/my_main.py"], main))
    write(tmp_path, {"a/my_helper.py": "N = 1", "b/my_helper.py": "N = 2"})
    assert [job(place) for place in ("a/my_main.py", "b/my_main.py", "a/my_main.py")] == [1, 2, 1]
    write(tmp_path, {"a/my_helper.py": "N = 3"})
    assert [job("a/my_other.py"), job("a/my_main.py")] == [3, 3]


def test_libraries_are_not_the_users_code_and_nothing_is_run_to_find_that_out(tmp_path):
    main = "import erl, json, yaml, my_helper, my_missing\nfrom .. import x\nraise SystemExit"
    write(tmp_path, {"my_main.py": main, "my_helper.py": "import my_main (", "erl/__init__.py": "", "my_unused.py": ""})
    graph = import_graph(["my_main.py", "yaml", "json", "erl.envs.answers", "my_gone.py"])
    assert {module.name for module in graph} == {"my_main", "my_helper"}


PARSING = """
import ast, gc, time

def parse_at(depth):
    if depth:
        return parse_at(depth - 1)
    return [len(ast.parse("x = [1, [2]]\\n" * 300).body) for _ in range(5)]

gc.callbacks.append(lambda *_: time.sleep(0.001))  # as a finalizer would, it lets another thread run in mid-parse
"""


def test_the_users_code_may_parse_python_on_several_threads(tmp_path):
    (tmp_path / "my_parsing.py").write_text(PARSING)
    script = """
from concurrent.futures import ThreadPoolExecutor
from erl.system.user_code import load_object
parse_at = load_object("my_parsing.py:parse_at", "env.name")
assert list(ThreadPoolExecutor(4).map(parse_at, range(16))) == [[300] * 5] * 16
"""
    subprocess.run([sys.executable, "-c", script], check=True)
