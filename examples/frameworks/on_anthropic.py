"""The `anthropic` package's tool runner, through the Messages API."""

from anthropic import Anthropic, beta_tool
from shop import SYSTEM, grade, run_sql


def solve(task, llm):
    @beta_tool
    def query(sql: str) -> str:
        """Run one SELECT statement."""
        return run_sql(task["database"], sql)

    client = Anthropic(base_url=llm.anthropic_base_url, api_key=llm.api_key)
    messages = [{"role": "user", "content": task["question"]}]
    runner = client.beta.messages.tool_runner(
        model=llm.model, max_tokens=1024, system=SYSTEM, tools=[query], messages=messages
    )
    return grade("".join(block.text for block in runner.until_done().content if block.type == "text"), task)
