import contextlib
import io
import itertools
import types

import pytest

from erl.terminal import display
from erl.terminal.display import Display, Goal
from tests.report.folders import steps


@pytest.fixture
def clock(monkeypatch):
    """Sets the times at which the display is made and its steps end."""

    def tell(times):
        monkeypatch.setattr(display, "time", types.SimpleNamespace(monotonic=iter(times).__next__))

    return tell


def test_plain_lines_take_time_left_from_the_steps_of_this_start(capsys, clock):
    clock([0, 10, 30])
    with Display(20, 11, "resumed") as shown:
        shown.step(steps(11)[-1], "Go\nright.")
        shown.step(steps(12, {"success/retry": None, "eval/success": 0.75})[-1], "Go\nright.")
    assert capsys.readouterr().out.splitlines() == [
        "resumed",
        "step 11/20  first 50%  retry 25%  50 tokens/s  1:30 left  lesson: Go right.",
        "step 12/20  first 50%  eval 75%  50 tokens/s  2:00 left",
    ]


def test_the_evaluation_before_training_does_not_count_towards_time_left(capsys, clock):
    clock([0, 500, 502])
    with Display(3, 1, "sft") as shown:
        shown.step({"step": 0, "eval/success": 0.0}, None)
        shown.step({"step": 1, "loss": 2.5, "tokens/trained": 4000, "time/step": 2.0}, None)
    assert capsys.readouterr().out.splitlines()[1:] == [
        "step 0/3  eval 0%",
        "step 1/3  loss 2.5  2,000 tokens/s  0:04 left",
    ]


def test_a_lesson_that_the_output_cannot_encode_does_not_end_the_run():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    with contextlib.redirect_stdout(stream), Display(1, 1, "run") as shown:
        shown.step(steps(1)[0], "go →\x1b[2J")
    assert stream.buffer.getvalue().endswith(b"lesson: go \\u2192\\x1b[2J\n")


@pytest.mark.parametrize(
    ("successes", "left"),
    [
        ([0.5], "at most 16:29 left"),
        ([0.5, 0.5, 0.25], "at most 16:09 left"),
        ([0.0, 0.125, 0.25, 0.375], "about 0:39 left"),  # 87.5% would be the fourth evaluation from here
        ([0.0, 0.001, 0.002], "at most 16:09 left"),  # at that rate the last step comes first
    ],
)
def test_time_left_allows_for_the_goal(capsys, clock, successes, left):
    clock(itertools.count())
    earlier = [{"step": 10 * number, "eval/success": success} for number, success in enumerate(successes, 1)]
    step = earlier[-1]["step"] + 1
    with Display(1000, step, "run", Goal(0.8, every=10), earlier) as shown:
        shown.step({"step": step}, None)
    assert capsys.readouterr().out.splitlines()[-1] == f"step {step}/1000  {left}"


def test_no_time_is_left_once_the_goal_is_reached(capsys):
    with Display(1000, 1, "run", Goal(0.8, every=1)) as shown:
        shown.step({"step": 1, "eval/success": 0.8}, None)
    assert capsys.readouterr().out.splitlines()[-1] == "step 1/1000  eval 80%"


def test_a_choice_of_retry_is_said_when_it_changes(capsys):
    grounds = {"auto/searching": 0, "auto/yield/none": 0.5, "auto/yield/feedback": 0.25, "auto/won/feedback": 0.1}
    paying = {"auto/yield/feedback": 2, "auto/won/feedback": 0.75, "auto/chosen/feedback": 1}
    with Display(4, 1, "auto") as shown:
        for step, metrics in enumerate([{"auto/searching": 1}, grounds, grounds, grounds | paying], 1):
            shown.step({"step": step} | metrics, None)
    gain = "of lost tasks, so a thousand tokens give {} tasks a gradient, against 0.5 with no retry"
    assert [line for line in capsys.readouterr().out.splitlines() if "chose" in line] == [
        "auto chose each lesson in turn: too few tasks have given a gradient yet",
        f"auto chose no retry: the best, feedback, wins 10% {gain.format(0.25)}",
        f"auto chose feedback: it wins 75% {gain.format(2)}",
    ]
