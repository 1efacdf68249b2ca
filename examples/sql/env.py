"""The same agent as an `erl.Env` with a tool: erl runs the loop."""

from shop import SYSTEM, grade, run_sql

import erl


class Sql(erl.Env):
    def reset(self, task):
        self.task = task
        return erl.Start(SYSTEM, task["question"], tools=[self.query])

    def query(self, sql: str):
        """Run one SELECT statement."""
        return run_sql(self.task["database"], sql)

    def step(self, text):
        reward, feedback = grade(text, self.task)
        return erl.Step(reward=reward, feedback=feedback, done=True)
