"""pydantic-ai with an `output_type`, through the Responses API."""

from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider
from shop import SYSTEM, grade, run_sql


class Answer(BaseModel):
    number: int


def solve(task, llm):
    model = OpenAIResponsesModel(llm.model, provider=OpenAIProvider(base_url=llm.base_url, api_key=llm.api_key))
    agent = Agent(model, instructions=SYSTEM, output_type=Answer)

    @agent.tool_plain
    def query(sql: str) -> str:
        """Run one SELECT statement."""
        return run_sql(task["database"], sql)

    return grade(str(agent.run_sync(task["question"]).output.number), task)
