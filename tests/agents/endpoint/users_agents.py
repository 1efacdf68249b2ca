"""Agents as users write them, for a tiny model whose calls of `look` are single tokens."""

import openai

from tests.agents.endpoint.clients import APIS

HTTP = openai.DefaultHttpxClient(trust_env=False)
ASYNC_HTTP = openai.DefaultAsyncHttpxClient(trust_env=False)


async def on_agents_sdk(task, llm):
    import agents

    agents.set_tracing_disabled(True)
    seen = []

    @agents.function_tool
    def look(at: str) -> str:
        """Look at something."""
        seen.append(at)
        return "over"

    client = openai.AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key, http_client=ASYNC_HTTP)
    model = agents.OpenAIChatCompletionsModel(llm.model, client)
    agent = agents.Agent("looker", instructions="echo", tools=[look], model=model)
    if task["words"] == "sun":
        async for _ in agents.Runner.run_streamed(agent, task["words"], max_turns=30).stream_events():
            pass
    else:
        await agents.Runner.run(agent, task["words"], max_turns=30)
    return float(task["words"] in seen), "wrong"


def summarising(task, llm):
    """Two replies in one history, and a third after a summary of it."""
    client = openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key, http_client=HTTP)

    def reply(*turns):
        roles = ["system", "user", "assistant", "user"]
        messages = [{"role": role, "content": text} for role, text in zip(roles, ["echo", *turns], strict=False)]
        return client.chat.completions.create(model=llm.model, messages=messages).choices[0].message.content

    summary = reply(task["words"], reply(task["words"]), "over")
    return float(task["words"] in reply(f"wrong {summary}")), "wrong"


def looking(task, llm):
    """It is right if it looks at the task's word, and at nothing else. The row says which API it speaks."""
    conversation = APIS[task["api"]](llm, "echo", {"name": "look", "parameters": {"type": "object"}})
    _, calls = conversation.say(task["words"])
    conversation.say("over")
    return float(calls == [{"at": task["words"]}]), "wrong"
