"""A task that a tiny model can learn: on every turn, say the word that goes with the one shown."""

import os
import signal
import time
from pathlib import Path

import erl

ANSWERS = {"sun": "a", "moon": "b", "star": "c"}


class Echo(erl.Env):
    def __init__(self, dense=False, fail_on=None, pause=0.0, die_once=None):
        self.dense, self.fail_on, self.pause, self.die_once = dense, fail_on, pause, die_once

    def reset(self, task):
        self.shown, self.right = task["words"].split(), []
        return erl.Start(system="echo", observation=self.shown[0])

    def step(self, text):
        if self.fail_on in (self.shown[0], "all"):
            raise OSError("the service is down")
        if self.die_once and not Path(self.die_once).exists():
            Path(self.die_once).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(self.pause) if self.pause else None
        self.right.append(text.split()[:1] == [ANSWERS[self.shown[len(self.right)]]])
        done = len(self.right) == len(self.shown)
        reward = self.right[-1] / len(self.shown) if self.dense else float(done and all(self.right))
        return erl.Step("over" if done else self.shown[len(self.right)], reward, done, feedback="wrong")

    def expert(self):
        return [ANSWERS[word] for word in self.shown]


class Gift(Echo):
    """Any reply wins, unless the task begins with the sun."""

    def step(self, text):
        return super().step(text) if self.shown[0] == "sun" else erl.Step("over", 1.0, True)
