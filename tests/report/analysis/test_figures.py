import pytest
from pytest import approx

from erl.report.analysis.figures import Figure, summary_across, summary_of, t_quantile
from erl.report.analysis.wording import time_span
from tests.report.folders import loaded, seeds, steps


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
