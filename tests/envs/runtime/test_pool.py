import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from erl.envs.protocol import Step
from erl.envs.runtime import worker
from erl.envs.runtime.checks import EnvFault
from erl.errors import InputError
from erl.types import Task
from tests import needs
from tests.envs.unruly import TASK, Unruly, unruly_pool

everywhere = pytest.mark.parametrize("run_in", ["inline", "thread", "process"])


@pytest.fixture
def make_pool():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **settings: stack.enter_context(
            contextlib.closing(unruly_pool(*arguments, **settings))
        )


async def attempt(pool, *texts, task=TASK):
    async with pool.open(task) as env:
        await env.reset()
        return [await env.step(text) for text in texts]


def last(pool, *texts):
    return asyncio.run(attempt(pool, *texts))[-1].observation


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@everywhere
def test_hundreds_of_attempts_keep_their_own_state_and_task_data_over_several_loops(make_pool, run_in):
    pool = make_pool(run_in, workers=2)

    async def step():
        return await asyncio.gather(*(attempt(pool, f"a{n}", f"b{n}") for n in range(200)))

    for _ in range(2):
        assert [steps[-1].observation for steps in asyncio.run(step())] == [f"a{n} b{n}" for n in range(200)]
    assert TASK.data == {"seen": []}


@everywhere
def test_an_exception_is_a_fault_of_one_attempt_and_an_input_error_stays_one(make_pool, run_in):
    pool = make_pool(run_in)
    with pytest.raises(EnvFault, match=r"ValueError: boom \(unruly.py, line"):
        last(pool, "raise value")
    with pytest.raises(EnvFault, match="SystemExit"):
        last(pool, "raise exit")
    with pytest.raises(EnvFault, match=r"^ValueError: a{900,1000} \[.* left out\] a{900,1000} \("):
        last(pool, "scream")
    with pytest.raises(InputError, match="boom"):
        last(pool, "raise input")
    assert last(pool, "fine") == "fine"


@pytest.mark.parametrize("answer", ["None", "('x', 1.0, True)", "Step(3)", "Step(reward='1')", "Step(done='no')"])
def test_an_answer_of_the_wrong_type_names_the_class(make_pool, answer):
    with pytest.raises(InputError, match=r"Unruly\.step must return"):
        last(make_pool("inline"), f"return {answer}")


@pytest.mark.parametrize("reward", ["np.nan", "np.float32('inf')"])
def test_a_reward_that_is_not_finite_is_a_fault(make_pool, reward):
    with pytest.raises(EnvFault, match="reward"):
        last(make_pool("inline"), f"return Step(reward={reward})")


def test_numpy_scalars_become_plain_values(make_pool):
    (step,) = asyncio.run(attempt(make_pool("inline"), "return Step('x', np.float32(0.5), np.True_, np.False_)"))
    assert repr(step) == repr(Step("x", 0.5, True, False))


@pytest.mark.parametrize(("run_in", "serial"), [("inline", False), ("thread", True), ("process", True)])
def test_inline_and_serial_attempts_never_yield_to_the_loop(make_pool, run_in, serial):
    with pytest.raises(StopIteration) as end:
        attempt(make_pool(run_in, serial=serial), "sleep 0.01", "b").send(None)
    assert end.value.value[-1].observation == "sleep b"


def test_sixty_four_waiting_environments_overlap_and_each_stays_on_its_thread(make_pool, monkeypatch):
    monkeypatch.setattr(Unruly, "barrier", threading.Barrier(64), raising=False)
    pool = make_pool("thread")

    async def step():
        return await asyncio.gather(*(attempt(pool, "thread", "meet", "thread") for _ in range(64)))

    threads = [(steps[0].observation, steps[2].observation) for steps in asyncio.run(step())]
    assert all(before == after for before, after in threads)
    assert len(set(threads)) == 64


@pytest.mark.parametrize("run_in", ["thread", "process"])
def test_a_cancelled_attempt_is_closed(make_pool, run_in, tmp_path):
    pool, marker = make_pool(run_in, workers=1), tmp_path / "closed"

    async def cancel():
        async with pool.open(Task("t", "unruly", {"seen": [], "marker": str(marker)})) as env:
            await env.reset()
            asyncio.get_running_loop().call_later(0.02, asyncio.current_task().cancel)
            await env.step("sleep 0.3")

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel())
    assert last(pool, "next") == "next"
    assert eventually(marker.exists)


