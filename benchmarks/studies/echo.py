"""On every turn, say the letter that goes with the word shown."""

import erl

ANSWERS = {"sun": "a", "moon": "b", "star": "c", "sky": "d"}


class Echo(erl.Env):
    def __init__(self, dense):
        self.dense = dense

    def reset(self, task):
        self.shown, self.right = task["words"], []
        self.is_gift = task.get("gift", False)  # any reply is right
        return erl.Start(observation=self.shown[0])

    def step(self, text):
        self.right.append(self.is_gift or text.strip() == ANSWERS[self.shown[len(self.right)]])
        done = len(self.right) == len(self.shown)
        won = done and all(self.right)
        reward = self.right[-1] / len(self.shown) if self.dense else float(won)
        return erl.Step("" if done else self.shown[len(self.right)], reward, done, success=won)
