"""Every template that trl ships, against that template's own rendering through transformers."""

import re
from dataclasses import replace

import pytest

from erl.chat.chat import Sampled
from erl.chat.messages import reply_message
from erl.types import Completion, Reply, Stop, ToolCall
from tests.chat import published

TYPES = {"days": "integer", "deep": "boolean", "note": "string", "port": "string", "zones": "array"}
PARAMETERS = {
    "type": "object",
    "properties": {name: {"type": kind, "description": "Some value."} for name, kind in TYPES.items()},
    "required": ["port"],
}
TOOLS = [{"type": "function", "function": {"name": "tide_table", "description": "Tides.", "parameters": PARAMETERS}}]
ARGUMENTS = {"days": 3, "deep": True, "note": "7", "port": "Cóbh, (a=b)\n  x: {y}", "zones": [1, {"k": "v"}]}
CALL = ToolCall("tide_table", ARGUMENTS)
REPLIES = [
    Reply("At six."),
    Reply("At six.", "It was five\nthe day before."),
    Reply("", tool_calls=(CALL,)),
    Reply("", "I must look.", (CALL,)),
    Reply("", tool_calls=(CALL, ToolCall("tide_table", {"port": "Cork"}))),
]
QUESTION = [{"role": "user", "content": "High tide?"}]

# These leave out the schemas, the calls or the results.
WITHOUT_TOOLS = re.compile(
    r"cohere2?|deepseek(_r1_distill|v3)(_v\d)?|gemma3?|idefics\d|lfm2(_v3)?|llama3(_1_v2)?|llava_next|mistral(_v\d)?"
    r"|olmo3_think.*|phi.*|qwen2(_base|_5_vl)?|smol.*"
)
ONE_CALL = re.compile(r"gptoss|llama3_[12]")
IN_PARTS = re.compile(r"idefics\d|llava_next|smolvlm")


def own_rendering(chat, name, messages, tools, open_reply):
    def fitted(message):
        if "reasoning_content" in message:
            message = message | dict.fromkeys(["reasoning", "thinking"], message["reasoning_content"])
        if IN_PARTS.fullmatch(name):
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        return message

    options = {"tools": tools or None, "tokenize": False, "add_generation_prompt": open_reply}
    return chat.tokenizer.apply_chat_template([fitted(message) for message in messages], **options)


def answers(message):
    results = [
        {"role": "tool", "content": "06:10", "name": call["function"]["name"], "tool_call_id": call["id"]}
        for call in message.get("tool_calls", ())
    ]
    return results or [{"role": "user", "content": "And low?"}]


@pytest.mark.parametrize("file", published.NAMES)
def test_a_demonstration_is_the_templates_own_rendering_and_reads_back_as_it_was(file):
    chat = published.chat(file)
    name = file.removesuffix("_training")
    check_single_replies(chat, name)
    check_whole_chat(chat, name)


@pytest.mark.parametrize("name", [name for name in published.NAMES if not name.endswith("_training")])
def test_a_prompt_is_continued_only_where_a_server_would_write_the_same(name):
    chat = published.chat(name)
    for tools, replies in [((), [0, 1, 0]), (TOOLS, [2, 3, 1, 2])]:
        messages = [{"role": "system", "content": "Be brief."}, *QUESTION]
        for reply in (REPLIES[number] for number in replies):
            message = reply_message(reply)
            (shown,) = chat.demonstrated([*messages, message], [len(messages)], tools)
            following = [*messages, message, *answers(message)]
            if chat.rewritten(Sampled(messages, shown.ids, reply), following, tools) is None:
                grown = shown.prompt_ids + shown.ids + chat.continuation(shown.ids, reply, answers(message), tools)
                assert chat.tokenizer.decode(grown) == chat.tokenizer.decode(chat.render(following, tools))
            messages = following


def check_whole_chat(chat, name):
    """Each reply follows the ids that a server would give for the messages before it."""
    messages = [{"role": "system", "content": "Be brief."}, *QUESTION]
    tools = () if WITHOUT_TOOLS.fullmatch(name) else TOOLS
    for reply in [REPLIES[0], *(REPLIES[2:3] if tools else ()), REPLIES[0], REPLIES[0]]:
        messages += [reply_message(reply), *answers(reply_message(reply))]
    for shown in chat.demonstrated(messages, range(2, len(messages), 2), tools):
        assert shown.prompt_ids == chat.render(messages[: shown.index], tools)
        assert "Be brief." in chat.tokenizer.decode(shown.prompt_ids)
        assert shown.ids[-1] in chat.stop_ids


def check_single_replies(chat, name):
    decode = chat.tokenizer.decode
    for reply in REPLIES[:-1] if ONE_CALL.fullmatch(name) else REPLIES:
        tools = TOOLS if reply.tool_calls else ()
        message = reply_message(reply)
        (shown,) = chat.demonstrated([*QUESTION, message], [1], tools)
        assert [id_ in chat.stop_ids for id_ in shown.ids] == [False] * (len(shown.ids) - 1) + [True]
        read = chat.read(shown.prompt_ids, Completion(shown.ids, (), Stop.EOS, 0), tools)
        assert replace(read, text=read.text.strip()) == reply  # some templates put a space before a reply

        following = decode(chat.continuation(shown.ids, reply, answers(message), tools))
        assert answers(message)[0]["content"] in following
        assert decode(chat.render([*QUESTION, message, *answers(message)], tools)).endswith(following)
        if tools and WITHOUT_TOOLS.fullmatch(name):
            assert "<tools>\n" in decode(shown.prompt_ids)
            continue
        answered = own_rendering(chat, name, [*QUESTION, message, *answers(message)], tools, True)
        assert answered.endswith(following)

        served = own_rendering(chat, name, QUESTION, tools, True)
        whole = own_rendering(chat, name, [*QUESTION, message], tools, False)
        trained = decode(shown.prompt_ids + shown.ids[:-1])
        if reply.reasoning not in whole:  # the template has no place for it, and the model is served its prompt
            assert served.startswith(decode(shown.prompt_ids))
        elif whole.startswith(served) or reply.reasoning:
            assert whole.startswith(trained)
            end = decode(shown.ids[-1:])  # GLM's is the next header, and Olmo's depends on whether the chat goes on
            assert whole.removeprefix(trained).startswith(end) or answered.endswith(end + following)
        else:  # its prompt holds the start of a thought, and its rendering of a reply has none
            assert decode(shown.prompt_ids) == served
            assert decode(shown.ids[:-1]).removeprefix("\n").removeprefix("</think>").strip() in whole
