import math

import numpy as np
import pytest

from erl.report.page.curves import charts_of, clock_of, evenly, series_of, thinned
from tests.report.folders import loaded, steps


def test_thinning_keeps_the_ends_and_averages_between_them():
    assert thinned(np.array([9.0, 1, 3, 5, 7, 0]), 4).tolist() == [9, 2, 6, 0]


@pytest.mark.parametrize("length", [240, 241, 2001])
def test_thinned_steps_still_ascend(length):
    kept = thinned(np.arange(length), 240)
    assert (len(kept), kept[0], kept[-1]) == (240, 0, length - 1)
    assert (np.diff(kept) > 0).all()


def test_even_indices_favour_the_latest():
    assert (evenly(9, 3), evenly(9, 1), evenly(2, 5), evenly(0, 5)) == ([0, 4, 8], [8], [0, 1], [])


def test_the_clock_sums_sampled_and_trained_tokens_and_step_time(tmp_path):
    run = loaded(tmp_path, [{"step": 0, "eval/success": 0.0, "time/eval": 9.0}, *steps(2, {"time/eval": 9.0})])
    assert clock_of(run, 10) == {"steps": [0, 1, 2], "tokens": [0, 100, 200], "time": [0, 2, 4]}


def test_values_that_are_null_or_not_finite_are_not_drawn(tmp_path):
    run = loaded(tmp_path, steps(5, {"kl": {1: 0.5, 2: None, 3: math.nan, 4: math.inf, 5: 0.25}.get}))
    assert series_of(run, ["kl", "absent"], 10) == {"kl": {"steps": [1, 5], "values": [0.5, 0.25]}}


def test_a_term_that_never_enters_the_loss_gets_no_line(tmp_path):
    run = loaded(tmp_path, steps(2, {"loss/distill": lambda step: step - 1, "loss/on_policy": 0.0}))
    (chart,) = [chart for chart in charts_of([run]) if chart.title == "Loss"]
    assert list(chart.lines) == ["loss", "loss/distill"]


def test_each_evaluation_set_gets_a_line(tmp_path):
    run = loaded(tmp_path, steps(1, {"eval/success": 0.5, "eval/small/success": 1.0, "eval/large/success": 0.0}))
    (chart,) = [chart for chart in charts_of([run]) if chart.title == "Success by set"]
    assert chart.lines == {"eval/large/success": "large", "eval/small/success": "small"}


def test_any_term_of_the_loss_and_any_metric_of_the_environment_is_drawn(tmp_path):
    new = {"loss/teacher": 0.1, "no_signal/teacher": 0.0, "env/tidy": 1.0, "eval_env/tidy": 0.5, "eval_env/right": 0.0}
    charts = {chart.title: chart.lines for chart in charts_of([loaded(tmp_path, steps(2, new))])}
    assert charts["Loss"]["loss/teacher"] == charts["Groups with no signal"]["no_signal/teacher"] == "teacher"
    assert charts["tidy"] == {"env/tidy": "training", "eval_env/tidy": "evaluation"}
    assert charts["right"] == {"eval_env/right": "evaluation"}


@pytest.mark.parametrize(("rate", "drawn"), [(1e-6, False), (lambda step: 1e-6 / step, True)])
def test_the_learning_rate_is_drawn_if_it_changes(tmp_path, rate, drawn):
    run = loaded(tmp_path, steps(2, {"learning_rate": rate}))
    assert ("Learning rate" in [chart.title for chart in charts_of([run])]) is drawn
