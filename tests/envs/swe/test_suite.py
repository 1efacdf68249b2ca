import contextlib
import csv
import json

import pytest

from erl.config.load import load_config
from erl.config.schema import SourceConfig
from erl.envs.swe import sandbox
from erl.envs.swe.grading import add_hidden_tests, run_hidden_tests
from erl.envs.swe.suite import SweSuite
from erl.errors import InputError
from tests import needs

pytestmark = needs.program("bwrap")

SAMPLE = needs.DATA / "swe" / "swe_gym_sample.jsonl"


def tasks_of(path, **options):
    return SweSuite("swe", SourceConfig("swe", str(path), options=options), "env", 0).tasks("train")


@needs.data
def test_the_reference_patch_of_a_real_record_earns_1_and_an_empty_one_0(monkeypatch):
    """benchmarks/swe_rewards.py does this for all three. The rebuilt repository is kept in the user's own cache."""
    monkeypatch.delenv("ERL_CACHE", raising=False)
    suite = SweSuite("swe", load_config("swe", [f"env.train={SAMPLE}", "env.max_turns=40"]).env, "env", 0)
    task = next(task for task in suite.tasks("train") if task.id == "getmoto__moto-7365")
    with contextlib.closing(suite.make()) as env:
        env.reset(task.data)
        assert sum(env.step(reply).reward for reply in env.expert()) == 1
        env.reset(task.data)
        assert env.step("submit").reward == 0
    with contextlib.closing(suite.open_sandbox(task.data)) as sandbox:
        add_hidden_tests(sandbox, task.data, 60)
        unpatched = run_hidden_tests(sandbox, task.data, 200)
    assert (unpatched.fixed, unpatched.broken) == (0, 0)


@needs.data
def test_real_records_load_with_their_lists_in_either_form_and_the_unplayable_are_reported(caplog):
    counts = {task.id: len(task.data["FAIL_TO_PASS"]) for task in tasks_of(SAMPLE, container="env")}
    assert (len(counts), counts["getmoto__moto-6709"], counts["dask__dask-9378"]) == (10, 14, 3)
    assert len(tasks_of(SAMPLE)) == 3
    assert "7 of the 10 records" in caplog.text


def test_a_record_saved_as_csv_with_other_line_ends_is_the_same_task(record, tmp_path):
    (tmp_path / "clean.jsonl").write_text(json.dumps(record))
    with (tmp_path / "saved.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([record, [str(value).replace("\n", "\r\n") for value in record.values()]])
    assert tasks_of(tmp_path / "saved.csv", container="env") == tasks_of(tmp_path / "clean.jsonl", container="env")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"test_patch": None}, "line 1: no test_patch"),
        ({"instance_id": "../other"}, "line 1: instance_id may hold only"),
        ({"patch": "not a diff"}, "line 1: patch is not a diff"),
        ({"FAIL_TO_PASS": "[]"}, "line 1: FAIL_TO_PASS is empty"),
        ({"PASS_TO_PASS": "tests/test_a.py"}, "line 1: PASS_TO_PASS must be a list"),
        ({"instance_id": "acme__other-2"}, "have no repository.*env.options.container"),
    ],
)
def test_a_bad_record_is_named(make_suite, record, change, message):
    record |= change
    with pytest.raises(InputError, match=message):
        make_suite().tasks("train")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": "judge"}, "go together"),
        ({"reward": "judge", "judge": "missing.py:rate"}, "env.options.judge: no such file"),
        ({"test_seconds": 600}, "env.timeout must be at least 690"),
        ({"container": "env", "repositories": "folder"}, "Drop it"),
    ],
)
def test_options_that_cannot_work_are_refused(make_suite, options, message):
    with pytest.raises(InputError, match=message):
        make_suite(**options).tasks("train")


def test_tests_that_cannot_run_are_refused_before_every_attempt_earns_0(start, record):
    start(prepare=True)
    record["test_command"] = "python -m no_such_runner"
    with pytest.raises(InputError, match=r"No PASS_TO_PASS test(.|\n)*No module named no_such_runner"):
        start(prepare=True)


def test_the_guides_recipe_names_the_official_image():
    options = SweSuite("swe", load_config("guide/swe").env, "env", 0).options
    words = sandbox.container(options.container, "Project-MONAI__MONAI-1010").words
    assert words[-1] == "docker.io/xingyaoww/sweb.eval.x86_64.project-monai_s_monai-1010:latest"
