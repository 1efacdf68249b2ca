from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from erl.envs.search.index import Corpus
from erl.envs.search.passages import Passage, read_corpus
from erl.errors import InputError
from tests import needs
from tests.envs.playing import load, play, write_lines

PASSAGES = [
    {"title": "Alû", "text": "A vengeful spirit of Akkadian myth."},
    {"title": "Bicycle", "text": "A vehicle with two wheels and pedals."},
    {"title": "Cardiology", "text": "The branch of medicine that treats the heart."},
]
ENCODER = "intfloat/e5-small-v2"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ERL_CACHE", str(tmp_path / "cache"))


def corpus_of(path):
    return Corpus("corpus", [path], lambda: read_corpus(path))


def is_mapped(folder, name):
    return any(str(folder) in line and line.endswith(name) for line in Path("/proc/self/maps").read_text().splitlines())


def test_published_corpus_layouts_give_the_same_passages(tmp_path):
    contents = [{"id": 1, "contents": f'"{row["title"]}"\n{row["text"]}'} for row in PASSAGES]
    (tmp_path / "dpr.tsv").write_text(
        "id\ttext\ttitle\n" + "".join(f"1\t{row['text']}\t{row['title']}\n" for row in PASSAGES), "utf-8"
    )
    for path in (
        write_lines(tmp_path / "a.jsonl", PASSAGES),
        write_lines(tmp_path / "b.jsonl", contents),
        tmp_path / "dpr.tsv",
    ):
        assert list(corpus_of(path).store) == [Passage(**row) for row in PASSAGES]


def test_bm25_ignores_case_and_accents_and_returns_only_matches(tmp_path):
    search = corpus_of(write_lines(tmp_path / "a.jsonl", PASSAGES)).bm25()
    assert search.find("ALU", 5) == [Passage(**PASSAGES[0])]
    assert [passage.title for passage in search.find("heart wheels pedals", 1)] == ["Bicycle"]
    assert search.find("the of", 5) == search.find("zebra", 5) == []


def test_an_index_is_built_once_mapped_and_renewed_when_its_file_changes(tmp_path, caplog):
    caplog.set_level("INFO", "erl")
    path = write_lines(tmp_path / "a.jsonl", PASSAGES)
    corpus_of(path).bm25()
    search = Corpus("corpus", [path], lambda: pytest.fail("the corpus was read again")).bm25()
    assert caplog.text.count("Indexing") == 1
    assert search.find("heart", 1)
    assert is_mapped(tmp_path, "data.csc.index.npy")
    write_lines(path, PASSAGES[:2])
    assert not corpus_of(path).bm25().find("heart", 1)


def test_a_bad_corpus_names_its_line(tmp_path):
    with pytest.raises(InputError, match=r"a.jsonl, line 4: no value for text"):
        corpus_of(write_lines(tmp_path / "a.jsonl", [*PASSAGES, {"body": "x"}]))


@needs.package("faiss")
def test_dense_search_finds_by_meaning_from_many_threads_over_mapped_vectors(tmp_path):
    questions = write_lines(tmp_path / "questions.jsonl", [{"question": "?", "answer": "x"}])
    options = {"search": "dense", "encoder": ENCODER, "corpus": str(write_lines(tmp_path / "a.jsonl", PASSAGES))}
    source = load(name="hotpotqa", train=questions, options=options)
    search = source.suite.search()
    with ThreadPoolExecutor(3) as threads:
        found = list(threads.map(lambda query: search.find(query, 5), ["angry ghost", "bike", "cardiac doctor"]))
    assert [passages[0] for passages in found] == [Passage(**row) for row in PASSAGES]
    assert len(found[0]) == 3
    assert is_mapped(tmp_path, "exact.faiss")
    assert play(source, "search: bike")[1].observation.startswith("[1] Bicycle")


@needs.package("faiss")
def test_a_large_corpus_is_clustered_and_still_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr("erl.envs.search.dense.EXACT_UP_TO", 10)
    filler = [{"title": f"Year {year}", "text": "A year."} for year in range(1900, 1920)]
    search = corpus_of(write_lines(tmp_path / "a.jsonl", filler + PASSAGES)).dense(ENCODER, probes=2)
    assert search.find("bike", 1)[0].title == "Bicycle"
    assert is_mapped(tmp_path, "clustered.faiss")
