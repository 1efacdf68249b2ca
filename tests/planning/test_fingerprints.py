import pytest

import erl
from erl.envs.catalog import load_sources
from erl.planning.fingerprints import fingerprints


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("table", '{"prompt": "Which?", "answer": "GOLD"}'),
        ("hotpotqa", '{"question": "Which?", "answer": "GOLD", "context": [["A title", ["A sentence."]]]}'),
        ("tickets", '{"text": "Where is my card?", "category": "GOLD"}\n{"text": "Hello", "category": "other"}'),
    ],
)
def test_another_gold_answer_gives_another_fingerprint_though_the_task_is_the_same(name, row, tmp_path):
    found = []
    for gold in ("one", "two"):
        (tmp_path / f"{gold}.jsonl").write_text(row.replace("GOLD", gold))
        config = erl.load_config(None, [f"env.name={name}", f"env.train={tmp_path}/{gold}.jsonl"])
        found.append(fingerprints(config, load_sources(config.env, 0, evaluation=False), []))
    assert [key for key in found[0] if found[0][key] != found[1][key]] == ["env.train:gold answer of a task"]
