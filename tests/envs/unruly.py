"""An environment that misbehaves on request, in a module that worker processes can import."""

import ctypes
import os
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

from erl.config.schema import SourceConfig
from erl.envs.protocol import Env, Start, Step
from erl.envs.runtime.pool import EnvPool
from erl.envs.suite import Suite
from erl.errors import InputError
from erl.types import Task

TASK = Task("task", "unruly", {"seen": []})
HOARD = []


class Unruly(Env):
    def reset(self, task):
        self.task = task
        return Start("system", str(task["seen"]))

    def step(self, text):
        verb, _, argument = text.partition(" ")
        self.task["seen"].append(verb)
        if verb == "sleep":
            time.sleep(float(argument))
        elif verb == "freeze":  # in native code that holds the GIL
            if argument:
                Path(argument).write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
            ctypes.PyDLL(None).sleep(600)
        elif verb == "crash":
            os._exit(7)
        elif verb == "raise":
            raise {"input": InputError, "value": ValueError, "exit": SystemExit}[argument]("boom")
        elif verb == "scream":
            raise ValueError("a" * 10**7)
        elif verb == "meet":
            self.barrier.wait(60)
        elif verb == "leak":
            HOARD.append(b"x" * 2**24)
        elif verb == "return":
            return eval(argument, {"Step": Step, "np": __import__("numpy")})
        answers = {
            "pid": os.getpid(),
            "thread": threading.get_ident(),
            "torch": "torch" in sys.modules,
            "random": random.random(),
        }
        return Step(str(answers.get(verb, " ".join(self.task["seen"]))))

    def close(self):
        if marker := self.task.get("marker"):
            Path(marker).touch()


class UnrulySuite(Suite):
    def make(self):
        return Unruly()


def unruly_pool(run_in, serial=False, **settings):
    source = SourceConfig(name="unruly", run_in=run_in, **settings)
    return EnvPool({"unruly": UnrulySuite("unruly", source, "env", 0)}, serial=serial)
