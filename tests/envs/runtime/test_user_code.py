"""A user's code may await, cancel, fork, spawn and use signals."""

import asyncio
import contextlib
import signal
import threading

import pytest

from erl.envs.runtime.checks import EnvFault
from erl.errors import InputError
from tests.envs.playing import TASK, pool_of
from tests.envs.runtime import wayward
from tests.envs.runtime.wayward import Plain, Waiting
from tests.processes import wait_until

everywhere = pytest.mark.parametrize("run_in", ["inline", "thread", "process"])

SPAWNING = """
import multiprocessing, erl

def double(number):
    return 2 * number

class Spawning(erl.Env):
    def reset(self, task):
        return erl.Start()

    def step(self, text):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return erl.Step(str(pool.apply_async(double, [21]).get(120)))
"""


@pytest.fixture
def make_pool():
    with contextlib.ExitStack() as stack:
        yield lambda name, **settings: stack.enter_context(contextlib.closing(pool_of(name, workers=1, **settings)))


async def attempt(pool, *texts):
    async with pool.open(TASK) as env:
        await env.reset()
        return [await env.step(text) for text in texts][-1]


def last(pool, *texts):
    return asyncio.run(attempt(pool, *texts))


@everywhere
def test_async_methods_share_one_loop_through_many_collections(make_pool, run_in):
    pool = make_pool(Waiting, run_in=run_in)
    assert [last(pool, "a").observation for _ in range(3)] == ["loops: 1"] * 3


def test_async_steps_overlap(make_pool, monkeypatch):
    monkeypatch.setattr(Waiting, "barrier", asyncio.Barrier(32), raising=False)
    pool = make_pool(Waiting, timeout=60)

    async def together():
        return await asyncio.gather(*(attempt(pool, "meet") for _ in range(32)))

    assert len(asyncio.run(together())) == 32


@pytest.mark.parametrize("run_in", ["inline", "thread"])
def test_an_async_step_that_hangs_is_cancelled(make_pool, run_in):
    wayward.CANCELLED.clear()
    with pytest.raises(EnvFault, match="step timed out"):
        last(make_pool(Waiting, run_in=run_in, timeout=1), "hang")
    assert wait_until(lambda: wayward.CANCELLED)


@everywhere
def test_cancellation_or_exit_in_async_code_is_a_fault_and_the_loop_lives_on(make_pool, run_in):
    pool = make_pool(Waiting, run_in=run_in)
    with pytest.raises(EnvFault, match=r"^CancelledError \("):
        last(pool, "cancel")
    with pytest.raises(EnvFault, match=r"^SystemExit: 3 \(wayward.py"):
        last(pool, "exit")
    assert last(pool, "a").observation == "loops: 1"


@pytest.mark.parametrize("run_in", ["thread", "process"])
def test_cancellation_in_a_steps_own_loop_is_a_fault(make_pool, run_in):
    with pytest.raises(EnvFault, match="CancelledError"):
        last(make_pool(Plain, run_in=run_in), "cancel")


@everywhere
def test_a_forked_child_exits_with_its_own_status(make_pool, run_in):
    assert last(make_pool(Plain, run_in=run_in), "fork").observation == "status 5"


def test_a_spawned_child_finds_the_functions_of_the_users_file(make_pool, tmp_path):
    (tmp_path / "spawning_env.py").write_text(SPAWNING)
    assert last(make_pool(f"{tmp_path}/spawning_env.py:Spawning"), "go").observation == "42"


@pytest.mark.parametrize("run_in", ["auto", "inline", "process"])
def test_a_grader_that_sets_an_alarm_and_hides_its_failures_scores_as_when_called_directly(make_pool, run_in, caplog):
    pool = make_pool(Plain, run_in=run_in)
    for _ in range(2):
        step = last(pool, "a", "grade")
        assert (step.observation, step.reward) == ("a grade", 1)
    assert caplog.text.count("move to worker processes") == (1 if run_in == "auto" else 0)


@pytest.mark.parametrize(
    ("env", "text", "run_in", "culprit"), [(Plain, "grade", "thread", "signal"), (Waiting, "alarm", "auto", "alarm")]
)
def test_signals_that_cannot_work_stop_the_run_with_the_way_out(make_pool, env, text, run_in, culprit):
    with pytest.raises(InputError, match=rf"signal.{culprit} \(wayward.py, line \d+\).*plain.*env.run_in=process"):
        last(make_pool(env, run_in=run_in), text)
    assert signal.alarm(0) == 0


def test_other_threads_use_of_signals_is_left_alone():
    results = []
    thread = threading.Thread(target=lambda: results.append(signal.alarm(0)))
    thread.start()
    thread.join()
    assert results == [0]
