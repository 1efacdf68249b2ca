"""The ids and the record of an attempt at an `Env`, with a sampler that says what it is told to."""

import asyncio
import json
import math
import pickle
from pathlib import Path

import pytest
import transformers

import erl
from erl.agents.agent import Actor, Lesson
from erl.agents.env_agent import EnvAgent
from erl.chat.chat import Chat
from erl.envs.runtime.pool import EnvPool
from erl.types import Completion, End, Stop
from tests import needs
from tests.chat.tool_words import call_token
from tests.envs.playing import TASK, pool_of
from tests.envs.runtime.shop import Shop

HUGE = "log line. " * 1_000_000
EARLIER = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Good day."}]


class Given(erl.Env):
    """Gives the start and the steps that a test has set."""

    start = erl.Start()
    steps = ()

    def reset(self, task):
        self.left = list(self.steps)
        return self.start

    def step(self, text):
        return self.left.pop(0)


class Scripted:
    def __init__(self, tokenizer, replies):
        self.completions = [(*tokenizer.encode(reply), tokenizer.eos_token_id) for reply in replies]
        self.prompts = []

    async def sample(self, request):
        self.prompts.append(request.prompt_ids)
        ids = self.completions.pop(0)
        return Completion(ids, (-1.0,) * len(ids), Stop.EOS, 0)


def smol():
    return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def chat():
    return Chat(smol())


def attempt_of(pool: EnvPool, chat, replies, context=2000, lesson=None):
    sampler = Scripted(chat.tokenizer, replies)
    actor = Actor(sampler, chat, context, max_tokens=64, temperature=1.0)
    lesson = lesson and Lesson(lesson, "{} {}".format)
    return asyncio.run(EnvAgent(pool).attempt(actor, TASK, (0,), lesson)), sampler.prompts


@pytest.fixture
def given(chat, monkeypatch):
    def play(start, *steps, context=2000, lesson=None, replies=None):
        monkeypatch.setattr(Given, "start", start)
        monkeypatch.setattr(Given, "steps", steps)
        return attempt_of(pool_of(Given, context=context), chat, replies or ["Hm."] * len(steps), context, lesson)

    return play


def rendered(tokenizer, messages, tools=None):
    return tuple(tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, return_dict=False))


def test_earlier_turns_stand_between_the_system_prompt_and_the_observation_and_are_not_trained(given, chat):
    attempt, prompts = given(erl.Start("Be kind.", "Tea?", messages=EARLIER), erl.Step(done=True), lesson="Say yes.")
    (call,) = attempt.calls
    turns = [*EARLIER, {"role": "user", "content": "Tea?"}]
    assert prompts == [rendered(chat.tokenizer, [{"role": "system", "content": "Be kind. Say yes."}, *turns])]
    assert call.lessonless_ids == rendered(chat.tokenizer, [{"role": "system", "content": "Be kind."}, *turns])
    assert list(attempt.history) == EARLIER


def test_a_whole_chat_given_as_messages_is_the_same_start(given):
    whole = [{"role": "system", "content": "Be kind."}, *EARLIER, {"role": "user", "content": "Tea?"}]
    end = erl.Step(done=True)
    assert given(erl.Start(messages=whole), end) == given(erl.Start("Be kind.", "Tea?", messages=EARLIER), end)


@pytest.mark.parametrize(
    "messages",
    [
        "Hello.",
        ["Hello."],
        [*EARLIER, {"role": "system", "content": "Hi."}],
        [{"role": "assistant", "tool_calls": [{"id": "1"}]}],
    ],
)
def test_earlier_turns_of_the_wrong_shape_are_refused(given, messages):
    with pytest.raises(erl.InputError, match=r"Given\.reset must return"):
        given(erl.Start(messages=messages))


