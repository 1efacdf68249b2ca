import bz2
import dataclasses
import hashlib
import io
import json
import stat
import tarfile
import zipfile

import huggingface_hub.constants
import pyarrow
import pyarrow.parquet
import pytest

from erl.cli.data import main
from erl.tasks import downloads
from tests import needs
from tests.envs.playing import serving, write_lines

QUESTION = {
    "question": "Where?",
    "answer": "Orlo",
    "supporting_facts": [["Orlo", 0]],
    "context": [["Orlo", ["A town."]]],
}
QUESTIONS = json.dumps([QUESTION]).encode()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ERL_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("ALFWORLD_DATA", raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache"


def zipped(*members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members:
            archive.writestr(name, text)
    return content.getvalue()


def download(name, answer, *flags):
    with serving(answer) as url:
        return main(["download", name, "--mirror", url, *flags])


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_hotpotqa_is_downloaded_once_to_where_the_recipe_looks(cache, capsys):
    asked = []
    for _ in range(2):
        assert download("hotpotqa", lambda path, _: asked.append(path) or (200, QUESTIONS)) == 0
        assert capsys.readouterr().out == f"{cache / 'hotpotqa'}\n"
    assert asked == ["/hotpot_train_v1.1.json", "/hotpot_dev_distractor_v1.json"]
    assert main(["check", "hotpotqa", "--play", "1"]) == 0
    printed = capsys.readouterr()
    assert "env.eval: 1 tasks\n  1 started; the expert won 1, lost 0" in printed.out
    assert "also in env.train" in printed.err


@pytest.mark.parametrize("answer", [(404, b""), (200, b"<html>Moved</html>"), (200, QUESTIONS, 9999)])
def test_a_failed_wrong_or_cut_download_leaves_nothing(cache, capsys, answer):
    assert download("hotpotqa", lambda *_: answer) == 1
    assert "Cannot download hotpot_train_v1.1.json" in capsys.readouterr().err
    assert not list((cache / "hotpotqa").iterdir())


def hub_shard():
    columns = {
        "supporting_facts": {"title": ["Orlo"], "sent_id": [0]},
        "context": {"title": ["Orlo"], "sentences": [["A town."]]},
    }
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"id": "5a", **QUESTION, **columns}]), content)
    return content.getvalue()


def download_from_hub(monkeypatch, answer):
    with serving(answer) as url:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
        return main(["download", "hotpotqa"])


def test_the_hubs_shards_become_the_makers_files(cache, monkeypatch):
    shard = hub_shard()
    checksum = hashlib.sha256(shard).hexdigest()
    parts = downloads.DATA_SETS["hotpotqa"]
    expecting = [dataclasses.replace(part, checksums=dict.fromkeys(part.checksums, checksum)) for part in parts]
    monkeypatch.setitem(downloads.DATA_SETS, "hotpotqa", expecting)
    asked = []
    assert download_from_hub(monkeypatch, lambda path, _: asked.append(path) or (200, shard)) == 0
    assert [path.startswith("/datasets/hotpotqa/hotpot_qa/resolve/") for path in asked] == [True] * 3
    assert files_in(cache / "hotpotqa") == ["hotpot_dev_distractor_v1.json", "hotpot_train_v1.1.json"]
    assert json.loads((cache / "hotpotqa/hotpot_train_v1.1.json").read_text()) == [{"_id": "5a", **QUESTION}] * 2


def test_a_file_with_another_checksum_is_refused(cache, capsys, monkeypatch):
    assert download_from_hub(monkeypatch, lambda *_: (200, hub_shard())) == 1
    assert "does not have the checksum 76d3bb30" in capsys.readouterr().err
    assert files_in(cache) == []


def test_a_download_past_the_limit_is_stopped_and_a_password_is_not_shown(cache, capsys, monkeypatch):
    monkeypatch.setattr(downloads, "MAX_BYTES", 100)
    with serving(lambda *_: (200, QUESTIONS)) as url:
        assert main(["download", "hotpotqa", "--mirror", url.replace("//", "//me:hunter2@")]) == 1
    said = capsys.readouterr().err
    assert "over 100 bytes" in said
    assert "hunter2" not in said


