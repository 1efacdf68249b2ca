"""Train on an environment of your own: guess a digit from hints.

python examples/guess.py [key=value ...]
"""

import sys
from pathlib import Path

import erl

HERE = Path(__file__).resolve().parent


class Guess(erl.Env):
    def __init__(self, hints=True):  # env.options.hints
        self.hints = hints

    def reset(self, task):
        self.secret = int(task["secret"])  # a CSV file gives text
        return erl.Start(system="Guess my digit. Reply with one digit.", observation=task["opening"])

    def step(self, text):
        digits = [int(character) for character in text if character in "0123456789"]
        if not digits:
            return erl.Step(observation="Say a digit.", feedback="The last reply held no digit.")
        if digits[-1] == self.secret:
            return erl.Step(observation="Yes.", reward=1.0, done=True)
        hint = ("Higher." if digits[-1] < self.secret else "Lower.") if self.hints else "No."
        return erl.Step(observation=hint, feedback="The turns ran out before the digit was found.")


def main():
    settings = [
        f"env.name={HERE / 'guess.py'}:Guess",
        f"env.train={HERE / 'guess-train.jsonl'}",
        f"env.eval={HERE / 'guess-eval.jsonl'}",
        "env.max_turns=4",
        "rollout.max_turn_tokens=8",
        "rollout.max_reflection_tokens=48",
        "train.steps=5",
        "train.tasks_per_step=2",
        "train.learning_rate=1e-5",
        "eval.every=0",
        "run.dir=runs/guess",
    ]
    overrides = settings + sys.argv[1:]
    config = erl.load_config(None, overrides)
    erl.train(config)
    print(erl.evaluate(erl.load_config(None, [*overrides, f"model.name={config.run.dir}"])))


if __name__ == "__main__":
    main()