@needs.package("trl")
def test_calls_and_results_give_the_ids_of_the_templates_own_rendering():
    import trl

    tokenizer = smol()
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates/qwen2_5.jinja").read_text()
    calls = [("add", {"item": "tea"}), ("price", {"item": "gold"})]
    replies = ["\n".join(call_token(*call) for call in calls), "Enough."]
    pool = pool_of(Shop)
    attempt, prompts = attempt_of(pool, Chat(tokenizer), replies)

    async def schemas():
        async with pool.open(TASK) as env:
            return list((await env.reset()).tools)

    functions = [{"type": "function", "function": {"name": name, "arguments": given}} for name, given in calls]
    history = [
        {"role": "system", "content": "Shop."},
        {"role": "user", "content": "Buy tea."},
        {"role": "assistant", "content": "", "tool_calls": functions},
        {"role": "tool", "content": json.dumps({"tea": 1})},
        {"role": "tool", "content": "KeyError: 'gold'"},
    ]
    assert prompts[1] == rendered(tokenizer, history, asyncio.run(schemas()))
    assert [call.row for call in attempt.calls] == [0, 0]
    assert (attempt.end, attempt.metrics) == (End.DONE, {"tool_calls": 2, "tool_errors": 1})


def test_replies_that_only_call_tools_run_out_of_turns(chat):
    attempt, prompts = attempt_of(pool_of(Shop, max_turns=2), chat, [call_token("add", {"item": "tea"})] * 3)
    assert (attempt.end, attempt.success, len(attempt.calls)) == (End.TURNS, False, 2)
    assert "Put an item in the basket." in chat.tokenizer.decode(prompts[0])


def test_a_metric_is_the_mean_over_the_steps_that_measured_it(given):
    steps = [erl.Step(metrics={"a": 1, "b": math.nan}), erl.Step(metrics={"a": 0, "b": 4, "c": None}, done=True)]
    assert given(erl.Start(), *steps)[0].metrics == {"a": 0.5, "b": 4}
    with pytest.raises(erl.InputError, match="a number as its metric a"):
        given(erl.Start(), erl.Step(metrics={"a": "high"}))


@pytest.mark.parametrize("reward", [-1e200, 10**400])
def test_a_reward_too_large_for_the_loss_is_a_fault(given, reward):
    assert given(erl.Start(), erl.Step(reward=reward, done=True))[0].end is End.ERROR


def flood():
    return HUGE


def explode():
    raise ValueError(HUGE)


@pytest.mark.parametrize(
    ("start", "step", "reply", "end"),
    [
        (erl.Start(system=HUGE), None, "", End.CONTEXT),
        (erl.Start(observation=HUGE, gold=(HUGE,)), None, "", End.CONTEXT),
        (erl.Start(messages=[{"role": "user", "content": "Hello. " * 100}] * 10_000), None, "", End.CONTEXT),
        (erl.Start(), erl.Step(HUGE), "Hm.", End.CONTEXT),
        (erl.Start(), erl.Step(HUGE[:100_000]), "Hm.", End.CONTEXT),
        (erl.Start(), erl.Step(HUGE, 1.0, True, feedback=HUGE), "Hm.", End.DONE),
        (erl.Start(tools=[flood]), None, call_token("flood", {}), End.CONTEXT),
        (erl.Start(tools=[explode]), None, call_token("explode", {}), End.CONTEXT),
    ],
    ids=["system", "start", "messages", "step", "long step", "last step", "result", "error"],
)
def test_a_huge_text_is_neither_encoded_nor_kept_whole(given, chat, monkeypatch, start, step, reply, end):
    encoded = []
    encode = chat.tokenizer.encode
    monkeypatch.setattr(chat.tokenizer, "encode", lambda text, **more: encoded.append(text) or encode(text, **more))
    attempt, _ = given(start, step, context=500, replies=[reply])
    assert attempt.end is end
    assert attempt.success == (end is End.DONE)
    assert sum(map(len, encoded)) < 30_000
    assert len(pickle.dumps(attempt)) < 50_000


def test_a_long_text_of_few_tokens_is_read_whole(given, chat):
    text = "-" * 16 * 400
    attempt, prompts = given(erl.Start(), erl.Step(text), erl.Step(done=True), context=500)
    assert attempt.calls[0].observation == text
    assert text in chat.tokenizer.decode(prompts[1])
