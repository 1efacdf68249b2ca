"""DSPy's ReAct, through the Responses API, with its cache left on."""

import dspy
from shop import SYSTEM, grade, run_sql


def solve(task, llm):
    def query(sql: str) -> str:
        """Run one SELECT statement."""
        return run_sql(task["database"], sql)

    lm = dspy.LM(f"openai/{llm.model}", api_base=llm.base_url, api_key=llm.api_key)
    react = dspy.ReAct(dspy.Signature("question -> answer", SYSTEM), tools=[query])
    with dspy.context(lm=lm):  # `dspy.configure` sets one model for the whole process, and needs env.run_in=process
        return grade(react(question=task["question"]).answer, task)
