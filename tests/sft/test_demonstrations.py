import asyncio
import contextlib
import json
import string

import pyarrow
import pyarrow.parquet
import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import erl
from erl.chat.chat import Chat
from erl.collection.demonstrations import check_lengths
from erl.errors import InputError
from erl.sft.chat_files import fingerprint, read_chats, whole_fingerprint
from erl.sft.demonstrations import Demonstration, Exchange, encode, from_expert
from erl.types import End
from tests.chat import published
from tests.envs import playing

TOOL = {"name": "tide", "description": "Tides.", "parameters": {"type": "object", "properties": {}}}
CALL = {"name": "tide", "arguments": {"port": "Cork"}}
ASK = {"role": "user", "content": "High tide?"}
OPENAI = {
    "tools": [{"type": "function", "function": TOOL}],
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "High "}, {"type": "text", "text": "tide?"}]},
        {
            "role": "assistant",
            "content": None,
            "reasoning_content": "Look.",
            "tool_calls": [{"type": "function", "function": CALL | {"arguments": '{"port": "Cork"}'}}],
        },
        {"role": "tool", "content": "06:10"},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "So."}, {"type": "text", "text": "Six."}]},
    ],
}
SHAREGPT = {
    "system": "Be brief.",
    "tools": json.dumps([TOOL]),
    "conversations": [
        {"from": "human", "value": "High tide?"},
        {"from": "gpt", "value": "<think>Look.</think>"},
        {"from": "function_call", "value": json.dumps(CALL)},
        {"from": "observation", "value": "06:10"},
        {"from": "gpt", "value": "<think>\nSo.\n</think>\n\nSix."},
    ],
}


def chats(folder, *rows):
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return read_chats(folder / "chats.jsonl")


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def trained(chat, demonstration):
    return [chat.tokenizer.decode(call.completion.ids) for call in encode(demonstration, chat, 10_000).calls]


def test_a_demonstration_trains_its_replies_and_their_ends_only():
    chat = published.chat("smollm2")
    exchanges = (Exchange("Up", "No."), Exchange("Oops", "No.", trained=False), Exchange("Left", "unread"))
    demonstration = Demonstration.of("Play.", "Go.", exchanges)
    whole = chat.tokenizer.apply_chat_template(list(demonstration.messages[:-1]), return_dict=False)
    calls = encode(demonstration, chat, 1000).calls
    assert sum((call.added_ids + call.completion.ids for call in calls), ()) == tuple(whole[:-1])  # but a last newline
    assert trained(chat, demonstration) == ["Up<|im_end|>", "Left<|im_end|>"]
    short = encode(demonstration, chat, len(whole) - 2)
    assert (len(short.calls), short.end) == (1, End.CONTEXT)


@pytest.mark.parametrize("row", [OPENAI, SHAREGPT], ids=["OpenAI", "ShareGPT"])
def test_reasoning_calls_and_schemas_are_trained_as_the_template_writes_them(row, tmp_path):
    chat = published.chat("qwen3_thinking_2507")
    (demonstration,) = chats(tmp_path, row)
    assert trained(chat, demonstration) == [
        f"Look.\n</think>\n\n<tool_call>\n{json.dumps(CALL)}\n</tool_call><|im_end|>",
        "So.\n</think>\n\nSix.<|im_end|>",
    ]
    first, second = encode(demonstration, chat, 10_000).calls
    prompt = chat.tokenizer.decode(first.added_ids)
    assert "Be brief." in prompt
    assert json.dumps(OPENAI["tools"][0]) in prompt
    assert prompt.endswith("High tide?<|im_end|>\n<|im_start|>assistant\n<think>\n")
    assert "<tool_response>\n06:10" in chat.tokenizer.decode(second.added_ids)
    assert second.row == first.row


@pytest.mark.parametrize("named", ["chats.parquet", "chats.p*"])
def test_the_empty_fields_that_parquet_adds_change_nothing(named, tmp_path):
    calls = [{"function": CALL}, {"function": CALL | {"arguments": {"days": 3}}}]
    messages = [ASK, reply("", tool_calls=calls), {"role": "tool", "content": "6"}, reply("Six.")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"messages": messages}]), tmp_path / "chats.parquet")
    assert read_chats(tmp_path / named)[0].messages == chats(tmp_path, {"messages": messages})[0].messages


