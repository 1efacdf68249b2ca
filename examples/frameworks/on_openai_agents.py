"""The OpenAI Agents SDK, through the Responses API: with a function as its tool, and with an MCP server on stdio."""

import sys
from pathlib import Path

from agents import Agent, OpenAIResponsesModel, Runner, function_tool
from agents.mcp import MCPServerStdio
from openai import AsyncOpenAI
from shop import SYSTEM, grade, run_sql

SERVER = str(Path(__file__).with_name("mcp_server.py"))


async def answer(task, llm, **tools):
    model = OpenAIResponsesModel(llm.model, AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key))
    agent = Agent(name="Analyst", instructions=SYSTEM, model=model, **tools)
    result = await Runner.run(agent, task["question"])
    return grade(result.final_output, task)


async def solve(task, llm):
    @function_tool
    def query(sql: str) -> str:
        """Run one SELECT statement."""
        return run_sql(task["database"], sql)

    return await answer(task, llm, tools=[query])


async def solve_with_mcp(task, llm):
    command = {"command": sys.executable, "args": [SERVER, task["database"]]}
    # Many servers start at once, which takes longer than the 5 s that the SDK would wait.
    async with MCPServerStdio(params=command, client_session_timeout_seconds=120) as server:
        return await answer(task, llm, mcp_servers=[server])
