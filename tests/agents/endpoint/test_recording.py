"""What an agent's requests become: prompts, rows, and what the reflector reads."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from erl.agents.agent import Lesson
from erl.credit.terms import make_rows
from erl.types import End
from tests import made
from tests.agents.endpoint.playing import LOOK, Scripted, ask, call, chat, client, observe, play, text_of

SYSTEM = {"role": "system", "content": "Be brief."}
LESSON = Lesson("LESSON", lambda system, lesson: f"{system} {lesson}".strip())


def assistant(content):
    return {"role": "assistant", "content": content}


def result(message, content="bright"):
    return {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": content}


def rows(attempt, term="first", retry=None):
    return [row for row in make_rows([made.episode(attempt, retry)], made.config(), 1000) if row.term == term]


def trained(rows):
    return [text_of([row.ids[position] for position in row.positions]) for row in rows]


def look_then_answer(llm):
    message = ask(llm, SYSTEM, "hi", tools=[LOOK]).message
    return ask(llm, SYSTEM, "hi", message, result(message), tools=[LOOK]).message.content


def test_a_chat_with_a_tool_is_one_row_and_equals_the_templates_rendering():
    _, attempt = observe(look_then_answer, Scripted(call(), "done"), task={"answer": 7})
    (row,) = rows(attempt)
    head = f"<s>tools:{json.dumps([LOOK])}<e><s>system:Be brief.<e><s>user:hi<e>"
    assert text_of(row.ids) == f"{head}<s>assistant:{call()}<e><s>tool:bright<e><s>assistant:done<e>"
    assert trained([row]) == [f"{call()}<e>done<e>"]
    assert (attempt.system, attempt.observation, attempt.gold) == ("Be brief.", "hi", ("7",))
    assert [(each.observation, each.reward) for each in attempt.calls] == [("bright", 0.0), ("", 1.0)]
    assert (attempt.end, attempt.success) == (End.DONE, True)


def test_a_reply_is_continued_from_its_own_ids_however_the_client_spells_it():
    def agent(llm):
        ask(llm, "hi", tools=[LOOK])
        function = {"name": "look", "arguments": '{\n "n": 1, "at": "ab"}'}
        respelt = {"role": "assistant", "content": "", "tool_calls": [{"id": "mine", "function": function}]}
        in_parts = {"role": "user", "content": [{"type": "text", "text": "hi"}]}
        ask(llm, in_parts, respelt, {"role": "tool", "tool_call_id": "mine", "content": "x"}, tools=[LOOK])

    sampler = Scripted(call('{"at":"ab","n":1.0}'))
    _, attempt = observe(agent, sampler)
    first, second = sampler.requests
    sampled = first.prompt_ids + attempt.calls[0].completion.ids
    assert second.prompt_ids[: len(sampled)] == sampled
    assert tuple(chat().tokenizer.encode(text_of(sampled))) != sampled
    assert len(rows(attempt)) == 1


def test_a_call_with_bad_json_reaches_the_agent_as_written_and_is_continued():
    def agent(llm):
        message = ask(llm, "hi", tools=[LOOK]).message
        with pytest.raises(json.JSONDecodeError):
            json.loads(message.tool_calls[0].function.arguments)
        ask(llm, "hi", message, result(message, "bad JSON"), tools=[LOOK])

    _, attempt = observe(agent, Scripted(call("{oops"), "sorry"))
    assert trained(rows(attempt)) == [call("{oops") + "<e>sorry<e>"]


def summarising(llm):
    one = ask(llm, SYSTEM, "hi").message
    summary = ask(llm, SYSTEM, "hi", one, "Sum up.").message.content
    three = ask(llm, SYSTEM, f"So far: {summary}").message
    ask(llm, SYSTEM, f"So far: {summary}", three, "Go on.")


def test_a_summary_in_place_of_the_history_trains_each_reply_once():
    sampler = Scripted("one", "two", "three", "four")
    _, attempt = observe(summarising, sampler)
    assert trained(rows(attempt)) == ["one<e>two<e>", "three<e>four<e>"]
    assert sampler.prompts[2] == "<s>system:Be brief.<e><s>user:So far: two<e><s>assistant:"
    assert [each.observation for each in attempt.calls] == ["Sum up.", "So far: two", "Go on.", ""]


def test_an_edited_reply_is_shown_as_edited_and_not_trained():
    def agent(llm):
        one = ask(llm, "hi").message
        ask(llm, "hi", one, "more")
        ask(llm, "hi", one, "more", assistant("TWO"), "again")

    sampler = Scripted("ab", "two", "three")
    _, attempt = observe(agent, sampler)
    assert trained(rows(attempt)) == ["ab<e>two<e>", "three<e>"]
    assert sampler.prompts[2] == sampler.prompts[1] + "TWO<e><s>user:again<e><s>assistant:"
    assert sampler.requests[2].prompt_ids[: len(sampler.requests[1].prompt_ids)] == sampler.requests[1].prompt_ids


def test_other_tools_start_a_branch():
    def agent(llm):
        ask(llm, "hi", ask(llm, "hi").message, "more", tools=[LOOK])

    sampler = Scripted("one", "two")
    _, attempt = observe(agent, sampler)
    assert trained(rows(attempt)) == ["one<e>", "two<e>"]
    assert sampler.prompts[1].startswith("<s>tools:")


def test_calls_made_side_by_side_are_sampled_together_and_trained_once():
    both_asked = asyncio.Barrier(2)

    async def before_reply():
        if len(sampler.requests) > 1:
            await both_asked.wait()

    def agent(llm):
        one = ask(llm, "hi").message
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda question: ask(llm, "hi", one, question), ["left", "right"]))

    sampler = Scripted("one", "two", before_reply=before_reply)
    _, attempt = observe(agent, sampler)
    assert trained(rows(attempt)) == ["one<e>two<e>", "two<e>"]


def test_earlier_turns_that_the_agent_wrote_are_history_and_not_trained():
    _, attempt = observe(lambda llm: ask(llm, {"role": "developer", "content": "Dev."}, "2+2", assistant("4"), "3+3"))
    assert (attempt.system, attempt.observation) == ("Dev.", "3+3")
    assert [message["content"] for message in attempt.history] == ["2+2", "4"]
    assert trained(rows(attempt)) == ["hello<e>"]


def test_a_stop_string_ends_the_reply_and_what_is_trained():
    def agent(llm):
        choice = ask(llm, "hi", stop=["never", "\nSeen: "])
        ask(llm, "hi", choice.message, "Seen: rain")
        return choice

    sampler = Scripted("Act: look\nSeen: sun", "done")
    choice, attempt = observe(agent, sampler)
    assert (choice.message.content, choice.finish_reason) == ("Act: look", "stop")
    assert trained(rows(attempt)) == ["Act: look\nSeen: ", "done<e>"]
    assert "Act: look<e><s>user:Seen: rain" in sampler.prompts[1]


@pytest.mark.parametrize("agent", [look_then_answer, summarising, lambda llm: ask(llm, "no system prompt")])
def test_on_a_retry_the_model_sees_the_lesson_and_the_distilled_rows_do_not(agent):
    replies = [call(), "done"] if agent is look_then_answer else ["one", "two", "three", "four"]
    _, first = observe(agent, Scripted(*replies))
    sampler = Scripted(*replies)
    _, retry = observe(agent, sampler, lesson=LESSON)
    assert all(prompt.count("LESSON<e>") == 1 for prompt in sampler.prompts)
    assert retry.system.endswith("LESSON")
    assert all("LESSON" in text_of(row.ids) for row in rows(first, "second", retry))
    distilled = rows(first, "distill", retry)
    assert [(row.ids, list(row.positions)) for row in distilled] == [
        (row.ids, list(row.positions)) for row in rows(first)
    ]


def test_the_agent_cannot_tell_a_retry_from_a_first_attempt():
    def agent(llm):
        messages = [SYSTEM, {"role": "user", "content": "hi"}]
        response = client(llm).chat.completions.create(model=llm.model, messages=messages).to_dict()
        return response | {"id": 0, "created": 0, "model": 0}  # which are new in every attempt

    assert observe(agent, lesson=LESSON)[0] == observe(agent)[0]


def test_a_lesson_that_replaces_the_system_prompt_leaves_a_sub_agents_alone():
    def agent(llm):
        ask(llm, SYSTEM, "hi")
        ask(llm, {"role": "system", "content": "You check."}, "hi")

    replaced = Scripted()
    observe(agent, replaced, lesson=Lesson("LESSON", lambda system, lesson: lesson))
    appended = Scripted()
    observe(agent, appended, lesson=LESSON)
    systems = [prompt.partition("<e>")[0].removeprefix("<s>system:") for prompt in replaced.prompts + appended.prompts]
    assert systems == ["LESSON", "You check.", "Be brief. LESSON", "You check. LESSON"]


@pytest.mark.parametrize("length", [100, 100_000])
def test_a_prompt_past_the_context_gets_400_and_ends_the_attempt_as_truncated(length):
    def agent(task, llm):
        ask(llm, "hi", ask(llm, "hi").message, "x" * length)

    attempt = play(agent, context=64)
    assert (attempt.end, attempt.reward, len(attempt.calls), attempt.metrics) == (End.CONTEXT, 0, 1, {"crashed": 0})
    assert play(lambda task, llm: ask(llm, "x" * length), context=64).end is End.CONTEXT


HUGE = "1 2 " * 50_000
HUGE_CALL = {"id": "1", "function": {"name": "look", "arguments": json.dumps({"at": HUGE})}}


@pytest.mark.parametrize(
    ("message", "description"),
    [
        (assistant(HUGE), ""),
        (assistant("") | {"tool_calls": [HUGE_CALL]}, ""),
        (assistant("") | {"reasoning": HUGE}, ""),
        (assistant(""), HUGE),
    ],
    ids=["text", "arguments", "reasoning", "schema"],
)
def test_a_huge_request_is_refused_and_not_encoded_whole(message, description, monkeypatch):
    encoded = []
    encode = chat().tokenizer.encode
    monkeypatch.setattr(chat().tokenizer, "encode", lambda text, **more: encoded.append(text) or encode(text, **more))
    tool = {"type": "function", "function": {"name": "look", "description": description}}
    assert play(lambda task, llm: ask(llm, "hi", message, "more", tools=[tool])).end is End.CONTEXT
    assert sum(map(len, encoded)) < 10_000


def test_every_message_that_the_model_reads_is_stored_once():
    def agent(llm):
        def system(content):
            return {"role": "system", "content": content}

        one = ask(llm, SYSTEM, "hi").message
        two = ask(llm, SYSTEM, "hi", one, system("Call a tool.")).message
        ask(llm, system("You check."), "2+2", assistant("4"), "3+3")
        ask(llm, SYSTEM, "hi", one, "Or else?")
        with pytest.raises(openai.BadRequestError):
            ask(llm, SYSTEM, "x" * 1000)
        ask(llm, system("Be long."), "hi", one, system("Call a tool."), two, "Or else?")

    _, attempt = observe(agent, Scripted("one", "two", "three", "four", "five"))
    observations = ["Call a tool.", "You check.\n2+2\nYou: 4\n3+3", "Or else?", "Be long.\nOr else?", ""]
    assert [each.observation for each in attempt.calls] == observations


def test_questions_that_open_an_attempt_side_by_side_are_all_stored():
    both_asked = asyncio.Barrier(2)

    def agent(llm):
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda question: ask(llm, question), ["left", "right"]))

    _, attempt = observe(agent, Scripted(before_reply=both_asked.wait))
    assert {attempt.observation, attempt.calls[0].observation} == {"left", "right"}


def test_an_agent_can_recover_from_a_full_context():
    def agent(llm):
        with pytest.raises(openai.BadRequestError) as refused:
            ask(llm, "x" * 100)
        ask(llm, "short")
        return refused.value.code

    code, attempt = observe(agent, context=64)
    assert (code, attempt.end, attempt.observation) == ("context_length_exceeded", End.DONE, "short")


def test_max_turns_bounds_the_model_calls():
    def endless(task, llm):
        while True:
            ask(llm, "hi")

    attempt = play(endless, max_turns=3)
    assert (attempt.end, len(attempt.calls), attempt.success) == (End.TURNS, 3, False)
    assert [each.observation for each in attempt.calls] == ["hi"] * 3
