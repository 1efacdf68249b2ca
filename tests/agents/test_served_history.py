"""What the model is shown of earlier turns, and what is stored of it."""

import asyncio
import json
from dataclasses import replace

import pytest

import erl
from erl.agents.agent import Actor, Lesson
from erl.agents.endpoint.recording import Recording
from erl.agents.endpoint.requests import ChatRequest
from erl.agents.env_agent import EnvAgent
from erl.chat.chat import Chat
from erl.chat.messages import reply_message
from erl.config.load import read_stored_config
from erl.credit.terms import make_rows
from erl.experience.lessons import ModelReflector
from erl.runs.episodes import attempt_record, calls_of
from erl.sft.demonstrations import Demonstration, encode
from tests import made
from tests.agents.test_env_agent import Scripted
from tests.chat import published
from tests.envs.playing import TASK, pool_of

LESSON = Lesson("LESSON", lambda system, lesson: f"{system} {lesson}".strip())
CALL = '<tool_call>\n{"name": "look", "arguments": {"at": "sun"}}\n</tool_call>'
REPLIES = [
    f"<think>\n{thought}\n</think>\n\n{text}" for thought, text in [("ONE", CALL), ("TWO", "Hot."), ("THREE", "Yes.")]
]
OPENING = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "How is it?"}]


class Weather(erl.Env):
    def reset(self, task):
        return erl.Start("Be brief.", "How is it?", tools=[self.look])

    def look(self, at: str):
        """Looks."""
        return "bright"

    def step(self, text):
        return erl.Step("Sure?", reward=float(text == "Yes."), done=text != "Hot.")


def actor_of(replies, template="qwen3", **settings):
    tokenizer = published.tokenizer(published.source(template))
    tokenizer.eos_token = "<|im_end|>"
    return Actor(Scripted(tokenizer, replies), Chat(tokenizer, **settings), 4000, 200, 1.0)


def as_env(actor, lesson=None):
    return asyncio.run(EnvAgent(pool_of(Weather)).attempt(actor, TASK, (0,), lesson))


def as_agent(actor, lesson=None, sent_back=reply_message):
    tools = as_env(actor_of(["No."])).calls[0].tools
    recording = Recording(actor, (0,), lesson, 8)
    messages = list(OPENING)
    for answer in [{"role": "tool", "name": "look", "content": "bright"}, {"role": "user", "content": "Sure?"}, None]:
        messages += [sent_back(ask(recording, messages, tools)), answer]
    return recording.finish(erl.Step(reward=1.0), ())


def ask(recording, messages, tools=()):
    request = ChatRequest(tuple(json.loads(json.dumps(messages))), tools)
    return asyncio.run(recording.answer(request, recording.take(request))).reply


def stored_calls(attempt):
    return calls_of(json.loads(json.dumps(attempt_record(attempt))))


def served(actor, call):
    options = {"tools": list(call.tools) or None, "add_generation_prompt": True, "return_dict": False}
    return tuple(actor.chat.tokenizer.apply_chat_template(list(call.messages), **options))


@pytest.mark.parametrize("lesson", [None, LESSON])
@pytest.mark.parametrize("play", [as_env, as_agent])
def test_every_prompt_is_what_a_server_writes_from_the_stored_messages(play, lesson):
    actor = actor_of(REPLIES)
    attempt = play(actor, lesson)
    assert actor.sampler.prompts == [served(actor, call) for call in stored_calls(attempt)]
    texts = [actor.chat.tokenizer.decode(ids) for ids in actor.sampler.prompts]
    assert [("ONE" in text, "TWO" in text) for text in texts] == [(False, False), (True, False), (False, False)]
    assert [call.row for call in attempt.calls] == [0, 0, 1]
    plain = play(actor_of(REPLIES))
    assert [call.without_lesson for call in attempt.calls] == [call.added_ids for call in plain.calls]


