"""A text-to-SQL agent on the `openai` package. It imports nothing of erl, and runs against any compatible server:

OPENAI_BASE_URL=http://127.0.0.1:8000/v1 OPENAI_API_KEY=none python examples/sql/agent.py MODEL DATABASE QUESTION
"""

import json
import sys

import openai
from shop import SYSTEM, grade, run_sql

QUERY = {
    "type": "function",
    "function": {
        "name": "query",
        "description": "Run one SELECT statement.",
        "parameters": {"type": "object", "properties": {"sql": {"type": "string"}}, "required": ["sql"]},
    },
}
HTTP = openai.DefaultHttpxClient()  # one for all clients: each new one would load the system's certificates


def ask(client, model, database, question):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    for _ in range(8):
        message = client.chat.completions.create(model=model, messages=messages, tools=[QUERY]).choices[0].message
        if not message.tool_calls:
            return message.content or ""
        messages.append(message)
        for call in message.tool_calls:
            rows = run_sql(database, json.loads(call.function.arguments)["sql"])
            messages.append({"role": "tool", "tool_call_id": call.id, "content": rows})
    return ""


def solve(task, llm):
    """All that training adds."""
    client = openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key, http_client=HTTP)
    return grade(ask(client, llm.model, task["database"], task["question"]), task)


if __name__ == "__main__":
    print(ask(openai.OpenAI(), *sys.argv[1:]))