def test_where_earlier_reasoning_is_dropped_each_reply_has_a_row_with_the_history_that_is_served(tmp_path):
    chat = published.chat("qwen3")
    messages = [ASK, reply("Six.", reasoning_content="Hm."), ASK, reply("Seven.", reasoning_content="Later.")]
    first, second = encode(*chats(tmp_path, {"messages": messages}), chat, 1000).calls
    assert (first.row, second.row) == (0, 1)
    assert chat.tokenizer.decode(first.completion.ids) == "<think>\nHm.\n</think>\n\nSix.<|im_end|>"
    served = chat.tokenizer.apply_chat_template(messages[:3], add_generation_prompt=True, return_dict=False)
    assert second.added_ids == tuple(served)


@pytest.mark.parametrize(
    ("name", "given", "sampled"),
    [
        ("qwen2_5", reply("<think>Hm.</think> Six."), "<think>Hm.</think> Six.<|im_end|>"),
        ("qwen2_5", reply("Six.", reasoning="Hm."), "<think>\nHm.\n</think>\n\nSix.<|im_end|>"),
        ("olmo3_think", reply("<think>Hm.</think>Six."), "Hm.</think>Six.</s>"),
        ("olmo3_think", reply("Hm.</think>Six."), "Hm.</think>Six.</s>"),
        ("olmo3_think", reply("Six."), "\n</think>\n\nSix.</s>"),
        ("gemma4", reply("<think>Hm.</think>Six."), "<|channel>thought\nHm.\n<channel|>Six.<turn|>"),
        ("qwen3_5_nothink", reply("Six."), "Six.<|im_end|>"),
        ("glm4_7", reply("Six.", thinking="Hm."), "Hm.</think>Six.<|user|>"),
    ],
)
def test_a_thought_is_opened_once_and_closed_once(name, given, sampled, tmp_path):
    assert trained(published.chat(name), *chats(tmp_path, {"messages": [ASK, given]})) == [sampled]


def test_think_tags_that_are_special_tokens_are_trained_as_those(tmp_path):
    chat = Chat(published.tokenizer(published.source("smollm2"), special=("<think>", "</think>"), plain=()))
    (call,) = encode(*chats(tmp_path, {"messages": [ASK, reply("<think>a</think>b")]}), chat, 1000).calls
    assert chat.tokenizer.convert_ids_to_tokens(call.completion.ids) == ["<think>", "a", "</think>", "b", "<|im_end|>"]


def test_a_reply_gets_no_leading_space_from_a_tokenizer_that_begins_every_text_with_one():
    letters = [*"\u2581\n", *string.ascii_letters, *string.punctuation]
    core = Tokenizer(models.BPE({letter: id_ for id_, letter in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=published.source("smollm2"))
    demonstration = Demonstration.of("Play.", "Go.", [Exchange("Up", "No."), Exchange("Left")])
    calls = encode(demonstration, Chat(tokenizer), 1000).calls
    whole = tokenizer.apply_chat_template(list(demonstration.messages[:-1]), return_dict=False)
    assert sum((call.added_ids + call.completion.ids for call in calls), ()) == tuple(whole[:-1])


def test_a_chat_that_the_template_cannot_hold_is_refused_before_training_wherever_it_stands(tmp_path):
    rows = [{"messages": [ASK, reply("Six.")]}] * 500
    rows[301] = {"messages": [ASK, reply("", tool_calls=[CALL, CALL])]}
    with pytest.raises(InputError, match=r"line 302: .* one tool call in a reply"):
        check_lengths(chats(tmp_path, *rows), published.chat("gptoss"), 1000)


def test_text_that_the_template_drops_beside_a_call_is_warned_of(tmp_path, caplog):
    trained(published.chat("llama3_1"), *chats(tmp_path, {"messages": [ASK, reply("Wait.", tool_calls=[CALL])]}))
    assert "no place for text beside tool_calls" in caplog.text


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"text": "hi"}, "expected `messages`"),
        ({"messages": [ASK]}, "no assistant message"),
        ({"messages": [reply("hi")]}, "message 1 has the role 'assistant'"),
        ({"messages": [{"role": "robot", "content": "hi"}]}, "message 1 has the role 'robot'"),
        ({"messages": [{"role": "user", "content": None}]}, "message 1 has no text"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "message 1 .* 'image_url'"),
        ({"messages": [ASK, reply("", tool_calls=[CALL | {"arguments": "{port"}])]}, "message 2: .* JSON object"),
        ({"messages": [ASK, reply("", tool_calls=["tide"])]}, "message 2: `tool_calls` must be"),
        ({"messages": [ASK, reply("Six.")], "tools": "tide"}, "`tools` must be"),
        ({"messages": [ASK, reply("Six.")], "videos": ["a"]}, "`videos` cannot be shown"),
        ({"messages": [ASK | {"images": ["aGk="]}, reply("Six.")]}, "message 1: `images` cannot be shown"),
        ({"messages": [ASK, reply("Six.", weight=0.5)]}, "message 2: `weight` is 0.5"),
        ({"messages": [ASK, reply("Six.", train_detail=[{"train": False}])]}, "message 2: `train_detail`"),
        ({"messages": [ASK, reply("Six.")], "reward": 0.3}, "`reward` is 0.3"),
        ({"messages": [ASK, reply("Six.")], "label": 0}, "bad or be its class"),
    ],
)
def test_a_bad_chat_is_named_by_file_and_line(row, problem, tmp_path):
    with pytest.raises(InputError, match=f"chats.jsonl, line 2.*{problem}"):
        chats(tmp_path, {"messages": [ASK, reply("b")]}, row)


