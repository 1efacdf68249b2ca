"""Writes chats as each kind of log would hold them. A reply may have a `label` and `feedback`."""

import json

MARKS = ("label", "feedback")
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "Today's.", "parameters": {"type": "object", "properties": {}}},
}


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(id_, **arguments):
    return {"id": id_, "type": "function", "function": {"name": "weather", "arguments": json.dumps(arguments)}}


def result(id_, text):
    return {"role": "tool", "tool_call_id": id_, "content": text}


def chat(*messages, **more):
    return {"messages": list(messages), **more}


def save(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def calls(chats):
    """(a name, the prompt, the reply, its marks, the tools) for each reply."""
    for number, each in enumerate(chats):
        bare = [{key: value for key, value in message.items() if key not in MARKS} for message in each["messages"]]
        for index, message in enumerate(each["messages"]):
            if message["role"] == "assistant":
                marks = {key: message[key] for key in MARKS if key in message}
                yield f"{number + 1:08}{index:08}", bare[:index], bare[index], marks, each.get("tools", [])


def sharegpt(chats):
    names = {"system": "system", "user": "human", "assistant": "gpt", "tool": "observation"}
    for each in chats:
        turns = [
            {"from": names[message["role"]], "value": message["content"]}
            | {key: value for key, value in message.items() if key not in ("role", "content")}
            for message in each["messages"]
        ]
        yield {"conversations": turns, "tools": json.dumps(each.get("tools", []))}


def completion(name, message, finish_reason="stop"):
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    return {"id": name, "object": "chat.completion", "model": "m", "choices": [choice]}


def chat_completions(chats):
    for name, prompt, message, marks, tools in calls(chats):
        yield {
            "request": {"model": "m", "messages": prompt, "tools": tools},
            "response": completion(name, message),
        } | marks


def items(messages):
    for message in messages:
        if message["role"] == "tool":
            yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
        elif message["content"]:
            kind = "output_text" if message["role"] == "assistant" else "input_text"
            yield {"type": "message", "role": message["role"], "content": [{"type": kind, "text": message["content"]}]}
        for each in message.get("tool_calls", ()):
            yield {"type": "function_call", "call_id": each["id"], **each["function"]}


def responses(chats, kept=False):
    """If `kept`, the server holds the history."""
    previous, sent = None, 0
    for name, prompt, message, marks, tools in calls(chats):
        instructions, rest = _split_system(prompt)
        if not kept or not any(each["role"] == "assistant" for each in rest):
            previous, sent = None, 0
        request = {
            "instructions": instructions,
            "input": list(items(rest[sent:])),
            "previous_response_id": previous,
            "tools": [{"type": "function", **tool["function"]} for tool in tools],
        }
        yield {"request": request, "response": {"id": name, "error": None, "output": list(items([message]))}} | marks
        previous, sent = name, len(rest) + 1


def kept_responses(chats):
    return responses(chats, kept=True)


def anthropic_messages(chats):
    def blocks(message):
        if message["role"] == "tool":
            return [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}]
        uses = [
            {
                "type": "tool_use",
                "id": each["id"],
                "name": "weather",
                "input": json.loads(each["function"]["arguments"]),
            }
            for each in message.get("tool_calls", ())
        ]
        return [{"type": "text", "text": message["content"]}] * bool(message["content"]) + uses

    for _, prompt, message, marks, tools in calls(chats):
        instructions, rest = _split_system(prompt)
        request = {
            "system": instructions,
            "messages": [{"role": each["role"].replace("tool", "user"), "content": blocks(each)} for each in rest],
            "tools": [tool["function"] | {"input_schema": tool["function"]["parameters"]} for tool in tools],
        }
        yield {"request": request, "response": {"type": "message", "content": blocks(message)}} | marks


def span(name, attributes, parent=None):
    """As the SDK's console exporter writes one."""
    context = {"trace_id": "0x1", "span_id": f"0x{name}"}
    return {"context": context, "parent_id": parent and f"0x{parent}", "attributes": attributes, "events": []}


def model_call(prompt, message, tools=()):
    def with_parts(message):
        if message["role"] == "tool":
            parts = [{"type": "tool_call_response", "id": message["tool_call_id"], "response": message["content"]}]
        else:
            parts = [{"type": "text", "content": message["content"]}]
        parts += [{"type": "tool_call", "id": each["id"], **each["function"]} for each in message.get("tool_calls", ())]
        return {"role": message["role"], "parts": parts}

    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.input.messages": json.dumps(list(map(with_parts, prompt))),
        "gen_ai.output.messages": json.dumps([with_parts(message)]),
        "gen_ai.tool.definitions": json.dumps([{"type": "function", **tool["function"]} for tool in tools]),
    }


def console_spans(chats):
    for name, prompt, message, marks, tools in calls(chats):
        yield span(name, model_call(prompt, message, tools) | marks)


def _split_system(prompt):
    return (prompt[0]["content"], prompt[1:]) if prompt[0]["role"] == "system" else (None, prompt)


FORMATS = (list, sharegpt, chat_completions, responses, kept_responses, anthropic_messages, console_spans)

CHATS = [
    chat(system("Be brief."), user("2 + 2?"), reply("4", label=True)),
    chat(system("Be brief."), user("2 + 2?"), reply("4"), user("And 3 + 3?"), reply("7", label=False, feedback="6.")),
    chat(user("Käse?"), reply("Milk", label=False), user("No, cheese."), reply("Cheese", label=True)),
    chat(
        user("Oslo or Rome?"),
        reply("", tool_calls=[call("a", city="Oslo"), call("b", city="Rme")], label=False),
        result("b", "No such city."),
        result("a", "Snow."),
        reply("Again.", tool_calls=[call("c", city="Rome")]),
        result("c", "Sun."),
        reply("Rome.", label=True),
        tools=[WEATHER],
    ),
]