def test_a_frozen_or_crashing_env_costs_only_its_own_attempt(make_pool):
    """A native game freezes or crashes: the worker is replaced, and its other attempts go on where they were."""
    pool = make_pool("process", workers=1, timeout=1.5)

    async def play():
        async with pool.open(TASK) as bystander:
            await bystander.reset()
            await bystander.step("a")
            with pytest.raises(EnvFault, match=r"timed out after 1.5 s \(env.timeout\)"):
                await attempt(pool, "freeze")
            await bystander.step("b")
            with pytest.raises(EnvFault, match="status 7"):
                await attempt(pool, "crash")
            return await bystander.step("c")

    assert asyncio.run(play()).observation == "a b c"


@pytest.mark.parametrize("first", ["a", "random"])
def test_an_attempt_outlives_a_killed_worker_if_it_repeats_itself(make_pool, first):
    pool = make_pool("process", workers=1)

    async def play():
        async with pool.open(TASK) as env:
            await env.reset()
            await env.step(first)
            os.kill(int((await attempt(pool, "pid"))[0].observation), signal.SIGKILL)
            return (await env.step("b")).observation

    if first == "random":
        with pytest.raises(EnvFault, match="other answers"):
            asyncio.run(play())
    else:
        assert asyncio.run(play()) == "a b"


@pytest.mark.parametrize(("limit", "value", "text"), [("MAX_ATTEMPTS", 3, "a"), ("MAX_GROWTH", 3 * 2**23, "leak")])
def test_a_worker_is_recycled_when_old_or_grown(make_pool, monkeypatch, limit, value, text):
    monkeypatch.setattr(worker, limit, value)
    pool = make_pool("process", workers=1)
    pids = [last(pool, text, "pid") for _ in range(4)]
    assert pids[0] == pids[1] == pids[2] != pids[3]
    assert not alive(pids[0])


def test_a_worker_has_no_torch_is_out_of_reach_of_ctrl_c_and_ends_with_the_pool(make_pool):
    pool = make_pool("process", workers=1)
    pid = int(last(pool, "pid"))
    assert last(pool, "torch") == "False"
    assert os.getpgid(pid) != os.getpgid(0)
    pool.close()
    assert not alive(pid)


def test_a_suite_that_cannot_be_pickled_is_refused_with_the_way_out(make_pool):
    pool = make_pool("process")
    pool.suites["unruly"].lock = threading.Lock()
    with pytest.raises(InputError, match=r"env\.run_in=thread"):
        last(pool, "a")


def script(tmp_path, run_in, text, timeout):
    path = tmp_path / "script.py"
    path.write_text(
        "import asyncio\nfrom tests.envs.unruly import TASK, unruly_pool\nprint('main ran', flush=True)\n"
        "async def play():\n"
        f"    async with unruly_pool({run_in!r}, timeout={timeout}).open(TASK) as env:\n"
        f"        await env.reset()\n        await env.step({text!r})\n"
        "asyncio.run(play())\n"
    )
    environment = {**os.environ, "PYTHONPATH": str(needs.ROOT), "TMPDIR": str(tmp_path)}
    return subprocess.Popen(
        [sys.executable, path], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def test_a_hung_thread_times_out_and_does_not_block_exit(tmp_path):
    assert "timed out" in script(tmp_path, "thread", "sleep 600", 1).communicate(timeout=60)[0]


def test_a_frozen_worker_its_children_and_its_files_go_with_a_killed_parent_whose_main_module_it_never_ran(tmp_path):
    marker = tmp_path / "pid"
    parent = script(tmp_path, "process", f"freeze {marker}", 600)
    assert eventually(lambda: marker.exists() and marker.read_text())
    parent.kill()
    assert eventually(lambda: not any(map(alive, marker.read_text().split())))
    assert eventually(lambda: not list(tmp_path.glob("erl-worker-*")))
    assert parent.communicate(timeout=60)[0] == "main ran\n"


@pytest.mark.parametrize("run_in", ["thread", "process"])
def test_a_suite_may_have_each_attempt_wait_until_the_last_is_closed(make_pool, run_in, tmp_path):
    pool = make_pool(run_in, workers=1)
    pool.suites["unruly"].max_at_once = 1

    async def closed_before(number):
        async with pool.open(Task("t", "unruly", {"seen": [], "marker": str(tmp_path / str(number))})) as env:
            closed = len(list(tmp_path.iterdir()))
            await env.reset()
            return closed

    async def together(numbers):
        return await asyncio.gather(*map(closed_before, numbers))

    assert asyncio.run(together([0, 1, 2])) + asyncio.run(together([3, 4])) == [0, 1, 2, 3, 4]
