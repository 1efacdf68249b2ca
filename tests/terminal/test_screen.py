"""Each program here stays in a phase until the test, having seen what it waits for, sends a line."""

import os
import re
import subprocess
import sys
import textwrap

import pytest

from tests import needs
from tests.terminals import Terminal

PRELUDE = """
import logging, os, signal, subprocess, sys
from erl.cli.command import run_command
from erl.terminal.display import Display
from erl.terminal.screen import reader_gone
from erl.system.progress import progress_hidden, report_progress
from tests.report.folders import HOSTILE, steps

log = logging.getLogger("erl")
wait = sys.stdin.readline
"""

TRAINING = r"""
with Display(4, 1, "a [title]") as display:
    display.step({"step": 0, "eval/success": 0.125}, None)
    report_progress("collecting", 3, 8)
    log.warning("mind [/this] \x1b[31m")
    wait()
    for metrics in steps(2):
        display.step(metrics, HOSTILE[-80:] if metrics["step"] == 1 else None)
    raise KeyboardInterrupt
"""


def command(body):
    code = f"{PRELUDE}\ndef work():\n{textwrap.indent(textwrap.dedent(body), '    ')}\nsys.exit(run_command(work))"
    return [sys.executable, "-c", code]


def started(body, **streams):
    return Terminal(command(body), stdin=subprocess.PIPE, **streams)


def go_on(terminal):
    terminal.process.stdin.write(b"\n")
    terminal.process.stdin.flush()


def test_a_command_that_says_nothing_for_long_keeps_moving_and_leaves_only_what_it_printed():
    body = """
        wait()
        print('{"a": 1}')
        report_progress("updating", 2, 7)
        wait()
        log.info("done")
    """
    with started(body) as terminal:
        terminal.wait_for(r"starting 0:0[1-9]")
        go_on(terminal)
        terminal.wait_for(r'\{"a": 1\}\n\n. updating .* 2/7 0:0[1-9]')
        go_on(terminal)
        assert terminal.finish() == 0
        assert terminal.seen == '{"a": 1}\ndone'


def test_training_has_a_panel_with_warnings_above_it_and_lessons_as_text():
    with started(TRAINING) as terminal:
        terminal.wait_for(r"(?s)^warning: mind \[/this\] \\x1b\[31m\n\na \[title\]\n.*collecting .* 3/8")
        go_on(terminal)
        assert terminal.finish() == 1
    seen = terminal.seen
    assert seen.count("a [title]") == 1
    assert "collecting" not in seen
    for pattern in ("step 2/4", r"first attempts .* 50%", r"retries .* 25%", r"12% at step 0", "50 tokens/s"):
        assert re.search(pattern, seen)
    assert r"[bold red]loud[/] [/nothing] :smile: \x1b[31mred\x1b]0;title\x07" in seen
    assert "\x1b]" not in terminal.raw


def test_a_redirected_standard_error_gets_the_warnings_and_no_progress(tmp_path):
    with (tmp_path / "log").open("w") as log, started(TRAINING, stderr=log) as terminal:
        terminal.wait_for("collecting")
        go_on(terminal)
        terminal.finish()
    assert "warning" not in terminal.raw
    assert (tmp_path / "log").read_text() == "warning: mind [/this] \\x1b[31m\nInterrupted.\n"


def test_piped_output_stays_plain_while_the_terminal_shows_progress():
    with started(TRAINING, stdout=subprocess.PIPE) as terminal:
        terminal.wait_for(r"collecting .* 3/8")
        go_on(terminal)
        terminal.finish()
        piped = terminal.process.stdout.read().decode()
    assert [line.split("  ")[0] for line in piped.splitlines()] == ["a [title]", "step 0/4", "step 1/4", "step 2/4"]
    assert "\x1b" not in piped


def test_nothing_is_drawn_over_a_prompt():
    body = """
        from erl.terminal import screen
        wait()
        with progress_hidden():
            print("> ", end="", flush=True)
            screen._screens[0].frame.refresh()
            print("?", end="", flush=True)
            print("got", wait().strip())
        wait()
    """
    with Terminal(command(body)) as terminal:
        terminal.wait_for("starting")
        terminal.type("\n")
        terminal.wait_for(r"> \?")
        terminal.type("left\n")
        terminal.wait_for(r"> \?left\ngot left\n\n. working")
    assert "> ?left\r\n" in terminal.raw


