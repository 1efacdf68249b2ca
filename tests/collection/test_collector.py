import asyncio
import contextlib
import functools
import gc
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import erl
from erl.collection.collector import Collector
from erl.sampling.pausable import PausableSampler
from erl.sampling.protocol import Request
from erl.system.loops import Stopped
from tests import made
from tests.envs.playing import TASK, pool_of
from tests.processes import wait_until

CALLS = []
RELEASED = threading.Event()


class Counting(erl.Env):
    def reset(self, task):
        CALLS.append("reset")
        return erl.Start()

    def step(self, text):
        CALLS.append(text)
        if text == "hang":
            RELEASED.wait(600)
        return erl.Step()


def stopped_after(first_call, pool, texts):
    """The calls that 32 attempts make, when a stop is asked for as soon as `first_call` has been made."""

    async def job():
        async with pool.open(TASK) as env:
            await env.reset()
            for text in texts:
                await asyncio.sleep(0)
                await env.step(text)

    CALLS.clear()
    with Collector(made.ALONE, should_stop=lambda: first_call in CALLS) as collector, pytest.raises(Stopped):
        collector.run("collecting", [[job] * 32])
    return list(CALLS)


@pytest.mark.parametrize("run_in", ["inline", "thread"])
def test_a_stop_does_not_wait_for_other_attempts_calls_that_block(run_in):
    pool = pool_of(Counting, serial=True, run_in=run_in)
    assert stopped_after("reset", pool, ["a"]) == ["reset"]
    assert stopped_after("a", pool, ["a"]) == ["reset"] * 32 + ["a"]


@pytest.mark.parametrize("serial", [False, True])
def test_a_stop_does_not_wait_for_a_call_that_hangs(serial):
    RELEASED.clear()
    with contextlib.ExitStack() as stack:
        stack.callback(RELEASED.set)
        assert "after" not in stopped_after("hang", pool_of(Counting, serial=serial), ["hang", "after"])


@pytest.mark.parametrize("signalled", [True, False], ids=["first Ctrl-C", "second Ctrl-C"])
def test_an_interrupt_leaves_no_task_to_complain(signalled, caplog):
    async def job():
        if not signalled:
            raise KeyboardInterrupt
        signal.raise_signal(signal.SIGINT)
        await asyncio.sleep(600)

    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
        with pytest.raises(KeyboardInterrupt), Collector(made.ALONE) as collector:
            collector.run("evaluating", [[job]])
    del collector
    gc.collect()
    assert not caplog.text


def test_results_keep_their_order_whichever_ends_first():
    async def job(number):
        for _ in range(5 - number):
            await asyncio.sleep(0)
        return number

    groups = [[functools.partial(job, number) for number in group] for group in ([0, 1], [], [2, 3, 4])]
    with Collector(made.ALONE) as collector:
        assert collector.run("collecting", groups) == [[0, 1], [], [2, 3, 4]]


def test_one_ranks_error_is_raised_on_every_rank():
    meeting = threading.Barrier(2)
    sent = {}

    def collect(rank):
        def gather(value):
            sent[rank] = pickle.dumps(value)
            meeting.wait(60)
            return [pickle.loads(sent[each]) for each in range(2)]

        async def job():
            if rank == 1:
                raise erl.RunError("The server is down.")

        ranks = SimpleNamespace(rank=rank, size=2, gather=gather)
        with Collector(ranks) as collector, pytest.raises(erl.RunError, match="The server is down"):
            collector.run("collecting", [[job], [job]])

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(collect, range(2)))


def test_a_group_that_is_not_taken_goes_on_through_other_collections():
    released = asyncio.Event()

    async def slow():
        await released.wait()
        return "slow"

    async def quick():
        return "quick"

    async def releasing():
        released.set()

    with Collector(made.ALONE) as collector:
        first, second = collector.start([[slow], [quick]])
        assert collector.take("collecting", 1, list) == {second: ["quick"]}
        assert collector.run("evaluating", [[releasing]]) == [[None]]
        assert collector.take("collecting", 1, list) == {first: ["slow"]}


def test_overlapping_groups_sample_between_calls_until_they_are_paused():
    replies = []

    async def sample(request):
        await asyncio.sleep(0.001)
        replies.append(request)

    sampler = PausableSampler(SimpleNamespace(session=contextlib.nullcontext, sample=sample))

    async def endless():
        while True:
            await sampler.sample(Request((1,), 1, 0.0, 0))

    with Collector(made.ALONE, [sampler], overlaps=True) as collector:
        collector.start([[endless]])
        for _ in range(2):
            collector.run("evaluating", [[]])
            replies.clear()
            wait_until(lambda: len(replies) > 3, seconds=30)
            collector.pause()
            replies.clear()
            time.sleep(0.05)
            assert not replies


def test_a_groups_rank_does_not_depend_on_earlier_collections():
    """Or a resumed run would batch its requests otherwise."""
    played = []

    async def job(number):
        played.append(number)

    def gather(own):
        return [own, ({1: [None]}, None)]

    with Collector(SimpleNamespace(rank=0, size=2, gather=gather)) as collector:
        for _ in range(2):
            collector.run("collecting", [[functools.partial(job, number)] for number in range(3)])
    assert played == [0, 2, 0, 2]


class Crowded(erl.Env):
    """Each step waits for two others, so fewer than three attempts at once would never end."""

    barrier = threading.Barrier(3)
    lock = threading.Lock()
    open = 0

    def reset(self, task):
        with self.lock:
            Crowded.open += 1
            self.company = Crowded.open
        return erl.Start(observation="go")

    def step(self, text):
        self.barrier.wait(60)
        CALLS.append(self.company)
        return erl.Step(done=True)

    def close(self):
        with self.lock:
            Crowded.open -= 1


def test_env_concurrency_is_the_number_of_attempts_at_once(settings_for):
    CALLS.clear()
    sizes = ["train.steps=1", "train.tasks_per_step=3", "rollout.group_size=4", "eval.every=0", "algorithm.name=rl"]
    crowded = [f"env.name={__name__}:Crowded", "env.concurrency=3", "sampler.deterministic=false", "env.run_in=thread"]
    erl.train(erl.load_config(None, settings_for(*crowded, *sizes)))
    assert (len(CALLS), max(CALLS)) == (12, 3)
