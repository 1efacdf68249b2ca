import json
import weakref

import pytest

import erl
from erl.cli import evaluate
from erl.runs.history import EVALUATIONS, read_episodes, read_metrics
from erl.training import parts


def test_scores_stay_in_one_column_beside_a_long_name():
    metrics = {"eval/tasks": 4, "eval/errors": 0, "eval/reward": 0.5, "eval/pass@2": 0.5}
    for key in ("eval/success", "eval/short/success", "eval/pick_clean_then_place_in_recep/success"):
        metrics |= {key: 0.5, f"{key}_low": 0.1, f"{key}_high": 0.9}
    _, *rows = evaluate._lines(metrics, 2)
    scores = [row.partition("  (")[0] for row in rows]
    assert len(scores) == 5
    assert len(set(map(len, scores))) == 1


def scored(capsys, *arguments):
    status = evaluate.main([*map(str, arguments), "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_a_run_is_compared_with_its_start_and_its_checkpoint_on_its_own_seeds(settings_for, model, tmp_path, capsys):
    (tmp_path / "even.py").write_text(
        "import erl\n"
        "class Even(erl.Env):\n"
        "    def reset(self, task): return erl.Start('echo', 'sun')\n"
        "    def step(self, text): return erl.Step('over', float(len(text) % 2 == 0), True)\n"
    )
    more = [f"env.name={tmp_path}/even.py:Even", "train={learning_rate: 0.01, guard: false}"]
    more += ["train.steps=2", "run.checkpoint_every=1", "eval.every=1"]
    run = erl.train(erl.load_config(None, settings_for(*more)))
    capsys.readouterr()
    kept = tmp_path / "kept.jsonl"
    for step, old in enumerate([model, run / "checkpoints/step-000001", run]):
        status, metrics = scored(capsys, run, "--against", old, "--min-gain", "-0.99", "--episodes", kept)
        episodes = [json.loads(line) for line in kept.read_text().splitlines()]
        for part, of_step in (("first", 2), ("against", step)):
            stored = read_episodes(run, of_step, EVALUATIONS)
            assert [each[part]["turns"] for each in episodes] == [each["first"]["turns"] for each in stored]
        assert metrics["compare/old_success"] == read_metrics(run)[step]["eval/success"]
        assert metrics["compare/gain"] == pytest.approx(metrics["eval/success"] - metrics["compare/old_success"])
        assert status == 0
    backwards = erl.evaluate(erl.load_config(None, settings_for(*more)), against=run)
    assert backwards["compare/old_success"] == metrics["eval/success"]
    assert read_episodes(run, 0, EVALUATIONS) != read_episodes(run, 2, EVALUATIONS)
    assert evaluate.main([str(run), "--against", str(run), "--min-gain", "0"]) == 1
    printed = capsys.readouterr()
    assert "No clear difference: +0.0 points" in printed.out
    assert "under --min-gain" in printed.err


def test_the_first_model_is_freed_before_the_second_loads(settings_for, model, monkeypatch):
    load = parts.starting_weights
    weights = []

    def load_alone(*arguments, **named):
        assert [each() for each in weights] == [None] * len(weights)
        loaded = load(*arguments, **named)
        weights.append(weakref.ref(next(loaded.model.parameters())))
        return loaded

    monkeypatch.setattr(parts, "starting_weights", load_alone)
    assert erl.evaluate(erl.load_config(None, settings_for()), probe=True, against=model)["compare/gain"] == 0
    assert len(weights) == 2


def test_the_probes_retries_are_kept_with_their_arms(settings_for, tmp_path, capsys):
    _, metrics = scored(capsys, *settings_for(), "--probe", "--episodes", tmp_path / "kept.jsonl")
    episodes = [json.loads(line) for line in (tmp_path / "kept.jsonl").read_text().splitlines()]
    firsts = {(each["task"], each["member"]): each["first"] for each in episodes if "arm" not in each}
    plain = [each for each in episodes if each.get("arm") == "plain"]
    assert len(plain) == metrics["probe/failures"] > 0
    assert all(each["second"]["turns"] and each["first"] == firsts[each["task"], each["member"]] for each in plain)


def test_wrong_flags_are_refused_before_a_model_loads(settings_for, tmp_path, capsys):
    tasks = tmp_path / "tasks.jsonl"
    tasks.write_text('{"task": "mine"}\n')
    for flag, value, words in [
        ("--episodes", tasks, "left alone"),
        ("--episodes", tmp_path, "left alone"),
        ("--episodes", tmp_path / "no/kept.jsonl", "not a folder"),
        ("--against", tmp_path / "gone", "--against: no such folder"),
    ]:
        assert evaluate.main([*settings_for(), flag, str(value)]) == 2
        assert words in capsys.readouterr().err
    for flags in (["--min-gain", "0"], *(["--against", "demo", "--min-gain", gain] for gain in ("5", "nan", "5%"))):
        with pytest.raises(SystemExit):
            evaluate.main([*settings_for(), *flags])
        assert "--min-gain" in capsys.readouterr().err.splitlines()[-1]
