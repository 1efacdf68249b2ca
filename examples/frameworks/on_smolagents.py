"""smolagents' two agents: one calls tools, and the other writes Python, which runs here with no sandbox."""

from shop import SYSTEM, grade, run_sql
from smolagents import CodeAgent, OpenAIModel, ToolCallingAgent, tool


def solve(task, llm, agent_class=ToolCallingAgent):
    @tool
    def query(sql: str) -> str:
        """Run one SELECT statement.

        Args:
            sql: The statement.
        """
        return run_sql(task["database"], sql)

    model = OpenAIModel(model_id=llm.model, api_base=llm.base_url, api_key=llm.api_key)
    agent = agent_class(tools=[query], model=model, instructions=SYSTEM)
    return grade(str(agent.run(task["question"])), task)


def solve_in_code(task, llm):
    return solve(task, llm, CodeAgent)
