"""One conversation through each API, by its maker's own client. `say` gives a reply's text and its calls' arguments."""

import json

import anthropic
import openai

OPENAI_HTTP = openai.DefaultHttpxClient(trust_env=False)
ANTHROPIC_HTTP = anthropic.DefaultHttpxClient(trust_env=False)


def openai_client(llm):
    return openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key, http_client=OPENAI_HTTP)


def anthropic_client(llm):
    return anthropic.Anthropic(base_url=llm.anthropic_base_url, api_key=llm.api_key, http_client=ANTHROPIC_HTTP)


class Conversation:
    """`function` is a tool's name, description and parameters. `say` answers the last reply's calls, or else speaks."""

    def __init__(self, llm, system, function, **options):
        self.llm = llm
        self.system = system
        self.function = function
        self.options = {"model": llm.model, **options}
        self.history = []
        self.call_ids = []


class Chat(Conversation):
    def say(self, text):
        results = [{"role": "tool", "tool_call_id": id_, "content": text} for id_ in self.call_ids]
        self.history += results or [{"role": "user", "content": text}]
        completion = openai_client(self.llm).chat.completions.create(
            messages=[{"role": "system", "content": self.system}, *self.history],
            tools=[{"type": "function", "function": self.function}],
            **self.options,
        )
        message = completion.choices[0].message
        self.history.append(message)
        calls = message.tool_calls or []
        self.call_ids = [call.id for call in calls]
        return message.content or "", [json.loads(call.function.arguments) for call in calls]


class Responses(Conversation):
    def say(self, text):
        results = [{"type": "function_call_output", "call_id": id_, "output": text} for id_ in self.call_ids]
        response = self.create(results or [{"role": "user", "content": text}])
        calls = [item for item in response.output if item.type == "function_call"]
        self.call_ids = [call.call_id for call in calls]
        return response.output_text, [json.loads(call.arguments) for call in calls]

    def create(self, items):
        response = self.send(input=self.history + items, store=False)
        self.history += items + response.output
        return response

    def send(self, **request):
        tools = [{"type": "function", **self.function, "strict": None}]
        create = openai_client(self.llm).responses.create
        return create(instructions=self.system, tools=tools, **request, **self.options)


class StoredResponses(Responses):
    previous = None

    def create(self, items):
        response = self.send(input=items, previous_response_id=self.previous)
        self.previous = response.id
        return response


class Messages(Conversation):
    def say(self, text):
        results = [{"type": "tool_result", "tool_use_id": id_, "content": text} for id_ in self.call_ids]
        self.history.append({"role": "user", "content": results or text})
        function = dict(self.function)
        function["input_schema"] = function.pop("parameters")
        create = anthropic_client(self.llm).messages.create
        message = create(system=self.system, messages=self.history, tools=[function], max_tokens=150, **self.options)
        self.history.append({"role": "assistant", "content": message.content})
        calls = [block for block in message.content if block.type == "tool_use"]
        self.call_ids = [call.id for call in calls]
        return "".join(block.text for block in message.content if block.type == "text"), [call.input for call in calls]


APIS = {"chat": Chat, "responses": Responses, "stored": StoredResponses, "messages": Messages}
