import csv
import io

import pytest
from pytest import approx

from erl.report.analysis.experiments import group_runs
from erl.report.analysis.goals import costs_of, default_goal
from erl.report.analysis.intervals import t_quantile
from erl.report.analysis.runs import load_runs
from erl.report.analysis.spreadsheet import csv_of
from erl.report.analysis.state import state_of
from erl.report.analysis.summary import Figure, summary_across, summary_of
from erl.report.analysis.wording import time_span
from tests import needs
from tests.report.folders import reaching, steps, write_run


def loaded(tmp_path, metrics, **more):
    return load_runs([write_run(tmp_path / "run", metrics, **more)])[0]


def seeds(tmp_path, *goal_steps):
    return load_runs(
        [
            write_run(tmp_path / f"s{seed}", reaching(step), settings={"seed": seed})
            for seed, step in enumerate(goal_steps)
        ]
    )


@pytest.mark.parametrize(
    ("facts", "settings", "said"),
    [
        ({"ending": {"reason": "steps"}}, {"train.steps": 40}, "Finished: It ran all of its 40 steps."),
        (
            {"ending": {"reason": "goal"}},
            {"eval.stop_at": 0.7},
            "Finished: Evaluation reached eval.stop_at (70%) at step 40",
        ),
        ({"ending": {"reason": "callback"}}, {}, "Finished: A callback ended it after step 40 of 100."),
        ({"ending": {"reason": "stopped"}}, {}, "Stopped: It was asked to, after step 40 of 100."),
        ({"ending": {"reason": "failed", "message": "http://me:pw@x {is} down"}}, {}, "of 100. http://x {is} down"),
        ({"ending": None}, {}, "Not finished: It was at step 40 of 100"),
        ({"exported_step": 40}, {"eval.stop_at": 0.7}, "Finished: Evaluation reached"),
        ({"exported_step": 40}, {}, "Not finished"),  # train.steps has been raised since
        ({}, {"train.steps": 40}, "Not finished"),  # killed before its model was written
        (
            {"started_from": {"run": "a", "step": 3}, "exports": {"best": {"step": 20}}},
            {},
            "step 3. best/ holds step 20.",
        ),
    ],
)
def test_the_state_says_whether_a_run_is_finished_and_why(tmp_path, facts, settings, said):
    state = state_of(loaded(tmp_path, reaching(40), facts=facts, settings=settings))
    assert said in f"{state.word}: {state.why}"


def test_a_finished_run_of_the_first_release_is_known_as_such():
    (run,) = load_runs([needs.ROOT / "tests" / "fixtures" / "format-1" / "run"])
    assert state_of(run).why == "It ran all of its 2 steps."


def test_figures_have_units_and_tell_of_faults_in_evaluation(tmp_path):
    evaluation = {"eval/success": 0.5, "eval/success_low": 0.3, "eval/success_high": 0.7, "eval/tasks": 20}
    figures = summary_of(loaded(tmp_path, steps(75, evaluation | {"eval/errors": lambda step: 3 * (step == 75)})))
    assert figures["Evaluation now"].detail.splitlines() == [
        "success at step 75",
        "30% to 70%: the 95% interval over 20 tasks",
        "⚠\ufe0e 3 attempts ended by a fault",
    ]
    assert [figures[label].value for label in ("Steps", "Tokens", "Time")] == ["75", "7.5k", "2 min 30 s"]


def test_spans_of_time_carry_over_when_rounded():
    spans = [time_span(seconds) for seconds in (7.451, 99.99, 3599.7, 7199)]
    assert spans == ["7.45 s", "1 min 40 s", "1 h 0 min", "2 h 0 min"]


@pytest.mark.parametrize(("degrees", "table"), [(1, 12.706), (4, 2.776), (5, 2.571), (9, 2.262), (120, 1.980)])
def test_t_quantiles_are_those_of_the_tables(degrees, table):
    assert t_quantile(degrees) == approx(table, abs=1e-3)


def test_an_interval_across_seeds_stays_within_what_is_possible_and_counts_its_runs(tmp_path):
    runs = [*seeds(tmp_path, 10, 10, 99), loaded(tmp_path, [])]
    assert summary_across(runs)["Evaluation now"] == Figure("58%", "0% to 100%, 3 of 4 runs")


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
        stopping = loaded(tmp_path / str(stop_at), reaching(10), settings={"eval.stop_at": stop_at})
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
