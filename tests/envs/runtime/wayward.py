"""Environments that await, fork, spawn and use signals, in a module that worker processes can import."""

import asyncio
import contextlib
import os
import signal
import sys
from signal import signal as set_handler

import erl

LOOPS = set()
CANCELLED = []


class Waiting(erl.Env):
    async def reset(self, task):
        LOOPS.add(asyncio.get_running_loop())
        return erl.Start()

    async def step(self, text):
        LOOPS.add(asyncio.get_running_loop())
        if text == "meet":
            await self.barrier.wait()
        elif text == "hang":
            try:
                await asyncio.sleep(600)
            finally:
                CANCELLED.append(True)
        elif text == "cancel":
            await cancelled_request()
        elif text == "exit":
            await asyncio.create_task(leave())
        elif text == "alarm":
            signal.alarm(600)
        return erl.Step(f"loops: {len(LOOPS)}")


async def cancelled_request():
    request = asyncio.create_task(asyncio.sleep(600))
    request.cancel()
    await request


async def leave():
    sys.exit(3)


class Plain(erl.Env):
    def reset(self, task):
        self.seen = []
        return erl.Start()

    def step(self, text):
        self.seen.append(text)
        if text == "cancel":
            asyncio.run(cancelled_request())
        if text == "fork":
            child = os.fork()
            if not child:
                sys.exit(5)
            return erl.Step(f"status {os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}")
        return erl.Step(" ".join(self.seen), reward=timed_grade() if text == "grade" else 0.0)


def timed_grade():
    """1 if an alarm interrupts a wait, and 0 after any failure."""
    with contextlib.suppress(BaseException):
        previous = set_handler(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            while True:
                pass
        except KeyboardInterrupt:
            return 1.0
        finally:
            set_handler(signal.SIGALRM, previous)
    return 0.0
