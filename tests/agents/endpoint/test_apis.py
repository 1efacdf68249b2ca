"""What holds through every API: lessons, branches, errors, and the attempt's name for the model."""

import json
import logging
import re

import pytest

from erl.agents.endpoint import anthropic_messages, chat_completions, responses
from erl.agents.endpoint.requests import Refusal
from erl.agents.endpoint.server import MAX_BODY_BYTES
from tests.agents.endpoint import harnesses
from tests.agents.endpoint.clients import APIS, Chat, anthropic_client, openai_client
from tests.agents.endpoint.playing import LOOK, Scripted, ask, call, endpoint, observe, play, play_many, text_of
from tests.agents.endpoint.test_agent import curl, shell
from tests.agents.endpoint.test_recording import LESSON, rows, trained
from tests.agents.endpoint.test_server import HI, post

READERS = [
    (chat_completions, harnesses.CHAT),
    (responses, harnesses.CODEX),
    (anthropic_messages, harnesses.CLAUDE_CODE),
]


def with_a_helper(api):
    """Two calls in one reply, a sub-agent that answers them, and two more turns."""

    def agent(llm):
        main = api(llm, "Be brief.", LOOK["function"])
        said = [main.say("hi")]
        said.append(api(llm, "Help.", LOOK["function"]).say("sun?"))
        return [*said, main.say("bright"), main.say("more")]

    return agent


@pytest.mark.parametrize("api", APIS.values(), ids=APIS)
def test_a_history_stays_one_row_a_sub_agent_is_a_branch_and_both_read_the_lesson(api):
    replies = ["ab" + call('{"at":"sun"}') + call('{"at":"lün"}'), "bright", "abab", ""]
    sampler = Scripted(*replies)
    said, attempt = observe(with_a_helper(api), sampler, lesson=LESSON)
    assert said == [("ab", [{"at": "sun"}, {"at": "lün"}]), ("bright", []), ("abab", []), ("", [])]
    assert [each.row for each in attempt.calls] == [0, 1, 0, 0]
    assert trained(rows(attempt)) == [f"{replies[0]}<e>abab<e><e>", "bright<e>"]
    assert ["<s>system:Be brief. LESSON<e>" in prompt for prompt in sampler.prompts] == [True, False, True, True]
    assert "<s>system:Help. LESSON<e>" in sampler.prompts[1]
    assert not any("LESSON" in text_of(each.lessonless_ids or ()) for each in attempt.calls)
    assert attempt == observe(with_a_helper(Chat), Scripted(*replies), lesson=LESSON)[1]


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        (
            "/responses",
            harnesses.CODEX,
            "<s>system:Code.\n\nAsk first.<e><s>user:In /src.\nMend it.<e><s>assistant:Looking."
            '<tool_call>\n{"name": "sky__look", "arguments": {"at": "lün"}}\n</tool_call>'
            '<tool_call>\n{"name": "patch", "arguments": {"input": "+x"}}\n</tool_call><e>'
            "<s>tool:one\ntwo<e><s>tool:done<e><s>assistant:",
        ),
        (
            "/messages?beta=true",
            harnesses.CLAUDE_CODE,
            "<s>system:Code.\nAsk.<e><s>user:In /src.\nMend it.<e><s>system:Linux.<e><s>assistant:Looking."
            '<tool_call>\n{"name": "look", "arguments": {"at": "lün"}}\n</tool_call>'
            '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call><e>'
            "<s>tool:one\ntwo<e><s>tool:<e><s>tool:late<e><s>user:Go on.<e><s>assistant:",
        ),
    ],
    ids=["codex", "claude-code"],
)
def test_a_coding_harness_is_answered_with_no_warning(path, body, expected, caplog):
    sampler = Scripted()
    with caplog.at_level(logging.WARNING):
        headers = {"anthropic-beta": "claude-code-20250219,interleaved-thinking-2025-05-14"}
        response, _ = observe(lambda llm: post(llm, body | {"stream": True}, path=path, **headers), sampler)
    assert (response.status_code, response.headers["content-type"].split(";")[0]) == (200, "text/event-stream")
    assert re.sub(r"(?s)<think>.*</think>\s*", "", sampler.prompts[0].partition("<e>")[2]) == expected
    assert caplog.messages == []


@pytest.mark.parametrize(("api", "body"), READERS[1:], ids=["responses", "messages"])
def test_a_thought_that_is_sent_back_belongs_to_its_reply(api, body):
    thoughtful = [message for message in api.read_messages(body) if "reasoning_content" in message]
    assert [(each["reasoning_content"], each["content"]) for each in thoughtful] == [("Hm.", "Looking.")]


