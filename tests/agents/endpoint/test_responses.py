"""The Responses API as OpenAI's client meets it."""

import logging
import queue

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from erl.agents.endpoint import responses
from erl.types import End
from tests.agents.endpoint import harnesses
from tests.agents.endpoint.playing import LOOK, Scripted, call, client, endpoint, observe, play_many
from tests.agents.endpoint.test_server import HI, post

TOOLS = [{"type": "function", **LOOK["function"], "strict": None}]
THOUGHTFUL = "<think>Hm.</think>First." + call() + call('{"at": "lün"}')


def create(llm, input="hi", **options):
    return client(llm).responses.create(model=llm.model, input=input, **options)


def assert_whole(response):
    thought, message, *calls = response.output
    assert (thought.content[0].text, message.content[0].text, response.status) == ("Hm.", "First.", "completed")
    assert [(each.name, each.arguments) for each in calls] == [("look", '{"at": "sun"}'), ("look", '{"at": "lün"}')]
    assert len({each.call_id for each in calls}) == 2
    assert len({each.id for each in response.output}) == 4


def test_a_response_has_its_thought_its_text_its_calls_and_its_counts():
    sampler = Scripted(THOUGHTFUL)
    response, attempt = observe(lambda llm: create(llm, tools=TOOLS), sampler)
    assert_whole(Response.model_validate(response.to_dict()))
    assert response.usage.input_tokens == len(sampler.requests[0].prompt_ids)
    assert response.usage.output_tokens == attempt.sampled_tokens
    reply = responses.read_reply(response.to_dict())
    assert (reply["reasoning_content"], reply["content"], len(reply["tool_calls"])) == ("Hm.", "First.", 2)


def test_a_stream_adds_up_to_the_same_response():
    def agent(llm):
        with client(llm).responses.stream(model=llm.model, input="hi", tools=TOOLS) as stream:
            return stream.get_final_response(), list(create(llm, tools=TOOLS, stream=True))

    (response, events), _ = observe(agent, Scripted(THOUGHTFUL))
    assert_whole(response)
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python([event.to_dict() for event in events])
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [(event.type, event.output_index, event.delta) for event in events if event.type.endswith("delta")] == [
        ("response.reasoning_text.delta", 0, "Hm."),
        ("response.output_text.delta", 1, "First."),
        ("response.function_call_arguments.delta", 2, '{"at": "sun"}'),
        ("response.function_call_arguments.delta", 3, '{"at": "lün"}'),
    ]
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output


def test_a_response_that_meets_its_limit_is_incomplete():
    (*_, last), _ = observe(lambda llm: list(create(llm, max_output_tokens=3, stream=True)))
    assert (last.type, last.response.output_text) == ("response.incomplete", "hel")
    assert last.response.incomplete_details.reason == "max_output_tokens"


def test_custom_tools_and_namespaces_come_back_as_they_were_offered_and_the_row_goes_on():
    def agent(llm):
        tools = harnesses.CODEX["tools"]
        events = list(create(llm, tools=tools, store=False, stream=True))
        pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python([event.to_dict() for event in events])
        output = events[-1].response.output
        results = [{"type": f"{each.type}_output", "call_id": each.call_id, "output": "ok"} for each in output[1:]]
        create(llm, [*HI, *output, *results], tools=tools, store=False)
        return output

    reply = (
        "<think>Hm.</think>" + call().replace("look", "sky__look") + call('{"input": "+x"}').replace("look", "patch")
    )
    (_, look, patch), attempt = observe(agent, Scripted(reply, "done"), context=2000)
    assert (look.type, look.namespace, look.name) == ("function_call", "sky", "look")
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", "+x")
    assert attempt.calls[0].observation == "ok\nok"


