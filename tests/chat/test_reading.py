"""Replies as models write them, which is not always as their templates do."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from erl.chat.chat import Chat
from erl.chat.messages import reply_message
from erl.types import Completion, Cut, Reply, Stop, ToolCall
from tests.chat import published

PROPERTIES = {"port": {"type": "string"}, "days": {"type": "integer"}, "note": {"type": ["string", "null"]}}
TIDE = {"name": "tide", "description": "Tides.", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": TIDE}]
CORK = ToolCall("tide", {"port": "Cork"})
HERMES = '<tool_call>\n{"name": "tide", "arguments": {"port": "Cork"}}\n</tool_call>'
DEEP = "[" * 600 + "]" * 600
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"
chat = functools.cache(published.chat)


@pytest.mark.parametrize(
    ("name", "sampled", "cut", "reply"),
    [
        ("qwen2", " Left\n", False, Reply(" Left\n")),
        ("qwen2", "<think>Up?</think>\nLeft", False, Reply("Left", "Up?")),
        ("qwen2", "Left", True, Reply("Left", cut=Cut.TEXT)),
        ("qwen3", "<think>\nUp, or", True, Reply("", "Up, or", cut=Cut.THOUGHT)),
        ("qwen3", "Up?\n</think>\n\nLeft", False, Reply("Left", "Up?")),
        ("qwen3", '<think>Cut at "</think>".</think>Done.', False, Reply("Done.", 'Cut at "</think>".')),
        ("qwen3", '<think>Cut at "</think>", or', True, Reply("", 'Cut at "</think>", or', cut=Cut.THOUGHT)),
        ("qwen3", '<think>A 5" pipe.</think>Say "no".', False, Reply('Say "no".', 'A 5" pipe.')),
        ("qwen3_thinking_2507", "\\boxed{12}. But wait", True, Reply("", "\\boxed{12}. But wait", cut=Cut.THOUGHT)),
        ("qwen3_thinking_2507", "It is 12.", False, Reply("", "It is 12.")),
        ("qwen3_thinking_2507", "Fours.\n</think>\n\n12", True, Reply("12", "Fours.", cut=Cut.TEXT)),
        ("qwen3_5_nothink", "12", False, Reply("12")),
        ("gptoss", f"<|channel|>analysis<|message|>Not Lyon.{FINAL}Paris", False, Reply("Paris", "Not Lyon.")),
        ("gptoss", "<|channel|>analysis<|message|>Lyon", True, Reply("", "Lyon", cut=Cut.THOUGHT)),
        ("gptoss", "<|channel|>analysis<|message|>Lyon<|end|><|start|>assis", True, Reply("", "Lyon", cut=Cut.TEXT)),
        ("gptoss", "<|channel|>fin", True, Reply("", cut=Cut.TEXT)),
        ("gemma4", "<|channel>thought\nNot Lyon.<channel|>Paris", False, Reply("Paris", "Not Lyon.")),
        ("gemma4", "<|channel>thought\nLyon", True, Reply("", "Lyon", cut=Cut.THOUGHT)),
        ("mistral_medium_3_5", "[THINK]Lyon", True, Reply("", "Lyon", cut=Cut.THOUGHT)),
    ],
)
def test_reasoning_is_never_the_text(name, sampled, cut, reply):
    assert published.read(chat(name), sampled, cut=cut) == reply


@pytest.mark.parametrize(
    ("name", "thought", "text"),
    [
        ("qwen2_5", "", "edit: a.txt\n<new>\n</think>\n<think>\n</new>"),
        ("qwen3", "", "End it with </think>, or `</think>`."),
        ("qwen3", "<think>Hm.</think>", "One</think>two<think>three"),
        ("qwen3_thinking_2507", "Hm.</think>", "One</think>two"),
        ("qwen3_5_nothink", "", "One</think>two"),
        ("qwen3", "", "A call goes between <tool_call> and </tool_call>."),
        ("qwen3", "", '{"tag": "a<tool_call>b</tool_call>"}'),
        ("qwen3", "", 'Write `<tool_call>{"name": "tide"}</tool_call>` for that.'),
        ("glm4moe", "", "A call goes between <tool_call> and </tool_call>."),
        ("gptoss", "<|channel|>final<|message|>", "Send it to=functions.tide"),
        ("muse_glimmer", " to=user<|message|>", "It ends in </tool_call>."),
        ("llama3_1", "", '{"name": "Cork"}'),
        ("llama3_1", "", '{"name": "tide", "height": 4}'),
        ("llama3_1", "", '{"name": "Llama", "parameters": 8}'),
        ("llama3_1", "", '{"name": "Cork", "berths": 12} is the port.'),
    ],
)
def test_a_marker_in_an_answer_is_text(name, thought, text):
    reply = published.read(chat(name), thought + text, TOOLS)
    assert (reply.text, reply.tool_calls) == (text, ())


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "glm4moe", "gemma4", "gptoss"])
@pytest.mark.parametrize("reasoning", ["", "Hm."])
def test_a_demonstrated_answer_keeps_the_tags_that_it_quotes(name, reasoning):
    reply = Reply("Use `log.split('</think>')`, and not <think> itself.", reasoning)
    (shown,) = chat(name).demonstrated([{"role": "user", "content": "How?"}, reply_message(reply)], [1])
    assert chat(name).read(shown.prompt_ids, Completion(shown.ids, (), Stop.EOS, 0)) == reply


def test_all_that_was_said_is_kept_for_the_record():
    assert published.read(chat("qwen3"), "<think>Up, or", cut=True).decoded == "<think>Up, or"


def test_a_question_that_ends_in_a_tag_opens_no_thought():
    qwen = chat("qwen3")
    completion = Completion(tuple(qwen.tokenizer.encode("Yes")), (), Stop.EOS, 0)
    assert qwen.read(qwen.prompt("", "Do you know <think>"), completion) == Reply("Yes")


def test_a_channels_token_that_is_only_spelled_is_text():
    gemma = chat("gemma4")
    ids = tuple(gemma.tokenizer.encode("Write <|channel>thought", split_special_tokens=True))
    assert gemma.read(gemma.prompt("", "How?"), Completion(ids, (), Stop.EOS, 0)) == Reply("Write <|channel>thought")


def xml(*parameters):
    written = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in parameters)
    return f"<tool_call>\n<function=tide>\n{written}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "sampled", "call"),
    [
        ("qwen3", HERMES.removesuffix("</tool_call>"), CORK),
        ("qwen3", '<tool_call>{"name": "tide", "arguments": "{\\"port\\": \\"Cork\\"}"}</tool_call>', CORK),
        ("qwen3", '<tool_call>{"name": "tide"}</tool_call>', ToolCall("tide", {})),
        ("qwen3", '<tool_call>{"name": "tide", port}</tool_call>', ToolCall("tide", '{"name": "tide", port}')),
        ("qwen3", "<tool_call>NaN</tool_call>", ToolCall("", "NaN")),
        ("qwen3", HERMES.replace("Cork", "\\ud800"), ToolCall("tide", {"port": "?"})),
        ("qwen3_coder", xml(("days", "1e999")), ToolCall("tide", {"days": "1e999"})),
        ("qwen3_coder", xml(("days", DEEP)), ToolCall("tide", {"days": DEEP})),
        ("qwen3_coder", xml(("port", "7"), ("days", "7")), ToolCall("tide", {"port": "7", "days": 7})),
        ("qwen3_coder", xml(("days", "many"), ("note", "null")), ToolCall("tide", {"days": "many", "note": None})),
        ("qwen3_coder", xml(("port", "  a\n\n")), ToolCall("tide", {"port": "  a\n\n"})),
        ("qwen3_coder", "<tool_call><function=tide>port=Cork</function></tool_call>", ToolCall("tide", "port=Cork")),
        ("gptoss", '<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port":"Cork"}<|call|>', CORK),
        ("llama3_1", '<|python_tag|>{"name": "tide", "parameters": {"port": "Cork"}}', CORK),
        ("llama3_1", '{"parameters": {"port": "Cork"}, "name": "tide"}', CORK),
        ("llama3_1", '{"name": "tides", "parameters": {}}', ToolCall("tides", {})),
        ("llama3_1", '{"name": "tide", port}', ToolCall("tide", '{"name": "tide", port}')),
        (
            "mistral_medium_3_5",
            '[TOOL_CALLS]tide[ARGS]{"port": "[TOOL_CALLS]"}',
            ToolCall("tide", {"port": "[TOOL_CALLS]"}),
        ),
        ("olmo3_instruct", "<function_calls>a-b(from='it\\'s')</function_calls>", ToolCall("a-b", {"from": "it's"})),
        ("olmo3_instruct", "<function_calls>tide(days=1+1)</function_calls>", ToolCall("tide", "tide(days=1+1)")),
    ],
)
def test_a_call_is_read_or_else_keeps_its_text(name, sampled, call):
    assert published.read(chat(name), sampled, TOOLS) == Reply("", tool_calls=(call,))


@pytest.mark.parametrize(
    ("name", "sampled", "reply"),
    [
        ("qwen3", f"<think>Perhaps {HERMES}", Reply("", f"Perhaps {HERMES}", cut=Cut.THOUGHT)),
        ("qwen3", f"<think>{HERMES}</think>No.", Reply("No.", HERMES, cut=Cut.TEXT)),
        ("qwen3", f"Wait.\n{HERMES}\n{HERMES[:30]}", Reply("Wait.", tool_calls=(CORK,), cut=Cut.TEXT)),
        ("qwen3_coder", xml(("port", "Cork"), ("days", "7")).partition("<parameter=days")[0], Reply("", cut=Cut.TEXT)),
        ("qwen3", HERMES.partition("Cork")[0] + "</tool_call> or", Reply("", cut=Cut.TEXT)),
        ("mistral_medium_3_5", '[TOOL_CALLS]tide[ARGS]{"port": "Co', Reply("", cut=Cut.TEXT)),
        ("mistral_medium_3_5", "[TOOL_CALLS]tide[ARGS]", Reply("", cut=Cut.TEXT)),
        ("mistral_medium_3_5", '[TOOL_CALLS]tide[ARGS]{"port": "Cork"}', Reply("", tool_calls=(CORK,), cut=Cut.TEXT)),
    ],
)
def test_a_call_in_a_thought_or_cut_short_is_not_made(name, sampled, reply):
    assert published.read(chat(name), sampled, TOOLS, cut=True) == reply


def test_neither_a_mention_nor_a_string_left_open_costs_the_next_call():
    broken = '{"name": "tide", "arguments": {"port": "Co}}'
    sampled = f"I use <tool_call> tags.\n<tool_call>{broken}</tool_call>\n{HERMES}"
    reply = Reply("I use <tool_call> tags.", tool_calls=(ToolCall("tide", broken), CORK))
    assert published.read(chat("qwen3"), sampled, TOOLS) == reply


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/definitions/Code"}, "10", "10"),
        ({"allOf": [{"$ref": "#/definitions/Code"}]}, "true", "true"),
        ({"anyOf": [{"$ref": "#/definitions/Code"}, {"type": "null"}]}, "null", None),
        ({"const": "1"}, "1", "1"),
        ({"enum": ["None", 2], "nullable": True}, "None", "None"),
        ({"enum": ["None", 2]}, "2", 2),
        ({"type": ["string", "array"]}, '["a"]', ["a"]),
        ({"type": ["string", "number"]}, "3.10", "3.10"),
        ({"type": "number"}, "3.10", 3.1),
        ({}, '"quoted"', '"quoted"'),
        ({}, "7", 7),
        ({"$ref": "#/properties/port"}, "7", 7),
        ({"$ref": "#/nowhere", "anyOf": 3, "type": {}, "enum": 1}, "7", 7),
    ],
)
def test_a_tagged_argument_has_the_type_that_its_schema_allows(schema, text, value):
    parameters = {"type": "object", "properties": {"port": schema}, "definitions": {"Code": {"type": "string"}}}
    tools = [{"type": "function", "function": TIDE | {"parameters": parameters}}]
    completion = Completion(tuple(chat("qwen3_coder").tokenizer.encode(xml(("port", text)))), (), Stop.EOS, 0)
    assert chat("qwen3_coder").read((), completion, tools).tool_calls == (ToolCall("tide", {"port": value}),)


def test_a_model_that_was_offered_no_tools_calls_none():
    assert published.read(chat("qwen3"), HERMES) == Reply(HERMES)


def test_the_markers_of_an_unknown_family_are_learnt_from_its_template():
    template = (
        "{{ tools | tojson if tools }}{% for m in messages %}<|{{ m.role }}|>"
        "{% if m.thinking %}<muse>{{ m.thinking }}</muse>{% endif %}{{ m.content }}"
        "{% for call in m.tool_calls %}<do>{{ call.function | tojson }}</do>{% endfor %}</s>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|><muse>{% endif %}"
    )
    unknown = Chat(published.tokenizer(template))
    sampled = 'Hm.</muse>Wait.<do>{"name": "tide", "arguments": {"port": "Cork"}}</do>'
    assert published.read(unknown, sampled, TOOLS) == Reply("Wait.", "Hm.", (CORK,))
    assert published.read(unknown, "Hm", cut=True).cut is Cut.THOUGHT


PIECES = ["<tool_call>", "</tool_call>", "<function_calls>", "[TOOL_CALLS]", "[ARGS]", "<|tool_call>call:a", '<|"|>']
PIECES += ["to=functions.a<|message|>", "<function=tide>", "<parameter=days>", "</parameter>", '"name"', "[" * 2000]
PIECES += list("{}[]():,='\"\\a1\n")


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_any_text_is_read_and_can_be_answered(sampled):
    for name in ("qwen3", "qwen3_coder", "olmo3_instruct", "gemma4", "gptoss", "mistral_medium_3_5"):
        reply = published.read(chat(name), sampled, TOOLS)
        results = [{"role": "tool", "name": call.name, "content": "Refused."} for call in reply.tool_calls]
        if results:
            following = chat(name).tokenizer.decode(chat(name).continuation((), reply, results, TOOLS))
            assert following.count("Refused.") == len(results)