def test_a_schema_and_a_forced_call_constrain_the_sampler_alike_through_each_api():
    schema = {"type": "object", "properties": {"at": {"type": "string"}}}
    form = {"type": "json_schema", "schema": schema}
    asked = [
        ("chat", {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}),
        ("responses", {"text": {"format": {"name": "x", **form}}}),
        ("messages", {"output_config": {"format": form}}),
        ("chat", {"tool_choice": "required"}),
        ("responses", {"tool_choice": {"type": "function", "name": "look"}}),
        ("messages", {"tool_choice": {"type": "any"}}),
    ]
    sampler = Scripted(*["{}"] * 3, call("{}"))
    observe(lambda llm: [APIS[api](llm, "", LOOK["function"], **more).say("hi") for api, more in asked], sampler)
    constraints = [request.constraint for request in sampler.requests]
    assert constraints == [constraints[0]] * 3 + [constraints[3]] * 3
    assert None not in constraints
    assert constraints[0] != constraints[3]


def test_a_wrong_key_and_a_huge_body_get_each_makers_error():
    def agent(llm):
        huge = b" " * (MAX_BODY_BYTES + 1)
        refused = [post(llm, *how, path=path) for path in ("/responses", "/messages") for how in [({}, "x"), (huge,)]]
        return [(each.status_code, each.json().get("type"), each.json()["error"]["type"]) for each in refused]

    assert observe(agent)[0] == [
        (401, None, "invalid_request_error"),
        (413, None, "invalid_request_error"),
        (401, "error", "authentication_error"),
        (413, "error", "request_too_large"),
    ]


def test_a_count_is_the_prompts_length_without_the_lesson_and_is_no_call():
    def agent(llm):
        claude = anthropic_client(llm).messages
        counts = [
            claude.count_tokens(model=llm.model, messages=HI).input_tokens,
            openai_client(llm).responses.input_tokens.count(model=llm.model, input="hi").input_tokens,
            claude.create(model=llm.model, messages=HI, max_tokens=9).usage.input_tokens,
        ]
        long, huge = ([{"role": "user", "content": "x" * length}] for length in (150, 100_000))
        past = claude.count_tokens(model=llm.model, messages=long).input_tokens
        return counts, past, post(llm, {"messages": huge}, path="/messages/count_tokens").json()["error"]["message"]

    (counts, past, refusal), attempt = observe(agent, lesson=LESSON, context=100, max_turns=1)
    assert (counts, past) == ([20] * 3, 168)  # <s>user:hi<e><s>assistant: has 3 special tokens and 17 letters
    assert refusal.startswith("prompt is too long")
    assert (len(attempt.calls), attempt.end, attempt.calls[0].observation) == (1, "done", "")


def test_each_attempt_has_a_name_for_the_model_that_neither_the_model_nor_the_reflector_reads():
    names = []

    def agent(task, llm):
        names.append(llm.model)
        ask(llm, f"You are {llm.model}.")
        return 0.0, f"{llm.model} failed."

    sampler = Scripted()
    attempts = [attempt for _ in range(2) for attempt in play_many(endpoint(agent), sampler, [{}, {}])]
    assert len(set(names)) == 4
    assert set(sampler.prompts) == {"<s>user:You are erl-policy.<e><s>assistant:"}
    assert {attempt.feedback for attempt in attempts} == {"erl-policy failed."}


def test_a_request_for_another_model_is_answered_with_a_warning(caplog):
    observe(lambda llm: anthropic_client(llm).messages.create(model="a-judge", messages=HI, max_tokens=9))
    assert "asks for the model 'a-judge'. The policy answers" in caplog.text


@curl
def test_a_command_is_given_the_variables_of_anthropics_clients(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "the-users-own")
    body = json.dumps({"model": "'$ANTHROPIC_MODEL'", "messages": HI, "max_tokens": 9})
    keys = ["x-api-key: $ANTHROPIC_API_KEY", "Authorization: Bearer $ANTHROPIC_AUTH_TOKEN"]
    asks = [f"""curl -fsS "$ANTHROPIC_BASE_URL/v1/messages" -H "{key}" -d '{body}' >&2""" for key in keys]
    attempt = play(shell(" && ".join([*asks, '[ "$ANTHROPIC_MODEL" = "$OPENAI_MODEL" ]', "echo 1"])))
    assert (len(attempt.calls), attempt.reward) == (2, 1)


def places(value, path=()):
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for key, each in inner for place in [(*path, key), *places(each, (*path, key))]]


def with_value(body, place, value):
    copy = holder = json.loads(json.dumps(body))
    for key in place[:-1]:
        holder = holder[key]
    holder[place[-1]] = value
    return copy


@pytest.mark.parametrize(("api", "body"), READERS, ids=["chat", "responses", "messages"])
def test_a_wrong_value_in_any_place_is_read_or_refused(api, body):
    choice = {"type": "tool", "name": "look"}
    if api is responses:
        choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "patch"}]}
    form = {"format": {"type": "json_schema", "schema": {}}}
    if api is not chat_completions:
        body = body | {"tool_choice": choice, "text": form, "output_config": form}
    api.read_request(body)
    refused = 0
    for place in places(body):
        for value in (None, True, 1.5, "", "x", [], [[]], [{}], {}, {"type": []}):
            try:
                request = api.read_request(with_value(body, place, value))
            except Refusal:
                refused += 1
            else:
                assert all(isinstance(message["content"], str) for message in request.messages)
    assert refused > 100
