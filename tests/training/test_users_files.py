"""We delete only what we made."""

import json
import shutil

import pytest

import erl
from tests import needs, tiny


@pytest.fixture
def train(settings_for):
    return lambda *more: erl.train(erl.load_config(None, settings_for("algorithm.name=sft", *more)))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_files_inside_our_folders_stay_where_they_are_when_ours_are_replaced(train):
    run = train("run.keep_checkpoints=1")
    shutil.copytree(run / "checkpoints" / "step-000002", run / "checkpoints" / "step-000900")
    shutil.copytree(run / "checkpoints" / "step-000002", run / "checkpoints" / "step-2")
    for name in ("model/README.md", "checkpoints/step-000002/notes.txt"):
        (run / name).write_text("mine")
    before = contents(run / "model")
    train("run.keep_checkpoints=1", "train.steps=3")
    train("run.keep_checkpoints=1", "train.steps=4")
    assert (run / "model" / "README.md").read_text() == "mine"
    assert contents(run / "model").keys() == before.keys()
    assert contents(run / "model") != before
    kept = {path.name: len(contents(path)) for path in (run / "checkpoints").iterdir()}
    assert kept == {"step-000002": 1, "step-000004": 3, "step-000900": 3, "step-2": 3}


@pytest.mark.parametrize("name", ["generation_config.json", "model.safetensors", "pruned.safetensors"])
def test_a_model_that_the_user_has_changed_is_set_aside_whole(train, name, caplog):
    run = train()
    (run / "model.kept").write_text("mine too")
    (run / "model" / name).write_text("mine")
    before = contents(run / "model")
    train("train.steps=3")
    assert contents(run / "model.kept-2") == before
    assert (run / "model.kept").read_text() == "mine too"
    assert "Moved it to model.kept-2" in caplog.text
    assert tiny.tensors(run / "model")


def test_a_users_own_best_folder_is_not_ours_though_it_is_a_copy_of_ours(train):
    run = train()
    before = contents(shutil.copytree(run / "model", run / "best"))
    train("train.steps=3", "run.keep_best=true", "eval={every: 1, samples: 1}")
    assert contents(run / "best.kept") == before
    assert tiny.tensors(run / "best")


def test_a_listing_deletes_nothing_outside_its_folder(train, tmp_path):
    run = train("run.keep_checkpoints=1")
    (tmp_path / "thesis.tex").touch()
    facts = json.loads((run / "run.json").read_text())
    facts["exports"]["model"]["files"]["../../thesis.tex"] = {"bytes": 0, "crc32": 0}
    (run / "run.json").write_text(json.dumps(facts))
    train("run.keep_checkpoints=1", "train.steps=3")
    assert (tmp_path / "thesis.tex").exists()


def test_the_first_releases_model_is_replaced_and_the_users_file_in_it_stays(tmp_path):
    shutil.copytree(needs.ROOT / "tests" / "fixtures" / "format-1", tmp_path, dirs_exist_ok=True)
    run = tmp_path / "run"
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("/fixture", str(tmp_path)))
    (run / "model" / "README.md").write_text("mine")
    before = (run / "model" / "model.safetensors").read_bytes()
    erl.train(erl.load_config(run / "config.yaml", ["train.steps=3"]))
    assert (run / "model" / "README.md").read_text() == "mine"
    assert (run / "model" / "model.safetensors").read_bytes() != before
    assert not list(run.glob("*.kept"))