def test_a_stored_response_is_retrieved_continued_twice_referred_to_and_deleted():
    def agent(llm):
        stored = client(llm).responses
        first = create(llm, instructions="Old.")
        assert stored.retrieve(first.id) == first
        create(llm, "left", previous_response_id=first.id, instructions="Old.")
        create(llm, "right", previous_response_id=first.id)
        create(llm, [*HI, {"type": "item_reference", "id": first.output[0].id}, *HI])
        stored.delete(first.id)
        for gone in (first.id, create(llm, store=False).id):
            with pytest.raises(openai.NotFoundError):
                stored.retrieve(gone)
            with pytest.raises(openai.BadRequestError) as refused:
                create(llm, previous_response_id=gone)
            assert refused.value.code == "previous_response_not_found"

    sampler = Scripted("one", "two")
    _, attempt = observe(agent, sampler)
    assert sampler.prompts[1:4] == [
        "<s>system:Old.<e><s>user:hi<e><s>assistant:one<e><s>user:left<e><s>assistant:",
        "<s>user:hi<e><s>assistant:one<e><s>user:right<e><s>assistant:",  # instructions are not carried over
        "<s>user:hi<e><s>assistant:one<e><s>user:hi<e><s>assistant:",
    ]
    assert [each.row for each in attempt.calls] == [0, 0, 1, 2, 3]


def test_an_attempt_cannot_read_anothers_response():
    ids = queue.SimpleQueue()
    read = queue.SimpleQueue()

    def agent(task, llm):
        own = create(llm).id
        if task["first"]:
            ids.put(own)
            return read.get(timeout=600)
        status = post(llm, {"previous_response_id": ids.get(timeout=600)}, path="/responses").status_code
        read.put(1.0)
        return status

    assert play_many(endpoint(agent), Scripted(), [{"first": True}, {"first": False}])[1].reward == 400


REFUSED = [
    ({"input": None}, "input"),
    ({"input": 3}, "input"),
    ({"input": "refuse me"}, "input"),
    ({"input": [{"role": "tool", "content": "x"}]}, "input[0].role"),
    ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
    ({"input": [{"type": "web_search_call"}]}, "input[0].type"),
    ({"input": [{"type": "function_call_output", "output": "x"}]}, "input[0].call_id"),
    ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
    ({"tools": [LOOK]}, "tools[0].name"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
    ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    ({"max_output_tokens": 0}, "max_output_tokens"),
    ({"background": True}, "background"),
    ({"conversation": "conv_1"}, "conversation"),
    ({"prompt": {"id": "pmpt_1"}}, "prompt"),
]


def test_a_malformed_or_unsupported_request_gets_400_and_names_its_field():
    refused, _ = observe(lambda llm: [post(llm, {"input": "hi"} | body, path="/responses") for body, _ in REFUSED])
    found = [(response.status_code, response.json()["error"]["param"]) for response in refused]
    assert found == [(400, param) for _, param in REFUSED]


def test_a_full_context_has_openais_code():
    response, attempt = observe(lambda llm: post(llm, {"input": "x" * 1000}, path="/responses"))
    assert (response.json()["error"]["code"], attempt.end) == ("context_length_exceeded", End.CONTEXT)


def test_settings_that_are_not_followed_are_named(caplog):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "x"}}
    with caplog.at_level(logging.WARNING):
        observe(lambda llm: create(llm, temperature=0, top_p=1, reasoning={"effort": "high"}, tools=[patch]))
    named = ["'temperature'", "'reasoning.effort'", "grammar"]
    assert [name in message for name, message in zip(named, caplog.messages, strict=True)] == [True] * 3


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"tool_choice": "none"}, (False, (), None)),
        ({"tool_choice": "required"}, (True, ("sky__look", "patch"), None)),
        ({"tool_choice": {"type": "custom", "name": "patch"}}, (True, ("patch",), None)),
        ({"tool_choice": {"type": "function", "name": "look"}}, (True, ("sky__look",), None)),
        (
            {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [{"name": "patch"}]}},
            (True, ("patch",), None),
        ),
        ({"text": {"format": {"type": "json_object"}}}, (True, (), {"type": "object"})),
        (
            {"text": {"format": {"type": "json_schema", "name": "x", "schema": {"enum": [1]}}}},
            (True, (), {"enum": [1]}),
        ),
    ],
)
def test_what_a_reply_must_satisfy_is_read(given, expected):
    request = responses.read_request(harnesses.CODEX | given)
    assert (request.may_call, request.must_call, request.schema, request.ignored) == (*expected, ())
