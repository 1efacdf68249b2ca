"""Attempts through the real endpoint, with a model that says what the test tells it to."""

import asyncio
import contextlib
import functools
from dataclasses import replace

import openai
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from erl.agents.agent import Actor
from erl.agents.endpoint.agent import EndpointAgent
from erl.chat.chat import Chat
from erl.config.schema import EnvConfig
from erl.envs.catalog import open_suites
from erl.envs.runtime.pool import EnvPool
from erl.system.loops import run_to_end
from erl.types import Completion, Stop, Task

TEMPLATE = """\
{% if tools %}<s>tools:{{ tools | tojson }}<e>{% endif %}
{% for m in messages %}{% if m.content == 'refuse me' %}{{ raise_exception('not that') }}{% endif %}
<s>{{ m.role }}:{{ m.content }}{% for call in m.tool_calls or [] %}<tool_call>
{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}
</tool_call>{% endfor %}<e>{% endfor %}
{% if add_generation_prompt %}<s>assistant:{% endif %}"""
LOOK = {"type": "function", "function": {"name": "look", "description": "Look.", "parameters": {"type": "object"}}}
HTTP = openai.DefaultHttpxClient(trust_env=False)


@functools.cache
def chat():
    """A token for each byte, and one for `ab`, which the scripted model never uses."""
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "<e>"])
    return Chat(transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<e>", chat_template=TEMPLATE))


def text_of(ids):
    return chat().tokenizer.decode(ids)


def call(arguments='{"at": "sun"}'):
    return f'<tool_call>\n{{"name": "look", "arguments": {arguments}}}\n</tool_call>'


class Scripted:
    """Gives its replies in turn, and then the last one again. `before_reply` may hold one back."""

    def __init__(self, *replies, before_reply=None):
        self.replies = replies or ["hello"]
        self.before_reply = before_reply
        self.requests = []

    @property
    def prompts(self):
        return [text_of(request.prompt_ids) for request in self.requests]

    async def sample(self, request):
        reply = self.replies[min(len(self.requests), len(self.replies) - 1)]
        self.requests.append(request)
        if self.before_reply:
            await self.before_reply()
        tokenizer = chat().tokenizer
        ids = [*(id_ for letter in reply for id_ in tokenizer.encode(letter)), tokenizer.eos_token_id]
        kept = tuple(ids[: request.max_tokens])
        return Completion(kept, (-1.0,) * len(kept), Stop.EOS if len(kept) == len(ids) else Stop.LENGTH, 0)


def client(llm, **options):
    return openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key, http_client=HTTP, **options)


def ask(llm, *messages, **options):
    """The first choice. A message that is a string is the user's."""
    messages = [{"role": "user", "content": each} if isinstance(each, str) else each for each in messages]
    return client(llm).chat.completions.create(model=llm.model, messages=messages, **options).choices[0]


functions = []


def latest_function(task, llm):
    return functions[-1](task, llm)


def endpoint(agent, serial=False, **env):
    """`agent` is a function, or the suite's options."""
    if callable(agent):
        functions.append(agent)
        agent = {"function": f"{__name__}:latest_function"}
    suite = open_suites(replace(EnvConfig(name="agent", options=agent), **env), 0)["agent"]
    return EndpointAgent(suite, EnvPool({suite.name: suite}, serial=serial))


def play_many(agent, sampler, tasks, lesson=None, context=1000):
    actor = Actor(sampler, chat(), context, max_tokens=200, temperature=0.7)

    async def collect():
        async with asyncio.TaskGroup() as group:
            attempts = [
                group.create_task(agent.attempt(actor, Task(str(number), "agent", task), (number,), lesson))
                for number, task in enumerate(tasks)
            ]
        return [attempt.result() for attempt in attempts]

    with contextlib.closing(agent):
        return run_to_end(collect())


def play(agent, sampler=None, lesson=None, context=1000, task=None, **env):
    return play_many(endpoint(agent, **env), sampler or Scripted(), [task or {}], lesson, context)[0]


def observe(function, sampler=None, **settings):
    """What `function(llm)` returns as an agent, and the attempt. What it raises is raised here."""
    outcomes = []

    def agent(task, llm):
        try:
            outcomes.append(function(llm))
        except BaseException as error:
            outcomes.append(error)
        return 1.0

    attempt = play(agent, sampler, **settings)
    if isinstance(outcomes[0], BaseException):
        raise outcomes[0]
    return outcomes[0], attempt
