import csv
import io

import pytest
import yaml
from pytest import approx

from erl.report.analysis.comparison import costs_of, csv_of, default_goal, differing_keys, group_runs
from erl.report.analysis.figures import Figure
from erl.report.analysis.runs import load_runs
from erl.report.page.writing import page_of
from tests.report.folders import reaching, seeds, steps, write_run


def grouped(tmp_path, settings):
    folders = [write_run(tmp_path / name, steps(1), settings=changes) for name, changes in settings.items()]
    return {group.label: [run.name for run in group.runs] for group in group_runs(load_runs(folders))}


def test_seeds_are_one_group_labelled_by_their_names(tmp_path):
    settings = {
        "a": {},
        "b": {"algorithm.name": "rl", "algorithm.memory": False},
        "c": {"seed": 1, "train.steps": 7, "run.checkpoint_every": 3},
    }
    assert grouped(tmp_path, settings) == {"a, c": ["a", "c"], "b": ["b"]}


def test_numbered_runs_have_a_short_label(tmp_path):
    settings = {f"erl-{seed}": {"seed": seed} for seed in (1, 10, 11)}
    settings |= {f"rl/s{seed}": {"algorithm.name": "rl"} for seed in range(7)}
    assert list(grouped(tmp_path, settings)) == ["erl-{1,10,11}", "rl/s{0,1,2,3,4,…}"]


def test_an_option_that_only_one_run_has_sets_it_apart(tmp_path):
    assert list(grouped(tmp_path, {"a": {}, "b": {"env.options": {"side": 4}}})) == ["a", "b"]


def test_under_a_falling_rate_the_length_of_a_run_sets_it_apart(tmp_path):
    falling = {"train.schedule": "cosine"}
    assert list(grouped(tmp_path, {"a": falling, "b": falling | {"train.steps": 7}})) == ["a", "b"]


def test_a_run_from_before_a_setting_existed_has_its_default(tmp_path):
    folders = [write_run(tmp_path / name) for name in ("old", "new")]
    config = yaml.safe_load((folders[0] / "config.yaml").read_text())
    del config["train"]["schedule"], config["run"]["callbacks"]
    (folders[0] / "config.yaml").write_text(yaml.safe_dump(config))
    assert differing_keys(load_runs(folders)) == []


def test_a_branch_is_no_seed_of_its_parent(tmp_path):
    folders = [write_run(tmp_path / "parent", steps(4))]
    for name in ("a", "b"):
        folders.append(write_run(tmp_path / name, steps(4), facts={"started_from": {"run": "parent", "step": 2}}))
    assert [group.label for group in group_runs(load_runs(folders))] == ["parent", "a, b"]


@pytest.mark.parametrize(("digests", "warned"), [((1, 2), False), ((3, 4), True), ((None, None), False)])
def test_an_overlay_warns_of_groups_that_share_no_evaluation(tmp_path, digests, warned):
    folders = [
        write_run(
            tmp_path / f"{name}-{seed}",
            steps(2, {"eval/success": 0.5, "eval/digest": digest}),
            settings={"algorithm.name": name, "seed": seed},
        )
        for name, by_seed in {"erl": (1, 2), "rl": digests}.items()
        for seed, digest in enumerate(by_seed)
    ]
    assert ("Scores that cannot be compared" in page_of(load_runs(folders))) == warned


def test_the_cost_of_a_goal_is_what_was_spent_by_the_first_evaluation_to_reach_it(tmp_path):
    costs = costs_of(seeds(tmp_path, 20, 20, 20, 30, 30), 0.75)  # 24 +- 2.776 * sqrt(30 / 5)
    assert costs == {
        "Reached by": Figure("5 of 5"),
        "Steps": Figure("24", "17 to 31"),
        "Tokens": Figure("2.4k", "1.72k to 3.08k"),
        "Time": Figure("48 s", "34.4 s to 61.6 s"),
    }


def test_a_seed_that_never_gets_there_is_not_left_out_of_the_cost(tmp_path):
    costs = costs_of(seeds(tmp_path, 10, 99), 0.5)
    assert (costs["Reached by"], costs["Steps"]) == (Figure("1 of 2"), Figure("over 25"))


def test_the_usual_goal_is_the_one_that_runs_stop_at_or_else_the_highest_that_all_reach(tmp_path):
    runs = seeds(tmp_path, 10, 20, 99)
    assert (default_goal(runs[:2]), default_goal(runs)) == (0.75, 0.25)
    for stop_at, usual in [(0.33, 0.33), (0.83, 0.25)]:  # the second, no run has reached
        stopping = load_runs([write_run(tmp_path / str(stop_at), reaching(10), settings={"eval.stop_at": stop_at})])[0]
        assert default_goal([*runs, stopping]) == usual


def test_the_csv_has_a_row_for_each_group_and_run_and_no_formula(tmp_path):
    other = write_run(tmp_path / "=1+1, b", reaching(99), settings={"env.options": {"low": -1.5, "name": "@x"}})
    runs = load_runs([*(run.folder for run in seeds(tmp_path, 10, 30)), other])
    rows = list(csv.DictReader(io.StringIO(csv_of(group_runs(runs), 0.75))))
    columns = ("level", "group", "run", "seed", "reached", "tokens_to_goal", "steps_to_goal_low")
    assert [[row[column] for column in columns] for row in rows] == [
        ["group", "s{0,1}", "", "0, 1", "2", "2000", "0"],
        ["run", "s{0,1}", "s0", "0", "1", "1000", ""],
        ["run", "s{0,1}", "s1", "1", "1", "3000", ""],
        ["group", "'=1+1, b", "", "0", "0", "", ""],
        ["run", "'=1+1, b", "'=1+1, b", "0", "0", "", ""],
    ]
    assert float(rows[0]["steps_to_goal_high"]) == approx(20 + 12.706 * 10, abs=0.01)
    assert (rows[-1]["env.options.low"], rows[-1]["env.options.name"]) == ("-1.5", "'@x")
