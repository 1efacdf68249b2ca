"""LangChain's `create_agent`: with a tool, and with structured output by a tool or by the provider."""

from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain.chat_models import init_chat_model
from pydantic import BaseModel
from shop import SYSTEM, grade, run_sql


class Answer(BaseModel):
    """The answer to the question."""

    number: int


def ask(task, llm, response_format=None):
    def query(sql: str) -> str:
        """Run one SELECT statement."""
        return run_sql(task["database"], sql)

    model = init_chat_model(f"openai:{llm.model}", base_url=llm.base_url, api_key=llm.api_key)
    agent = create_agent(model, tools=[query], system_prompt=SYSTEM, response_format=response_format)
    return agent.invoke({"messages": [{"role": "user", "content": task["question"]}]})


def solve(task, llm):
    return grade(ask(task, llm)["messages"][-1].text, task)


def solve_by_tool(task, llm):
    return grade(str(ask(task, llm, ToolStrategy(Answer))["structured_response"].number), task)


def solve_by_provider(task, llm):
    return grade(str(ask(task, llm, ProviderStrategy(Answer))["structured_response"].number), task)