def test_a_demonstration_has_the_rows_of_the_same_chat_played():
    actor = actor_of(REPLIES)
    played = as_env(actor)
    last = stored_calls(played)[-1]
    shown = encode(Demonstration((*last.messages, last.reply), (2, 4, 6), last.tools), actor.chat, 4000)
    assert [(call.row, call.added_ids, call.completion.ids) for call in shown.calls] == [
        (call.row, call.added_ids, call.completion.ids) for call in played.calls
    ]
    assert stored_calls(shown) == stored_calls(played)


@pytest.mark.parametrize("play", [as_env, as_agent])
def test_the_sampled_history_keeps_every_thought_in_one_row(play):
    actor = actor_of(REPLIES, as_served=False)
    assert [call.row for call in play(actor).calls] == [0, 0, 0]
    assert REPLIES[1] in actor.chat.tokenizer.decode(actor.sampler.prompts[-1])


def test_a_run_from_before_the_key_resumes_with_the_sampled_history(tmp_path):
    (tmp_path / "config.yaml").write_text("model: {name: demo}")
    assert read_stored_config(tmp_path / "config.yaml").model.history == "sampled"
    assert made.config().model.history == "served"


def test_a_thought_that_the_client_drops_is_not_shown_though_the_template_would_keep_it():
    actor = actor_of(REPLIES)
    attempt = as_agent(actor, sent_back=lambda reply: reply_message(replace(reply, reasoning="")))
    assert "ONE" not in actor.chat.tokenizer.decode(actor.sampler.prompts[1])
    assert actor.sampler.prompts == [served(actor, call) for call in stored_calls(attempt)]


def test_a_reflection_in_the_attempt_follows_the_served_history():
    actor = actor_of([*REPLIES, "Look twice."])
    attempt = as_env(actor)
    reflection = asyncio.run(ModelReflector(actor).reflect_in(attempt, lambda keep: "Why?", (0,)))
    last = stored_calls(attempt)[-1]
    history = [*last.messages, last.reply, {"role": "user", "content": "Why?"}]
    asked = replace(last, history=history, length=len(history))
    assert reflection.prompt_ids == served(actor, asked)


def test_on_policy_distillation_reads_the_lesson_in_rows_that_the_retry_never_came_to():
    failing = [*REPLIES[:2], "No."]
    episode = made.episode(as_env(actor_of(failing)), as_env(actor_of(["Yes."]), LESSON))
    rows = make_rows([episode], made.config("algorithm.weights.on_policy=1"), 4000)
    taught = make_rows([made.episode(as_env(actor_of(failing), LESSON))], made.config(), 4000)
    assert [row.ids for row in rows if row.term == "on_policy"] == [row.ids for row in taught if row.term == "first"]


HISTORIES = {
    "whole": lambda turns: [OPENING[0], *turns],
    "with a clock": lambda turns: [{"role": "system", "content": f"It is {len(turns)}."}, *turns],
    "in a window": lambda turns: [OPENING[0], *turns[len(turns) // 4 * 2 :]],
    "with a reminder": lambda turns: [*turns, {"role": "system", "content": "Be brief."}],
}


@pytest.mark.parametrize("history", HISTORIES)
def test_stored_prompts_read_back_whole_and_grow_with_the_number_of_turns(history):
    def size(count):
        recording = Recording(actor_of(["Go."] * count, "qwen2_5"), (0,), None, count)
        turns = [OPENING[1]]
        sent = []
        for number in range(count):
            sent.append(tuple(HISTORIES[history](turns)))
            turns += [reply_message(ask(recording, sent[-1])), {"role": "user", "content": f"Room {number % 3}."}]
        attempt = recording.finish(erl.Step(), ())
        assert [call.messages for call in stored_calls(attempt)] == sent
        return len(json.dumps(attempt_record(attempt)))

    assert size(40) < 2.2 * size(20)


def test_an_attempt_of_an_earlier_release_says_where_it_is_not_whole():
    def old(replies):
        record = attempt_record(as_env(actor_of(replies)))
        del record["tools"]
        return [call.is_whole for call in calls_of(record)]

    assert (old(["Yes."]), old(REPLIES)) == ([True], [False] * 3)
