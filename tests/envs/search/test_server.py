import json
import time

import pytest

from erl.envs.runtime.checks import EnvFault
from erl.envs.search.passages import Passage
from erl.envs.search.server import ServerSearch
from erl.errors import InputError, RunError
from tests.envs.playing import load, play, serving, write_lines

DOCUMENT = {"id": "7", "contents": '"Orlo"\nA town.'}
FOUND = 200, json.dumps({"result": [[{"document": DOCUMENT, "score": 0.9}]]}).encode()


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("erl.system.http.FIRST_PAUSE", 0.001)


def source_for(tmp_path, url, **options):
    questions = write_lines(tmp_path / "a.jsonl", [{"question": "Where?", "answer": "Orlo"}])
    return load(name="hotpotqa", train=questions, options={"url": url, **options})


def test_a_search_follows_the_retrieve_convention(tmp_path):
    requests = []
    with serving(lambda path, body: requests.append((path, json.loads(body))) or FOUND) as url:
        assert play(source_for(tmp_path, url), "search: a town")[1].observation == "[1] Orlo: A town."
    assert requests[-1] == ("/retrieve", {"queries": ["a town"], "topk": 5, "return_scores": True})


def test_failures_are_retried_and_documents_may_come_without_scores():
    answers = [(503, b""), (200, b"<html>"), (200, json.dumps({"result": [[DOCUMENT]]}).encode())]
    with serving(lambda *_: answers.pop(0)) as url:
        assert ServerSearch(url, 30, 2).find("x", 5) == [Passage("Orlo", "A town.")]


def test_a_server_that_goes_on_failing_stops_the_run(tmp_path):
    """A broken service must not pass for a lost attempt."""
    answers = [FOUND]
    with serving(lambda *_: answers.pop() if answers else (500, b"")) as url:
        source = source_for(tmp_path, url)
        source.suite.prepare(source.train)
        with pytest.raises(RunError, match=r"failed \(status 500\)\. Start it"):
            play(source, "search: x")


def test_a_silent_server_is_timed_out_before_training(tmp_path):
    with serving(lambda *_: time.sleep(1) or FOUND) as url, pytest.raises(RunError, match="Timeout"):
        source_for(tmp_path, url, timeout=0.05, retries=1).suite.prepare([])


def test_one_query_that_breaks_the_server_costs_only_its_attempt(tmp_path):
    with serving(lambda _, body: (500, b"") if b"odd" in body else FOUND) as url, pytest.raises(EnvFault, match="500"):
        play(source_for(tmp_path, url), "search: odd")


@pytest.mark.parametrize(
    ("url", "message"), [("no scheme", "must look like"), ("http://me:word@127.0.0.1", "password")]
)
def test_a_bad_address_is_refused_unused(tmp_path, url, message):
    with pytest.raises(InputError, match=message):
        source_for(tmp_path, url)
