import contextlib
import io
import os
import pty
import re
import subprocess
import sys

import pytest

from erl.report import display
from erl.report.display import Display, show_episode
from tests import needs
from tests.report.folders import HOSTILE, attempt, episode, hostile_episode, reflection, steps

LIVE = """
import logging, time
from erl.cli.command import run_command
from erl.report.display import Display
from tests.report.folders import HOSTILE, steps

def train():
    with Display(4, 1, "a [title]") as display:
        display.step({"step": 0, "eval/success": 0.125}, None)
        display.phase("collect", 3, 8)
        logging.getLogger("erl").warning("mind [/this] \\x1b[31m")
        time.sleep(0.6)
        for metrics in steps(2):
            display.step(metrics, HOSTILE[-80:] if metrics["step"] == 1 else None)
        raise KeyboardInterrupt

run_command(train)
"""


def on_a_terminal(code, stderr=None):
    ours, theirs = pty.openpty()
    environment = {"TERM": "xterm", "COLUMNS": "160", "PYTHONUTF8": "1"}
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=theirs, stderr=stderr or theirs, env=environment, cwd=needs.ROOT
    ):
        os.close(theirs)
        output = b""
        with contextlib.suppress(OSError):  # how a terminal says that its last writer has gone
            while chunk := os.read(ours, 65536):
                output += chunk
    os.close(ours)
    return output.decode()


def test_a_terminal_gets_the_live_display_with_warnings_and_lessons_as_text():
    raw = on_a_terminal(LIVE)
    shown = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", raw)
    assert re.search(r"collect .* 3/8", shown)
    assert re.search(r"\rwarning: mind \[/this\] \\x1b\[31m\r\n", shown)
    last_frame = shown.rpartition("a [title]")[2]
    for pattern in ("step 2/4", r"first attempts .* 50%", r"retries .* 25%", r"12% at step 0", "50 tokens/s"):
        assert re.search(pattern, last_frame)
    assert r"[bold red]loud[/] [/nothing] :smile: \x1b[31mred\x1b]0;title\x07" in last_frame
    assert "\x1b]" not in raw
    assert raw.rindex("\x1b[?25h") > raw.rindex("\x1b[?25l")  # the cursor is back after an interrupt


def test_warnings_stay_on_a_redirected_standard_error(tmp_path):
    with (tmp_path / "log").open("w") as log:
        assert "warning" not in on_a_terminal(LIVE, stderr=log)
    assert "warning: mind [/this]" in (tmp_path / "log").read_text()


def test_plain_lines_take_time_left_from_the_steps_of_this_start(capsys, monkeypatch):
    monkeypatch.setattr(display.time, "monotonic", iter([0, 10, 30]).__next__)
    with Display(20, 11, "resumed") as shown:
        shown.phase("collect", 1, 2)
        shown.step(steps(11)[-1], "Go\nright.")
        shown.step(steps(12, {"success/retry": None, "eval/success": 0.75})[-1], "Go\nright.")
    assert capsys.readouterr().out.splitlines() == [
        "resumed",
        "step 11/20  first 50%  retry 25%  50 tokens/s  1:30 left  lesson: Go right.",
        "step 12/20  first 50%  eval 75%  50 tokens/s  2:00 left",
    ]


def test_the_evaluation_before_training_does_not_count_towards_time_left(capsys, monkeypatch):
    monkeypatch.setattr(display.time, "monotonic", iter([0, 500, 502]).__next__)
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


def test_an_episode_is_shown_in_the_order_that_it_happened(capsys):
    show_episode(episode(first=attempt(turns=30)))
    out = capsys.readouterr().out
    assert re.search(r"failed.*> Left.*22 more turns.*You fell.*Go right.*succeeded.*> Right", out, re.DOTALL)
    assert len(out.splitlines()) < 20


@pytest.mark.parametrize(("written", "last"), [(None, "feedback"), (reflection("Hm", lesson=None), "no lesson in")])
def test_an_episode_may_stop_short_of_a_retry(capsys, written, last):
    show_episode(episode(reflection=written, second=None))
    assert capsys.readouterr().out.splitlines()[-1].startswith(last)


def test_markup_and_escapes_in_an_episode_show_as_text(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(2 * len(HOSTILE)))
    show_episode(hostile_episode())
    out = capsys.readouterr().out
    assert "\x1b" not in out
    assert r"{{ 7*7 }} {% raw %} ${x} [bold red]loud[/] [/nothing] :smile: \x1b[31mred" in out
