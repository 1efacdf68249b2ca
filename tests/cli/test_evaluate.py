from erl.cli import evaluate


def test_scores_stay_in_one_column_beside_a_long_name():
    metrics = {"eval/tasks": 4, "eval/errors": 0, "eval/reward": 0.5, "eval/pass@2": 0.5}
    for key in ("eval/success", "eval/short/success", "eval/pick_clean_then_place_in_recep/success"):
        metrics |= {key: 0.5, f"{key}_low": 0.1, f"{key}_high": 0.9}
    _, *rows = evaluate._lines(metrics, 2)
    scores = [row.partition("  (")[0] for row in rows]
    assert len(scores) == 5
    assert len(set(map(len, scores))) == 1