@pytest.mark.parametrize(
    "off",
    [
        *({"weight": -2}, {"weight": "0"}, {"loss": False}, {"loss_scale": 0.0}, {"train": "False"}, {"masked": True}),
        *({"label": False}, {"label": "Rejected"}, {"reward": 0}, {"reward": -0.5}, {"kto_tag": False}),
    ],
    ids=str,
)
def test_what_is_marked_as_bad_or_switched_off_is_not_trained(off, tmp_path, caplog):
    call = reply("", tool_calls=[CALL])
    rows = [
        {"messages": [ASK, reply("No.", **off), ASK, reply("Six.", weight=1)], "label": "tides", "images": []},
        {"messages": [ASK, reply([{"type": "text", "text": "No.", **off}]), ASK, reply("Six.")], "reward": 1},
        {"messages": [ASK, call, call | off, ASK, reply("Six.")], "label": True},
        {"messages": [ASK, reply("No.", **off)]},
        {"messages": [ASK, reply("No.")], **off},
    ]
    assert [chat.trained for chat in chats(tmp_path, *rows)] == [(3,)] * 3
    assert "2 of the 5 chats" in caplog.text
    with pytest.raises(InputError, match="every reply is marked"):
        chats(tmp_path, *rows[3:])


@pytest.mark.parametrize("key", ["tool_call_id", "name"])
def test_results_are_put_in_the_order_of_their_calls(key, tmp_path):
    calls = reply("", tool_calls=[{"id": name, "function": {"name": name}} for name in "abc"])

    def read(order):
        results = [{"role": "tool", key: name, "content": name} for name in order]
        return chats(tmp_path, {"messages": [ASK, calls, *results, reply("Six.")]})[0].answers_to(1)

    assert read("cab") == ["a", "b", "c"]
    with pytest.raises(InputError, match="the call 'a' has no result"):
        read("cb")


def test_a_system_column_is_the_first_message(tmp_path):
    assert chats(tmp_path, {"system": "Be brief.", "messages": [ASK, reply("Six.")]})[0].system == "Be brief."


def test_chats_have_the_fingerprint_that_the_first_release_stored_and_another_that_sees_more(tmp_path):
    result = {"role": "tool", "content": "it's \xe9"}
    plain = {"messages": [{"role": "system", "content": "S"}, ASK, reply("a", weight=0), result, reply("b"), ASK]}
    first = chats(tmp_path, plain, {"messages": [ASK, reply("c", tool_calls=[CALL])]})
    second = chats(tmp_path, plain, {"messages": [ASK, reply("c")]})
    assert (
        fingerprint(first) == fingerprint(second) == "9bc1bd8ef2bee6bd492ecfe0a0a7218169a17850000f6f4c6d5c6c5b99fcb129"
    )
    assert whole_fingerprint(first) != whole_fingerprint(second)


def tide(port: str) -> str:
    """Tides."""
    return f"06:10 at {port}"


class Harbour(erl.Env):
    def reset(self, task):
        return erl.Start("", "At Cork.", messages=[ASK, reply("Where?")], tools=[tide])

    def step(self, text):
        return erl.Step(reward=1.0, done=True)

    def expert(self):
        return [CALL, "Six."]


def test_an_expert_is_imitated_with_its_calls_and_the_turns_before_its_own_are_not():
    with contextlib.closing(playing.pool_of(Harbour, run_in="inline")) as pool:
        demonstration = asyncio.run(from_expert(pool, playing.TASK))
    chat = published.chat("qwen2_5")
    assert trained(chat, demonstration) == [
        f"<tool_call>\n{json.dumps(CALL)}\n</tool_call><|im_end|>",
        "Six.<|im_end|>",
    ]
    first, second = (chat.tokenizer.decode(call.added_ids) for call in encode(demonstration, chat, 10_000).calls)
    assert "Tides." in first
    assert "Where?" in first
    assert "06:10 at Cork" in second
