"""Grammars of replies, against every template that trl ships."""

import functools
import json
import random

import jsonschema
import numpy as np
import pytest

from erl.chat.messages import reply_message
from erl.errors import RunError
from erl.models.matchers import Grammars
from erl.system.schemas import BadSchema
from erl.types import Completion, Reply, Stop, ToolCall
from tests.chat import published

ZONE = {"type": "object", "properties": {"k": {"enum": ["v", "w"]}}, "required": ["k"], "additionalProperties": False}
PARAMETERS = {
    "type": "object",
    "properties": {
        "days": {"type": "integer", "minimum": 1, "maximum": 40},
        "note": {"anyOf": [{"type": "string", "pattern": "^[a-c]{2}$"}, {"type": "null"}]},
        "port": {"type": "string", "maxLength": 12},
        "zones": {"type": "array", "items": {"$ref": "#/$defs/zone"}, "maxItems": 2},
    },
    "required": ["port"],
    "additionalProperties": False,
    "$defs": {"zone": ZONE},
}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
SCHEMAS = {"tide": PARAMETERS, "tide_now": NOTHING}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Tides.", "parameters": each}}
    for name, each in SCHEMAS.items()
]
ARGUMENTS = {"days": 3, "note": "ab", "port": "Cóbh, (a)\n x", "zones": [{"k": "v"}, {"k": "w"}]}
CALL = ToolCall("tide", ARGUMENTS)
QUESTION = [{"role": "user", "content": "High tide?"}]
# One for each way to think, to frame a text and to write a call.
NAMES = [
    "cohere2",
    "deepseekv4_1_flash",
    "diffusion_gemma",
    "gemma4_v10",
    "glm4_7",
    "glm4moe",
    "gptoss",
    "idefics2",
    "inkling",
    "laguna",
    "lfm2_2_5_vl_v2",
    "llama3_1",
    "mistral_large_4",
    "muse_glimmer",
    "nemotron_3_nano",
    "olmo3_instruct",
    "olmo3_think",
    "phi3",
    "qwen3",
    "qwen3_5_nothink",
    "qwen3_5_think",
    "qwen3_coder",
]


@functools.cache
def model(name):
    chat = published.chat(name)
    return chat, Grammars(lambda: chat.tokenizer)


def random_reply(name, rng, schema, tools=(), must_call=()):
    """Of a model that likes markers and punctuation, and so comes to an end."""
    chat, grammars = model(name)
    prompt = chat.render(QUESTION, tools)
    matcher = grammars.start(chat.constraint(prompt, schema, tools, must_call))
    liked = {*chat.tokenizer.added_tokens_decoder, *chat.tokenizer.encode('"<>{}[]/_\n')}
    ids = []
    while not ids or ids[-1] not in chat.stop_ids:
        allowed = np.flatnonzero(np.unpackbits(np.frombuffer(matcher.mask(), np.uint8), bitorder="little")).tolist()
        ids += rng.choices(allowed, [8 if each in liked else 1 for each in allowed])
        matcher.advance(ids[-1])
        assert len(ids) < 3000
    return chat.read(prompt, Completion(tuple(ids), (), Stop.EOS, 0), tools)


def allows(name, reply, schema, tools=(), must_call=()):
    """Whether the reply may be drawn, as the template writes it."""
    chat, grammars = model(name)
    (shown,) = chat.demonstrated([*QUESTION, reply_message(reply)], [1], tools)
    try:
        grammars.along(chat.constraint(shown.prompt_ids, schema, tools, must_call), shown.ids)
    except RunError:
        return False
    return True


def assert_valid_calls(reply):
    assert reply.tool_calls
    assert not reply.text
    for call in reply.tool_calls:
        jsonschema.validate(call.arguments, SCHEMAS[call.name])


@pytest.mark.parametrize("name", NAMES)
def test_whatever_is_drawn_reads_as_what_was_asked_for(name):
    rng = random.Random(0)
    called = set()
    for _ in range(5):
        jsonschema.validate(json.loads(random_reply(name, rng, PARAMETERS).text), PARAMETERS)
        named = random_reply(name, rng, None, TOOLS, ["tide"])
        assert_valid_calls(named)
        assert [call.name for call in named.tool_calls] == ["tide"]
        required = random_reply(name, rng, None, TOOLS, list(SCHEMAS))
        assert_valid_calls(required)
        called |= {call.name for call in required.tool_calls}
        either = random_reply(name, rng, ZONE, TOOLS)
        if either.tool_calls:
            assert_valid_calls(either)
        else:
            jsonschema.validate(json.loads(either.text), ZONE)
    assert called == set(SCHEMAS)


@pytest.mark.parametrize("name", [name for name in NAMES if "lfm2" not in name])  # whose strings are not quite JSON's
def test_the_models_own_way_to_write_it_is_allowed(name):
    both = list(SCHEMAS)
    assert allows(name, Reply(json.dumps(ARGUMENTS, ensure_ascii=False)), PARAMETERS)
    assert allows(name, Reply('{"k": "v"}'), ZONE, TOOLS)
    assert allows(name, Reply("", tool_calls=(CALL,)), ZONE, TOOLS)
    assert allows(name, Reply("", tool_calls=(ToolCall("tide", {"days": 4, "port": ""}),)), None, TOOLS, ["tide"])
    if name not in ("gptoss", "llama3_1"):
        assert allows(name, Reply("", tool_calls=(CALL, CALL)), None, TOOLS, both)
        assert not allows(name, Reply("", tool_calls=(CALL, CALL)), None, TOOLS, ["tide"])
    assert not allows(name, Reply('{"k": "v"}'), ZONE, TOOLS, both)
    assert not allows(name, Reply("", tool_calls=(ToolCall("tide", {"days": 3}),)), None, TOOLS, both)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "diffusion_gemma", "mistral_large_4", "glm4_7"])
def test_reasoning_is_free_and_comes_first(name):
    assert allows(name, Reply('{"k": "v"}', "No {JSON} here."), ZONE)
    assert allows(name, Reply("", "I must look.", (CALL,)), None, TOOLS, ["tide"])
    assert not allows(name, Reply("No JSON here.", '{"k": "v"}'), ZONE)


def test_a_thought_in_tags_that_are_no_tokens_ends_at_its_tag():
    tokenizer = published.tokenizer(published.source("qwen3_thinking_2507"), plain=())
    chat = published.Chat(tokenizer)
    constraint = chat.constraint(chat.render(QUESTION), ZONE)
    grammars = Grammars(lambda: tokenizer)
    assert grammars.along(constraint, tokenizer.encode('1 < 2\n</think>\n\n{"k": "v"}<|im_end|>'))
    with pytest.raises(RunError, match="rules out"):
        grammars.along(constraint, tokenizer.encode("1 < 2\n</think>\n\nSo"))


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def chained(length):
    links = {str(number): {"$ref": f"#/$defs/{number + 1}"} for number in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "word"}, "Invalid type: word"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ({"$ref": "other.json"}, "does not fetch"),
        ({"const": float("nan")}, "not JSON"),
        ({"const": "a" * 200_000}, "200,000 characters"),
        ({"type": "array", "maxItems": 2**31}, "maxItems"),
        (nested(70), "64 deep"),
        (chained(3000), "1,000 objects"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_reason(schema, reason):
    chat, _ = model("qwen3")
    with pytest.raises(BadSchema, match=reason):
        chat.constraint(chat.render(QUESTION), schema)


def test_the_longest_chain_of_references_that_is_taken_compiles():
    assert random_reply("phi3", random.Random(0), chained(990)).text == "null"
