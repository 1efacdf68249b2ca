"""The endpoint as OpenAI's client, and a plain HTTP client, meet it."""

import asyncio
import json
import logging
import queue
import socket
import threading
from urllib.parse import urlsplit

import openai
import psutil
import pytest

from erl.agents.endpoint.server import MAX_BODY_BYTES
from erl.types import End
from tests.agents.endpoint.playing import HTTP, LOOK, Scripted, ask, call, client, endpoint, observe, play_many
from tests.processes import wait_until

HI = [{"role": "user", "content": "hi"}]


def post(llm, body, key=None, path="/chat/completions", **headers):
    content = body if isinstance(body, bytes) else json.dumps(body)
    headers = {"Authorization": f"Bearer {key or llm.api_key}", **headers}
    return HTTP.post(llm.base_url + path, content=content, headers=headers)


def said(response):
    return response.json()["choices"][0]["message"]["content"]


def test_a_reply_has_its_text_its_calls_and_its_counts():
    def agent(llm):
        return client(llm).chat.completions.create(model="any", messages=HI, tools=[LOOK])

    sampler = Scripted("First." + call() + call('{"at": "lün"}'))
    completion, attempt = observe(agent, sampler)
    choice = completion.choices[0]
    assert (choice.message.content, choice.finish_reason) == ("First.", "tool_calls")
    assert [json.loads(each.function.arguments) for each in choice.message.tool_calls] == [{"at": "sun"}, {"at": "lün"}]
    assert len({each.id for each in choice.message.tool_calls}) == 2
    assert completion.usage.prompt_tokens == len(sampler.requests[0].prompt_ids)
    assert completion.usage.completion_tokens == attempt.sampled_tokens
    openai.types.chat.ChatCompletion.model_validate(completion.to_dict())


def test_a_stream_adds_up_to_the_same_reply():
    def agent(llm):
        options = {"stream_options": {"include_usage": True}, "tools": [LOOK]}
        chunks = list(client(llm).chat.completions.create(model="any", messages=HI, stream=True, **options))
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in chunks:
            state.handle_chunk(openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict()))
        return state.get_final_completion()

    completion, attempt = observe(agent, Scripted("First." + call() + call('{"at": "moon"}')))
    choice = completion.choices[0]
    assert (choice.message.content, choice.finish_reason) == ("First.", "tool_calls")
    assert [each.function.arguments for each in choice.message.tool_calls] == ['{"at": "sun"}', '{"at": "moon"}']
    assert completion.usage.completion_tokens == attempt.sampled_tokens


def test_a_key_is_needed_and_ends_with_its_attempt():
    first_keys = queue.SimpleQueue()

    def agent(task, llm):
        assert llm.api_key not in repr(llm)
        ask(llm, "hi")
        if task["first"]:
            first_keys.put(llm.api_key)
            return 1.0
        key = first_keys.get(timeout=600)
        wait_until(lambda: post(llm, {}, key).status_code == 401)
        refused = [post(llm, {"messages": HI}, key), post(llm, {"messages": HI}, "wrong"), HTTP.get(llm.base_url)]
        return 1.0, " ".join(f"{each.status_code} {each.json()['error']['code']}" for each in refused)

    first, second = play_many(endpoint(agent), Scripted(), [{"first": True}, {"first": False}])
    assert second.feedback == " ".join(["401 invalid_api_key"] * 3)
    assert len(first.calls) == len(second.calls) == 1


def test_it_listens_on_loopback_and_only_during_a_collection():
    def agent(llm):
        port = urlsplit(llm.base_url).port
        listening = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
        return port, [address.ip for address in listening if address.port == port]

    (port, hosts), _ = observe(agent)
    assert hosts == ["127.0.0.1"]
    assert port not in [each.laddr.port for each in psutil.Process().net_connections() if each.status == "LISTEN"]


