"""The Messages API as Anthropic's client meets it."""

import dataclasses
import json

import anthropic
import pydantic
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent

from erl.agents.endpoint import anthropic_messages
from erl.types import End
from tests.agents.endpoint import harnesses
from tests.agents.endpoint.clients import anthropic_client
from tests.agents.endpoint.playing import TEMPLATE, Scripted, call, observe
from tests.agents.endpoint.test_responses import THOUGHTFUL
from tests.agents.endpoint.test_server import HI, post

TOOLS = [{"name": "look", "description": "Look.", "input_schema": {"type": "object"}}]


def create(llm, messages=HI, max_tokens=999, **options):
    return anthropic_client(llm).messages.create(model=llm.model, messages=messages, max_tokens=max_tokens, **options)


def assert_whole(message, attempt):
    thought, text, *calls = message.content
    assert (thought.thinking, bool(thought.signature), text.text) == ("Hm.", True, "First.")
    assert [(each.name, each.input) for each in calls] == [("look", {"at": "sun"}), ("look", {"at": "lün"})]
    assert (len({each.id for each in calls}), message.stop_reason) == (2, "tool_use")
    first = attempt.calls[0]
    assert (message.usage.input_tokens, message.usage.output_tokens) == (
        len(first.added_ids),
        len(first.completion.ids),
    )


def test_a_message_has_its_thought_its_text_its_calls_and_its_counts():
    message, attempt = observe(lambda llm: create(llm, tools=TOOLS), Scripted(THOUGHTFUL))
    assert_whole(Message.model_validate(message.to_dict()), attempt)
    reply = anthropic_messages.read_reply(message.to_dict())
    assert (reply["reasoning_content"], reply["content"], len(reply["tool_calls"])) == ("Hm.", "First.", 2)


def test_a_stream_adds_up_to_the_same_message():
    def agent(llm):
        beta = anthropic_client(llm).beta.messages
        with beta.stream(model=llm.model, messages=HI, tools=TOOLS, max_tokens=999, betas=["any-2025-01-01"]) as stream:
            return stream.get_final_message(), list(create(llm, tools=TOOLS, stream=True))

    (message, events), attempt = observe(agent, Scripted(THOUGHTFUL))
    assert_whole(message, attempt)
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python([event.to_dict() for event in events])


def test_a_message_says_why_it_stopped():
    def agent(llm):
        return [create(llm), create(llm, max_tokens=3), create(llm, stop_sequences=["never", "o", "ll"])]

    messages, _ = observe(agent)
    assert [(each.content[0].text, each.stop_reason, each.stop_sequence) for each in messages] == [
        ("hello", "end_turn", None),
        ("hel", "max_tokens", None),
        ("he", "stop_sequence", "ll"),
    ]


@pytest.mark.parametrize("arguments", ["[1]", '{"at": NaN}', '{"at": 1e999}'])
def test_arguments_that_are_no_json_object_reach_the_client_as_one(arguments):
    def agent(llm):
        text = post(llm, {"messages": HI, "tools": TOOLS, "max_tokens": 999}, path="/messages").text
        content = json.loads(text, parse_constant=pytest.fail)["content"]
        result = {"type": "tool_result", "tool_use_id": content[0]["id"], "content": "bad"}
        create(
            llm, [*HI, {"role": "assistant", "content": content}, {"role": "user", "content": [result]}], tools=TOOLS
        )
        return content[0]["input"]

    given, attempt = observe(agent, Scripted(call(arguments), "sorry"))
    assert isinstance(given, dict)
    assert attempt.calls[0].observation == "bad"


def test_its_client_lists_the_model_and_raises_its_own_errors():
    def agent(llm):
        (model,) = anthropic_client(llm).models.list()
        assert ModelInfo.model_validate(model.to_dict()).id == llm.model
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            create(dataclasses.replace(llm, api_key="wrong"))
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            anthropic_client(llm).messages.batches.list()
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            create(llm, [{"role": "user", "content": "x" * 1000}])

    assert observe(agent)[1].end is End.CONTEXT


def test_a_later_system_message_joins_the_first_only_if_the_template_refuses_it():
    request = anthropic_messages.read_request(harnesses.CLAUDE_CODE)
    assert anthropic_messages.for_template(request, TEMPLATE) == request
    strict = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('First.') }}{% endfor %}"
    system, *turns = anthropic_messages.for_template(request, strict).messages
    assert system == {"role": "system", "content": "Code.\nAsk.Linux."}
    assert turns == [message for message in request.messages if message["role"] != "system"]


IMAGE = {"type": "image", "source": {}}
REFUSED = [
    ({"max_tokens": None}, "max_tokens"),
    ({"messages": [], "system": "Be brief."}, "messages"),
    ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type"),
    (
        {"messages": [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}]}]},
        "messages[0].content[0].content[0].type",
    ),
    ({"messages": [*HI, {"role": "assistant", "content": "{"}]}, "Assistant"),
    ({"system": 3}, "system"),
    ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
    ({"tools": [{"name": "look"}]}, "tools[0].input_schema"),
    ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
    ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema"),
    ({"stop_sequences": "x"}, "stop_sequences"),
    ({"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
]


def test_a_malformed_or_unsupported_request_gets_400_and_names_its_field():
    usual = {"messages": HI, "max_tokens": 9}
    refused, _ = observe(lambda llm: [post(llm, usual | body, path="/messages") for body, _ in REFUSED])
    errors = [(response.status_code, response.json()["error"]) for response in refused]
    found = [(status, error["type"], error["message"].split()[0]) for status, error in errors]
    assert found == [(400, "invalid_request_error", field) for _, field in REFUSED]


def test_the_tool_runner_is_told_that_there_are_no_threads_and_sends_its_whole_history():
    @anthropic.beta_tool
    def look(at: str) -> str:
        """Look."""
        return "bright"

    def run(llm):
        messages = anthropic_client(llm).beta.messages
        return messages.tool_runner(model=llm.model, max_tokens=999, tools=[look], messages=HI).until_done()

    sampler = Scripted(call(), "Done.")
    _, attempt = observe(run, sampler)
    assert [each.row for each in attempt.calls] == [0, 0]
    assert sampler.prompts[1] == f"{sampler.prompts[0]}{call()}<e><s>tool:bright<e><s>assistant:"


FORMAT = {"type": "json_schema", "schema": {"enum": [1]}}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"tool_choice": {"type": "none"}}, (False, (), None, ())),
        (
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": False}},
            (True, ("look", "late", "wait"), None, ()),
        ),
        ({"tool_choice": {"type": "tool", "name": "wait"}}, (True, ("wait",), None, ())),
        ({"output_format": FORMAT}, (True, (), {"enum": [1]}, ())),
        ({"output_config": {"format": FORMAT, "effort": "low"}}, (True, (), {"enum": [1]}, ("output_config.effort",))),
        ({"thinking": {"type": "adaptive"}, "top_k": 5}, (True, (), None, ("thinking", "top_k"))),
    ],
)
def test_what_a_reply_must_satisfy_is_read_and_what_is_not_followed_is_named(given, expected):
    request = anthropic_messages.read_request(harnesses.CLAUDE_CODE | given)
    assert (request.may_call, request.must_call, request.schema, request.ignored) == expected