@pytest.mark.parametrize("mirror", ["files", "http://", "http://[", "http://127.0.0.1:port"])
def test_a_mirror_must_be_an_address(capsys, mirror):
    assert main(["download", "hotpotqa", "--mirror", mirror]) == 2
    assert "--mirror must look like" in capsys.readouterr().err


@needs.data
def test_the_real_banking77_files_have_the_known_checksums(cache, monkeypatch):
    with serving(lambda path, _: (200, (needs.DATA / f"banking77{path}").read_bytes())) as url:
        local = [
            dataclasses.replace(part, checksums={f"{url}/{part.name}": checksum})
            for part in downloads.DATA_SETS["banking77"]
            for checksum in part.checksums.values()
        ]
        monkeypatch.setitem(downloads.DATA_SETS, "banking77", local)
        assert main(["download", "banking77"]) == 0
    assert files_in(cache) == ["banking77/test.csv", "banking77/train.csv"]


def test_alfworld_archives_are_merged_into_alfworld_data_and_keep_existing_files(tmp_path, monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path / "alfworld"))
    games = tmp_path / "alfworld" / "json_2.1.1"
    games.mkdir(parents=True)
    (games / "mine").write_text("edited")
    assert (
        download("alfworld", lambda path, _: (200, zipped((f"json_2.1.1/game{path}", ""), ("json_2.1.1/mine", ""))))
        == 0
    )
    assert len(files_in(games / "game")) == 3
    assert (games / "mine").read_text() == "edited"


@pytest.mark.parametrize("kind", ["parent", "absolute", "link", "huge"])
def test_an_unsafe_archive_is_refused_whole(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(downloads, "MAX_BYTES", 10_000)
    link = zipfile.ZipInfo("link")
    link.external_attr = stat.S_IFLNK << 16
    member = {
        "parent": ("../outside", "x"),
        "absolute": (f"{tmp_path}/outside", "x"),
        "link": (link, str(tmp_path)),
        "huge": ("huge", "x" * 10_001),
    }[kind]
    assert download("alfworld", lambda *_: (200, zipped(("fine", "x"), member)), "--out", "games") == 1
    assert files_in(tmp_path) == []


def test_wikipedia_becomes_one_corpus_that_can_be_indexed(capsys):
    pages = [{"title": "Orlo", "text": ["A town.", " It is old."]}, {"title": "Empty", "text": []}]
    part = bz2.compress("".join(json.dumps(page) + "\n" for page in pages).encode())
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:bz2") as archive:
        member = tarfile.TarInfo("enwiki/AA/wiki_00.bz2")
        member.size = len(part)
        archive.addfile(member, io.BytesIO(part))
    assert download("hotpotqa-wikipedia", lambda *_: (200, content.getvalue())) == 0
    corpus = capsys.readouterr().out.strip()
    assert main(["index", "hotpotqa", f"env.options.corpus={corpus}"]) == 0
    assert "1 passages, indexed for bm25" in capsys.readouterr().out


def test_generated_tasks_load_again_and_other_files_are_not_overwritten(tmp_path, capsys):
    assert main(["generate", "frozenlake", "--out", "lake"]) == 0
    assert (
        main(["generate", "frozenlake", "env.train=lake/train.jsonl", "env.eval=lake/eval.jsonl", "--out", "lake"]) == 0
    )
    before = (tmp_path / "lake" / "train.jsonl").read_text()
    assert main(["generate", "frozenlake", "seed=1", "--out", "lake"]) == 2
    assert "holds something else" in capsys.readouterr().err
    assert (tmp_path / "lake" / "train.jsonl").read_text() == before


def test_check_names_a_bad_row_and_exits_2(tmp_path, capsys):
    write_lines(tmp_path / "a.jsonl", [QUESTION, {"question": "?"}])
    assert main(["check", "hotpotqa", "env.train=a.jsonl"]) == 2
    assert "a.jsonl, line 2: no value for answer" in capsys.readouterr().err


@pytest.mark.parametrize(("recipe", "message"), [("frozenlake", "only hotpotqa"), ("hotpotqa", "no passages")])
def test_index_refuses_when_there_is_nothing_to_index(capsys, recipe, message):
    assert main(["index", recipe]) == 2
    assert message in capsys.readouterr().err