MALFORMED = [
    (b"{not json", None),
    (b"\xff\xfe\xfa", None),
    (b"[" * 100_000, None),
    ([], "body"),
    ({}, "messages"),
    ({"messages": []}, "messages"),
    ({"messages": ["hi"]}, "messages[0]"),
    ({"messages": [{"role": "king", "content": "hi"}]}, "messages[0].role"),
    ({"messages": [{"role": "user", "content": 3}]}, "messages[0].content"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
    ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].tool_call_id"),
    ({"messages": [{"role": "assistant", "tool_calls": [{"id": "x"}]}]}, "messages[0].tool_calls[0].function"),
    ({"messages": [{"role": "user", "content": "refuse me"}]}, "messages"),
    ({"messages": HI, "tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
    ({"messages": HI, "tools": [{"type": "web_search"}]}, "tools[0].type"),
    ({"messages": HI, "functions": [{"name": "look"}]}, "functions"),
    ({"messages": HI, "max_tokens": 0}, "max_tokens"),
    ({"messages": HI, "max_completion_tokens": "9"}, "max_completion_tokens"),
    ({"messages": HI, "stop": [1]}, "stop"),
    ({"messages": HI, "stream": "yes"}, "stream"),
    ({"messages": HI, "n": 2}, "n"),
]


def test_a_malformed_body_gets_400_and_names_its_field():
    responses, attempt = observe(lambda llm: [post(llm, body) for body, _ in MALFORMED])
    found = [(response.status_code, response.json()["error"]["param"]) for response in responses]
    assert found == [(400, param) for _, param in MALFORMED]
    assert attempt.end is End.ERROR
    assert "n must be 1" in attempt.feedback


def test_odd_histories_are_answered_or_refused_and_never_break_the_run():
    system = {"role": "system", "content": ""}
    assistant = {"role": "assistant", "content": None}
    tool = {"role": "tool", "tool_call_id": "x", "content": "\ud800<e>"}
    histories = [[system], [assistant], [tool], [system, system], [*HI, {"role": "assistant", "content": "hello"}]]
    responses, _ = observe(lambda llm: [post(llm, {"messages": each}) for each in [HI, *histories]])
    assert {response.status_code for response in responses} <= {200, 400}


def test_a_body_past_the_limit_gets_413():
    response, _ = observe(lambda llm: post(llm, b" " * (MAX_BODY_BYTES + 1)))
    assert response.status_code == 413
    assert "16 MiB" in response.json()["error"]["message"]


def test_what_is_not_http_gets_400_and_leaves_no_traceback(caplog):
    def first_line(llm, sent):
        with socket.create_connection(("127.0.0.1", urlsplit(llm.base_url).port)) as connection:
            connection.sendall(sent)
            return connection.makefile("rb").readline().split()[1]

    def agent(llm):
        garbled = [b"\x16\x03\x01\x02\x00\x01", b"POST / HTTP/1.1\r\nContent-Length: many\r\n\r\n"]
        assert [first_line(llm, sent) for sent in garbled] == [b"400", b"400"]
        assert post(llm, b"plain text", **{"Content-Encoding": "gzip"}).status_code == 400
        return post(llm, {"messages": HI}, baggage="a" * 20_000)

    with caplog.at_level(logging.DEBUG, logger="erl"):
        response, _ = observe(agent)
    assert said(response) == "hello"
    assert [record for record in caplog.records if record.exc_info] == []


def test_it_lists_its_model_and_points_other_routes_to_those_that_it_serves():
    def agent(llm):
        assert [model.id for model in client(llm).models.list()] == [llm.model]
        assert client(llm).models.retrieve(llm.model).id == llm.model
        with pytest.raises(openai.NotFoundError, match="/v1/chat/completions, /v1/responses, /v1/messages"):
            client(llm).embeddings.create(model=llm.model, input="hi")

    _, attempt = observe(agent)
    assert "POST /v1/embeddings is not served" in attempt.feedback


def test_the_runs_sampling_replaces_the_agents_which_is_said_once(caplog):
    def agent(llm):
        for _ in range(2):
            ask(llm, "hi", temperature=0, top_p=0.5, tools=[LOOK], tool_choice="required", presence_penalty=0, n=1)

    sampler = Scripted()
    with caplog.at_level(logging.WARNING):
        observe(agent, sampler)
    assert [(request.temperature, request.top_p) for request in sampler.requests] == [(0.7, 1.0)] * 2
    asked = [message.split("'")[1] for message in caplog.messages if "is ignored" in message]
    assert sorted(asked) == ["temperature", "top_p"]


def test_max_tokens_can_lower_the_limit_and_not_raise_it():
    sampler = Scripted("hello")
    choices, _ = observe(lambda llm: [ask(llm, "hi", max_tokens=3), ask(llm, "hi", max_completion_tokens=999)], sampler)
    assert [(choice.message.content, choice.finish_reason) for choice in choices] == [
        ("hel", "length"),
        ("hello", "stop"),
    ]
    assert [request.max_tokens for request in sampler.requests] == [3, 200]


def test_a_reply_that_is_cut_after_a_whole_call_says_so():
    limit = len(call()) + 20
    choice, _ = observe(lambda llm: ask(llm, "hi", tools=[LOOK], max_tokens=limit), Scripted(call() + call()))
    assert (len(choice.message.tool_calls), choice.finish_reason) == (1, "length")


def test_tool_choice_none_reads_no_call():
    choice, _ = observe(lambda llm: ask(llm, "hi", tools=[LOOK], tool_choice="none"), Scripted(call()))
    assert (choice.message.tool_calls, choice.message.content) == (None, call())


def test_a_request_sent_again_gets_its_stored_answer_and_one_asked_again_a_new_one():
    def agent(llm):
        body = {"messages": HI}
        plain = [post(llm, body), post(llm, body, **{"X-Stainless-Retry-Count": "1"}), post(llm, body)]
        keyed = [post(llm, body, **{"Idempotency-Key": key}) for key in "xxy"]
        return [said(response) for response in plain + keyed]

    sampler = Scripted("one", "two", "three", "four")
    replies, attempt = observe(agent, sampler)
    assert replies == ["one", "one", "two", "three", "three", "four"]
    assert len(attempt.calls) == len({request.seed for request in sampler.requests}) == 4


def test_a_client_that_hung_up_gets_the_reply_that_it_missed():
    sampling = threading.Event()
    hung_up = threading.Event()

    async def before_reply():
        sampling.set()
        await asyncio.to_thread(hung_up.wait, 600)

    def agent(llm):
        body = json.dumps({"messages": HI}).encode()
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {llm.api_key}\r\n"
        with socket.create_connection(("127.0.0.1", urlsplit(llm.base_url).port)) as connection:
            connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
            sampling.wait(600)
            connection.shutdown(socket.SHUT_WR)
            assert connection.recv(1) == b""  # so the server has seen it go
        hung_up.set()
        return said(post(llm, body))

    reply, attempt = observe(agent, Scripted("one", "two", before_reply=before_reply))
    assert (reply, len(attempt.calls)) == ("one", 1)