def test_what_a_child_process_prints_and_a_line_with_no_end_are_kept():
    body = """
        from erl.terminal import screen
        wait()
        subprocess.run(["printf", "a child\\\\nand its"])
        screen._screens[0].frame.refresh()
        print(" line with no end", end="")
        wait()
        print(", ended")
    """
    with started(body) as terminal:
        terminal.wait_for("starting")
        go_on(terminal)
        terminal.wait_for(r"no end\n. starting")
        go_on(terminal)
        terminal.finish()
    assert terminal.seen == "a child\nand its line with no end, ended"


def test_no_trace_of_the_frame_is_left_where_a_child_has_moved_the_cursor():
    body = """
        from erl.terminal import screen
        screen._screens[0].frame.refresh()
        subprocess.run(["echo", "a child"])
        report_progress("saving")
        wait()
    """
    with started(body) as terminal:
        terminal.wait_for("saving")
        assert "starting" not in terminal.seen


def test_a_child_that_is_forked_while_the_frame_is_being_written_can_print():
    body = """
        import threading, time
        from erl.terminal import screen
        writing = threading.Event()

        def write_slowly():
            with screen._lock:
                writing.set()
                time.sleep(0.3)

        threading.Thread(target=write_slowly).start()
        writing.wait()
        if not os.fork():
            print("the child")
            os._exit(0)
        os.wait()
    """
    with started(body) as terminal:
        assert terminal.finish() == 0
    assert terminal.seen == "the child"


@pytest.mark.parametrize("ending", ["", "&"])
def test_only_a_job_in_the_foreground_draws(ending):
    body = """
        from erl.terminal import screen
        screen._screens[0].frame.refresh()
    """
    with Terminal(["bash", "-mc", f'"$@" {ending}\nwait', "bash", *command(body)]) as terminal:
        assert terminal.finish() == 0
    assert ("starting" in terminal.raw) is (ending == "")


def test_work_goes_on_unseen_when_its_terminal_is_dropped(tmp_path):
    body = f"""
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        with Display(2, 1, "run") as display:
            wait()
            display.step(steps(1)[0], None)
            log.warning("to no one")
            print("nor this")
        open({str(tmp_path / "gone")!r}, "w").write(str(reader_gone()))
    """
    with started(body) as terminal:
        terminal.wait_for("step 0/2")
        terminal.hang_up()
        go_on(terminal)
        assert terminal.process.wait() == 0
    assert (tmp_path / "gone").read_text() == "False"


def test_a_closed_pipe_interrupts_nothing_and_ends_in_status_1():
    body = """
        with Display(2, 1, "run") as display:
            display.step(steps(1)[0], None)
            log.info(f"saved; the reader has gone: {reader_gone()}")
    """
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run(command(body), stdout=writing, stderr=subprocess.PIPE, text=True, cwd=needs.ROOT)
    os.close(writing)
    assert (result.returncode, result.stderr) == (1, "saved; the reader has gone: True\n")


def test_a_log_handler_that_already_holds_the_stream_writes_above_the_frame():
    body = """
        wait()
        logging.getLogger("library").warning("one\\nby one")
        wait()
    """
    code = command(body)
    code[-1] = "import logging; logging.basicConfig(format='%(message)s')\n" + code[-1]
    with Terminal(code, stdin=subprocess.PIPE) as terminal:
        terminal.wait_for("starting")
        go_on(terminal)
        terminal.wait_for(r"^one\nby one\n\n. starting")


def test_a_killed_command_leaves_the_terminal_in_its_usual_modes():
    with started("wait()") as terminal:
        terminal.wait_for("starting 0:01")
    assert set(re.findall(r"\x1b\[\?(\w+)", terminal.raw)) == {"7l", "7h"}  # no hidden cursor, no alternate screen


def test_a_secret_stays_hidden_in_a_terminal_that_cannot_encode_it():
    body = """
        print("→ " + os.environ["DB_PASSWORD"])
        wait()
    """
    variables = {"DB_PASSWORD": "m0t-de-passé", "PYTHONIOENCODING": "ascii"}
    with started(body, variables=variables) as terminal:
        terminal.wait_for(r"^\\u2192 \(hidden\)\n\n\? starting")


def test_a_pipe_gets_a_line_on_the_phase_when_nothing_else_is_said():
    body = 'report_progress("collecting", 3, 8)\nwait()'
    program = command(body)
    program[-1] = f"import erl.terminal.screen\nerl.terminal.screen.QUIET_SECONDS = 0.2\n{program[-1]}"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(program, cwd=needs.ROOT, text=True, **pipes) as process:
        lines = (line for line in process.stderr if not line.startswith("starting"))
        assert re.fullmatch(r"collecting 3/8  0:\d\d\n", next(lines))
        assert process.communicate("\n")[0] == ""
