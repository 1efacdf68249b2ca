"""Each row of the table in docs/own-environment.md, through each kind of user code."""

import asyncio
import contextlib
import sys

import pytest

import erl
from erl.agents.agent import Actor
from erl.agents.catalog import open_agents
from erl.collection.faults import CrashWatch
from erl.config.schema import EnvConfig
from erl.envs.catalog import open_suites
from erl.envs.runtime.pool import EnvPool
from erl.system.loops import run_to_end
from erl.types import End, Task
from tests import needs
from tests.agents import mishaps
from tests.agents.endpoint.playing import Scripted, call, chat

KINDS = {
    "env": {"name": f"{mishaps.__name__}:Game"},
    "tool": {"name": f"{mishaps.__name__}:GameWithTool"},
    "reward": {"name": "table", "options": {"reward": f"{mishaps.__name__}:reward"}},
    "function": {"name": "agent", "options": {"function": f"{mishaps.__name__}:solve"}},
    "command": {"name": "agent", "options": {"command": [sys.executable, mishaps.__file__]}},
}


def play(kind, mishap, pause=0, task=None, **settings):
    """The task and its attempt. The sampler takes `pause` seconds over the first reply."""
    ((source, suite),) = open_suites(EnvConfig(**KINDS[kind], **settings), 0).items()
    prompt = mishaps.TOO_LONG if mishap == "context" else "Go."
    task = Task("0", source, {"mishap": mishap, "prompt": prompt, "answers": [], **(task or {})})
    pauses = iter([pause])
    replies = [call(), "sun"] if kind == "tool" else ["sun"]
    sampler = Scripted(*replies, before_reply=lambda: asyncio.sleep(next(pauses, 0)))

    actor = Actor(sampler, chat(), 1500, max_tokens=200, temperature=1.0)
    with contextlib.closing(EnvPool({source: suite})) as pool, open_agents(pool) as agents:
        return task, run_to_end(agents.attempt(actor, task, (0,)))


def assert_fault(played, reason):
    _, attempt = played
    assert (attempt.end, attempt.calls) == (End.ERROR, ())
    assert reason in attempt.feedback


def assert_failure(played, kind, reason):
    _, attempt = played
    assert (attempt.end, attempt.reward, attempt.success) == (End.DONE, 0, False)
    assert len(attempt.calls) == (2 if kind == "tool" else 1)
    assert reason in (attempt.calls[0].observation if kind == "tool" else attempt.feedback)


def returns(kind):
    _, attempt = play(kind, "none")
    assert (attempt.end, attempt.reward, attempt.crash) == (End.DONE, 0.5, None)


def runs_out(kind):
    _, attempt = play(kind, "context")
    assert (attempt.end, attempt.reward, attempt.crash) == (End.CONTEXT, 0, None)


def cannot_read(kind):
    assert_failure(play(kind, "unreadable"), kind, "could not convert string to float: 'sun'")


def raises(kind):
    if kind in ("env", "reward"):
        assert_fault(play(kind, "bug"), "RuntimeError: something broke (mishaps.py, line")
    else:
        assert_failure(play(kind, "bug"), kind, "RuntimeError: something broke")


def crashes_alike(kind):
    task, attempt = play(kind, "unreadable")
    with pytest.raises(erl.RunError, match=r"(?s)crashed alike, with ValueError.*Traceback.*return float\(reply\)"):
        CrashWatch().check([(task, [attempt] * 8)])


def meets_an_outage(kind):
    assert_fault(play(kind, "outage"), "ExceptionGroup: tools")


def is_killed(kind):
    assert_fault(play(kind, "kill", run_in="process"), "signal 15")


def hangs(kind):
    assert_fault(play(kind, "hang", timeout=0.3, run_in="process"), "timed out after 0.3 s")


def is_kept_waiting(kind):
    if kind != "command":  # whose start would have to fit in the time-out too
        assert play(kind, "none", pause=1.1, timeout=1)[1].reward == 0.5
    if kind in ("function", "command"):
        assert_fault(play(kind, "none", pause=600, task={"patience": 1}), "gave up on a reply")


def gives_nan(kind):
    assert_fault(play(kind, "nan"), "The reward is nan")


def gives_no_reward(kind):
    with pytest.raises(erl.InputError, match=r"must .* a number.*well done"):
        play(kind, "no reward")


ROWS = {
    "Returns a reward": returns,
    "Runs out of": runs_out,
    "Cannot read": cannot_read,
    "Raises anything else": raises,
    "Crashes alike": crashes_alike,
    "Meets an outage": meets_an_outage,
    "Is killed": is_killed,
    "Works for longer": hangs,
    "Is kept waiting": is_kept_waiting,
    "Gives a reward that is NaN": gives_nan,
    "Raises `erl.RunError`": gives_no_reward,
}


def documented_rows():
    page = (needs.ROOT / "docs" / "own-environment.md").read_text(encoding="utf-8")
    table = page.partition("| your code | result |\n|---|---|\n")[2].partition("\n\n")[0]
    return [line.split("|")[1].strip() for line in table.split("\n")]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("row", documented_rows())
def test_an_attempt_ends_as_the_table_says(row, kind):
    (check,) = [check for beginning, check in ROWS.items() if row.startswith(beginning)]
    check(kind)


def test_the_first_crash_of_a_kind_is_logged(caplog):
    play("tool", "bug")
    assert "crashed after a reply, which is put down to the model: RuntimeError: something broke" in caplog.text
