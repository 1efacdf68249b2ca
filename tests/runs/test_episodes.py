import json
from dataclasses import replace

from erl.runs.episodes import episode_records
from erl.types import Reply
from tests import made

KEY = "sk-test-5f2c9a41d07be83c"


def test_a_reply_that_repeats_a_secret_is_stored_without_the_ids_that_spell_it(monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", KEY)
    attempt = made.attempt(0, 0, replies=[(5, 6), (7, 8)], seen=[f"denied for {KEY}", "no"])
    repeating = replace(attempt.calls[1], reply=Reply(f"I use {KEY}."))
    episode = made.episode(replace(attempt, calls=(attempt.calls[0], repeating), feedback=KEY))
    (record,) = episode_records([episode], samples=[], trained=[])
    assert KEY not in json.dumps(record)
    turns = [(turn["text"], turn["token_ids"], turn["observation"]) for turn in record["first"]["turns"]]
    assert turns == [("reply", (5, 6), "denied for (hidden)"), ("I use (hidden).", (), "no")]
    assert episode.first.calls[1].completion.ids == (7, 8)
