import pytest

import erl
from erl.envs.catalog import load_sources
from erl.errors import InputError
from tests.envs.playing import load, write_lines


def table(path, *prompts):
    return str(
        write_lines(path, [{"id": f"{path.stem}{at}", "prompt": text, "answer": 1} for at, text in enumerate(prompts)])
    )


def test_duplicates_are_kept_and_reported_by_line(tmp_path, caplog):
    assert len(load(name="table", train=table(tmp_path / "a.jsonl", "x", "y", "x")).train) == 3
    assert f"are duplicates ({tmp_path}/a.jsonl, line 3 repeats {tmp_path}/a.jsonl, line 1)" in caplog.text


def test_overlap_is_found_by_content_not_by_id(tmp_path, caplog):
    train = table(tmp_path / "a.jsonl", "x", "y")
    load(name="table", train=train, eval=table(tmp_path / "b.jsonl", "z"))
    assert not caplog.text
    load(name="table", train=train, eval=table(tmp_path / "b.jsonl", "z", "y"))
    assert "1 of the 2 tasks of env.eval are also in env.train" in caplog.text
    assert "b.jsonl, line 2" in caplog.text


def test_the_fingerprint_follows_the_tasks_and_their_order_not_the_path(tmp_path):
    first, moved, swapped = (
        load(name="table", train=table(tmp_path / f"{name}.jsonl", *prompts)).fingerprint
        for name, prompts in [("a", "xy"), ("b", "xy"), ("c", "yx")]
    )
    assert first == moved != swapped


def test_a_mixture_names_its_sources_and_weight_zero_only_evaluates(tmp_path):
    mix = {
        "sums": {"name": "table", "train": table(tmp_path / "a.jsonl", "x", "y"), "weight": 3},
        "held": {"name": "table", "eval": table(tmp_path / "b.jsonl", "z"), "weight": 0},
    }
    sources = load_sources(erl.load_config(None, {"env.mix": mix}).env, 0)
    assert [task.source for task in sources["sums"].train + sources["held"].eval] == ["sums", "sums", "held"]
    assert sources["sums"].eval == sources["held"].train == []


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"name": "tabel"}, "env.mix.one.name: no environment 'tabel'. Did you mean table"),
        ({"name": "table"}, "env.mix.one.train: table has no training tasks"),
        ({"name": "table", "options": {"rewrd": "f1"}}, "Did you mean env.mix.one.options.reward"),
    ],
)
def test_an_error_in_a_mixture_names_its_entry(entry, message):
    with pytest.raises(InputError, match=message):
        load_sources(erl.load_config(None, {"env.mix.one": entry}).env, 0)


def test_overlap_is_found_across_a_mixture_and_whatever_the_system_prompt(tmp_path, caplog):
    rows = [{"question": "Y ", "answer": 1, "system": "Be brief."}, {"question": "z", "answer": 1}]
    mix = {
        "held": {"name": "table", "eval": str(write_lines(tmp_path / "b.jsonl", rows)), "weight": 0},
        "sums": {"name": "table", "train": table(tmp_path / "a.jsonl", "x", "y")},
    }
    held = load_sources(erl.load_config(None, {"env.mix": mix}).env, 0)["held"]
    assert held.trained_on == {held.eval[0].id}
    assert "1 of the 2 tasks of env.mix.held.eval are also in env.mix.sums.train" in caplog.text


def test_a_prompt_that_all_tasks_share_makes_no_overlap(tmp_path):
    files = {
        split: str(write_lines(tmp_path / f"{split}.jsonl", [{"prompt": "Echo.", "words": each} for each in words]))
        for split, words in {"train": ["sun", "moon"], "eval": ["star", "moon"]}.items()
    }
    source = load(name="tests.echo:Echo", **files)
    assert source.trained_on == {source.eval[1].id}


def test_overlap_is_found_in_whatever_order_the_options_are_written(tmp_path):
    file = str(write_lines(tmp_path / "a.jsonl", [{"layout": ["SG"]}]))
    mix = {
        "held": {"name": "frozenlake", "eval": file, "weight": 0, "options": {"hints": True, "eval_tasks": 0}},
        "lake": {"name": "frozenlake", "train": file, "options": {"eval_tasks": 0, "hints": True}},
    }
    assert load_sources(erl.load_config(None, {"env.mix": mix}).env, 0)["held"].trained_on == {"eval-0"}
