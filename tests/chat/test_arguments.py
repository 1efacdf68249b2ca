"""Any arguments, written by a maker's own template, are read back as they were."""

import functools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from erl.chat.call_formats import FORMATS
from erl.chat.messages import reply_message
from erl.types import Completion, Reply, Stop, ToolCall
from tests.chat import published

# One template for each format, and three that get plain tools. Beside each, what it cannot spell: where a value stands
# raw between tags, its closing tag right before what may follow an argument.
UNSPELLABLE = {
    "qwen2": None,
    "olmo3_think": None,
    "deepseek_r1_distill": None,
    "qwen2_5": None,
    "qwen3": None,
    "qwen3_coder": r"</parameter>\s*(<parameter=|(</function>\s*)?</tool_call>)",
    "qwen3_5_think": r"</parameter>\s*(<parameter=|(</function>\s*)?</tool_call>)",
    "glm4moe": r"</arg_value>\s*(<arg_key>|</tool_call>)",
    "deepseekv4_1_flash": r"parameter>\s*<.{0,17}(parameter name=|invoke>)",
    "muse_glimmer": r"parameter>\s*<.{0,17}(parameter name=|invoke>)",
    "gemma4": None,
    "gptoss": None,
    "mistral_medium_3_5": None,
    "llama3_1": None,
    "inkling": None,
    "olmo3_instruct": None,
    "lfm2_2_5_v4": None,
}
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "</parameter>", "<parameter=a>", "</arg_value>"]
PUNCTUATION = [*"\"'`\\\n {}[](),:=", "null", "True", "7", "3.10", "\\u0041", "\x00", "\U00012470", "to=functions.a"]
chat = functools.cache(published.chat)


@functools.cache
def any_arguments(name):
    """Their strings are made mostly of the markers with which this very template writes a call."""
    call = reply_message(Reply("", "Hm.", (ToolCall("act", {"a": "b"}),)))
    written = chat(name).tokenizer.decode(next(demonstrated(name, call, {"a": "b"})).ids)
    own = re.findall(r"<[^<>]+>|\[[A-Z_/]+\]", written)
    pieces = st.sampled_from(own) | st.sampled_from(MARKERS) | st.sampled_from(PUNCTUATION) | st.text(max_size=2)
    texts = st.lists(pieces, max_size=5).map("".join)
    names = st.sampled_from(["a", "name", "arguments", "max-rows", "größe", "_2"])
    scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
    keys = names if name == "gemma4" else texts  # which Gemma does not quote
    values = st.recursive(texts | scalars, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=4)
    arguments = st.dictionaries(names, texts | values, max_size=3)
    pattern = UNSPELLABLE[name]
    return arguments.filter(lambda each: not pattern or not re.search(pattern, repr(each).replace("\\n", "\n")))


def tools_for(arguments):
    properties = {key: {"type": TYPES.get(type(value), "null"), "description": ""} for key, value in arguments.items()}
    parameters = {"type": "object", "properties": properties}
    return [{"type": "function", "function": {"name": "act", "description": "Acts.", "parameters": parameters}}]


def demonstrated(name, message, arguments):
    return chat(name).demonstrated([{"role": "user", "content": "Go."}, message], [1], tools_for(arguments))


def test_every_format_is_taken():
    assert {chat(name)._template.call_format for name in UNSPELLABLE} >= set(FORMATS)


@pytest.mark.parametrize("name", UNSPELLABLE)
@settings(max_examples=40)
@given(data=st.data(), reasoning=st.sampled_from(["", "I must look."]), count=st.integers(1, 2))
def test_any_arguments_survive_a_format_that_can_spell_them(name, data, reasoning, count):
    arguments = data.draw(any_arguments(name))
    count = 1 if name in ("gptoss", "llama3_1") else count
    reply = Reply("", reasoning, (ToolCall("act", arguments),) * count)
    (shown,) = demonstrated(name, reply_message(reply), arguments)
    read = chat(name).read(shown.prompt_ids, Completion(shown.ids, (), Stop.EOS, 0), tools_for(arguments))
    assert read == reply
    assert all(type(call.arguments[key]) is type(value) for call in read.tool_calls for key, value in arguments.items())
