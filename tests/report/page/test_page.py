import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from erl.errors import InputError
from erl.report.page.writing import write_report
from tests.report.folders import attempt, episode, steps, write_lines, write_run


def data_of(page):
    return json.loads(re.search(r'application/json">(.*?)</script>', page.read_text(), re.DOTALL)[1])


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """2,000 steps of 2 MB each, in the character that takes most room in the page."""
    long = attempt("<" * 2500, turns=100)
    memory = [{"step": step, "source": "swe", "lesson": "<" * 3000} for step in range(1, 2001)]
    episodes = {1: [episode(slot, first=long, second=long) for slot in range(2)]}
    run = write_run(tmp_path_factory.mktemp("long") / "run", steps(2000), episodes, memory)
    for step in range(2, 2001):
        (run / "episodes" / f"step-{step:06d}.jsonl").symlink_to("step-000001.jsonl")
    return run


def test_a_long_run_stays_under_20_mb_and_shows_every_part_of_it(long_run, tmp_path):
    write_report([long_run], tmp_path / "page.html")
    assert (tmp_path / "page.html").stat().st_size < 20e6
    (run,) = data_of(tmp_path / "page.html")["groups"][0]["runs"]
    assert run["episodes"]["steps"] == run["memory"]["admitted"] == 2000
    assert run["memory"]["shown"][-1]["step"] == 2000
    assert {(shown["step"] - 1) // 500 for shown in run["episodes"]["shown"]} == {0, 1, 2, 3}
    assert "characters left out" in run["episodes"]["shown"][0]["first"]["turns"][0]["text"]


def test_many_long_runs_share_the_20_mb(long_run, tmp_path):
    runs = [write_run(tmp_path / str(seed), steps(300), settings={"seed": seed}) for seed in range(12)]
    for run in runs:
        for part in ("episodes", "evaluations"):
            (run / part).symlink_to(long_run / "episodes")
    write_report(runs, tmp_path / "page.html")
    assert (tmp_path / "page.html").stat().st_size < 20e6
    assert all(run["episodes"]["shown"] for run in data_of(tmp_path / "page.html")["groups"][0]["runs"])


@pytest.mark.parametrize("longest", [1, 3000])
def test_an_episode_stays_in_the_page_as_the_run_grows(tmp_path, longest):
    chance = random.Random(0)
    folder = write_run(tmp_path / "run")
    held = set()
    for step in range(1, 131):
        stored = [episode(slot, first=attempt("x" * chance.randint(1, longest), turns=4)) for slot in range(20)]
        write_lines(folder / "episodes" / f"step-{step:06d}.jsonl", stored)
        if step in (1, 2, 7, 41, 42, 130):
            write_lines(folder / "metrics.jsonl", steps(step))
            write_report([folder], tmp_path / "page.html")
            (run,) = data_of(tmp_path / "page.html")["groups"][0]["runs"]
            now = {(shown["step"], shown["slot"]) for shown in run["episodes"]["shown"]}
            assert now >= held
            assert max(now)[0] >= 0.95 * step
            held = now
    assert len(held) < 130 * 20 / 2


@pytest.mark.parametrize(
    ("settings", "cut"), [({}, "text"), ({"rollout.ignore_eos": True}, None), ({"rollout.max_turn_tokens": 1}, None)]
)
def test_a_reply_at_its_limit_is_cut_unless_lengths_are_fixed(tmp_path, settings, cut):
    first = attempt()
    first["turns"][0]["stop"] = "length"
    folder = write_run(tmp_path / "run", steps(1), {1: [episode(first=first)]}, settings=settings)
    write_report([folder], tmp_path / "page.html")
    (run,) = data_of(tmp_path / "page.html")["groups"][0]["runs"]
    assert run["episodes"]["shown"][0]["first"]["turns"][0].get("cut") == cut


def test_a_failed_write_leaves_the_earlier_page_and_nothing_else(tmp_path, monkeypatch):
    run, output = write_run(tmp_path / "run", steps(2)), tmp_path / "out" / "page.html"
    output.parent.mkdir()
    output.write_text("earlier")

    def fill_the_disk(path, content):
        with path.open("wb") as file:
            file.write(content[:100])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        write_report([run], output)
    assert [path.read_text() for path in output.parent.iterdir()] == ["earlier"]


def test_credentials_in_the_config_stay_out_of_the_page(tmp_path):
    settings = {"sampler.url": "http://me:hunter2@localhost:1", "env.options": {"api_key": "hunter2"}}
    write_report([write_run(tmp_path / "run", steps(1), settings=settings)], tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "http://localhost:1" in page
    assert "hunter2" not in page


def test_a_line_that_is_no_episode_names_its_file(tmp_path):
    run = write_run(tmp_path / "run", steps(1), {1: [{"task": "a", "first": 3}]})
    with pytest.raises(InputError, match=r"step-000001\.jsonl"):
        write_report([run], tmp_path / "page.html")


def test_the_report_imports_neither_torch_nor_the_trainer():
    imports = "import sys, erl.report.page.writing, erl.terminal.display"
    code = imports + "; print({'torch', 'erl.training.step.trainer'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
