import itertools

import pytest

from erl.errors import InputError
from erl.runs.history import (
    FORMAT,
    check_run,
    episode_steps,
    episodes_path,
    read_episodes,
    read_memory,
    read_metrics,
    sample_episodes,
    shareable_settings,
)
from tests.report.folders import episode, steps, write_lines, write_run


def test_a_run_folder_gives_its_run_json(tmp_path):
    assert check_run(write_run(tmp_path / "run")) == {"format": FORMAT}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 2}', "format 2.*Upgrade erl"),
        ('{"format": "1"}', "run.json: expected an object"),
        ("[]", "run.json: expected an object"),
        ('{\n"format": }', "run.json, line 2"),
    ],
)
def test_a_newer_or_damaged_run_json_is_refused(tmp_path, text, message):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(InputError, match=message):
        check_run(tmp_path)


def test_a_folder_of_runs_is_refused_with_the_runs_inside_it(tmp_path):
    write_run(tmp_path / "inner")
    with pytest.raises(InputError, match=r"no run\.json.*inner"):
        check_run(tmp_path)


def test_files_not_yet_written_hold_nothing(tmp_path):
    assert read_metrics(tmp_path) == read_memory(tmp_path) == episode_steps(tmp_path) == []
    assert list(sample_episodes(tmp_path, 1, 4)) == []


def test_a_last_line_cut_anywhere_is_left_out(tmp_path):
    last = '{"step": 2, "note": "né"}'.encode()
    for cut in range(len(last)):
        (tmp_path / "metrics.jsonl").write_bytes(b'{"step": 1}\n' + last[:cut])
        assert read_metrics(tmp_path) == [{"step": 1}]


def test_a_file_saved_by_an_editor_reads_the_same(tmp_path):
    (tmp_path / "metrics.jsonl").write_bytes(b'\xef\xbb\xbf{"step": 1}\r\n\r\n{"step": 2}')
    assert read_metrics(tmp_path) == [{"step": 1}, {"step": 2}]


@pytest.mark.parametrize("line", [b'{"step": ', b"[1]", b'{"loss": 1}', b"\xff\xfd\xfc"])
def test_a_damaged_line_is_named(tmp_path, line):
    (tmp_path / "metrics.jsonl").write_bytes(b'{"step": 1}\n' + line + b'\n{"step": 3}\n')
    with pytest.raises(InputError, match=r"metrics\.jsonl, line 2"):
        read_metrics(tmp_path)


def test_episodes_are_listed_and_read_by_step(tmp_path):
    run = write_run(tmp_path / "run", steps(2), {10: [episode(0), episode(1)], 2: [episode(2)], 1_000_000: []})
    (run / "episodes" / "step-copy.jsonl").touch()
    assert episode_steps(run) == [2, 10, 1_000_000]
    assert read_episodes(run, 10) == [episode(0), episode(1)]


def test_the_first_few_of_a_sample_already_span_the_file(tmp_path):
    write_lines(episodes_path(tmp_path, 1), map(episode, range(400)))
    slots = [found["slot"] for found in sample_episodes(tmp_path, 1, 16)]
    assert len(slots) == len(set(slots)) == 16
    assert {slot // 100 for slot in slots[:5]} == {0, 1, 2, 3}


def test_a_sample_of_a_small_file_is_all_of_its_whole_lines(tmp_path):
    path = episodes_path(tmp_path, 1)
    write_lines(path, map(episode, range(6)))
    path.write_bytes(path.read_bytes()[:-20])
    assert sorted(found["slot"] for found in sample_episodes(tmp_path, 1, 16)) == [0, 1, 2, 3, 4]


def test_a_sample_names_the_damaged_line_that_it_meets(tmp_path):
    path = episodes_path(tmp_path, 1)
    path.parent.mkdir()
    path.write_text('{"slot": 0}\n{"slot": 1}\n{"slot": 2 \n{"slot": 3}\n')
    with pytest.raises(InputError, match=r"step-000001\.jsonl, line 3"):
        list(itertools.islice(sample_episodes(tmp_path, 1, 4), 4))


def test_shareable_settings_are_flat_and_hold_no_credentials():
    config = {
        "rollout": {"max_turn_tokens": 8},
        "sampler": {"url": "http://me:pass@localhost:8000/v1"},
        "env": {"options": {"judge_api_key": "abc", "hf_token": "abc", "answer_key": "answer"}},
    }
    assert shareable_settings(config) == {
        "rollout.max_turn_tokens": 8,
        "sampler.url": "http://localhost:8000/v1",
        "env.options.judge_api_key": "(hidden)",
        "env.options.hf_token": "(hidden)",
        "env.options.answer_key": "answer",
    }
