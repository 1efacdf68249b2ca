"""The printed `vllm serve` command, and its parsers against vLLM's own."""

import itertools
import json
import re
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import transformers

from erl.agents.endpoint import chat_completions
from erl.chat import serving
from erl.chat.chat import Chat
from erl.chat.messages import reply_message
from erl.chat.serving import Adapter, Serving
from erl.types import Completion, Reply, Stop, ToolCall
from tests import needs
from tests.chat import published

QUESTION = [{"role": "user", "content": "High tide?"}]
TYPES = {"days": "integer", "deep": "boolean", "port": "string"}
PARAMETERS = {"type": "object", "properties": {name: {"type": TYPES[name], "description": "A."} for name in TYPES}}
TOOLS = [{"type": "function", "function": {"name": "tides", "description": "Tides.", "parameters": PARAMETERS}}]
CALL = ToolCall("tides", {"days": 3, "deep": True, "port": "Cóbh, (a=b)\n  x: {y}"})
REPLIES = [Reply("At six."), Reply("", tool_calls=(CALL,))]
MAKERS = [name for name in published.NAMES if not name.endswith("_training")]


def as_served(chat, ids, tools, reasoning_parser):
    """The reply that `vllm serve` makes of these ids."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser.parser_manager import ParserManager

    facts = chat.serving()
    request = ChatCompletionRequest(model="any", messages=QUESTION, **({"tools": tools} if tools else {}))
    kind = ParserManager.get_parser(facts.tool_call_parser, reasoning_parser, enable_auto_tools=True)
    parser = kind(chat.tokenizer, request.tools, chat_template_kwargs=dict(facts.template_options))
    request = parser.adjust_request(request)
    text = chat.tokenizer.decode(ids[:-1], skip_special_tokens=request.skip_special_tokens)
    reasoning, content, calls = parser.parse(text, request, enable_auto_tools=True, model_output_token_ids=ids)
    calls = tuple(ToolCall(call.name, json.loads(call.arguments)) for call in calls or ())
    return Reply((content or "").strip(), (reasoning or "").strip(), calls)


def check_replies(chat):
    facts = chat.serving()
    cases = [] if facts.reasoning_parser and facts.needs_reasoning_parser else [(reply, None) for reply in REPLIES]
    if facts.reasoning_parser:
        cases += [(replace(reply, reasoning="It was five.\nSo:"), facts.reasoning_parser) for reply in REPLIES]
    empty = tuple(chat.tokenizer.encode("<think>\n\n</think>\n\n"))
    for reply, reasoning_parser in cases:
        tools = TOOLS if reply.tool_calls else ()
        (shown,) = chat.demonstrated([*QUESTION, reply_message(reply)], [1], tools)
        ids = shown.ids
        if ids[: len(empty)] == empty:  # as a model that never thinks would write it
            ids = ids[len(empty) :]
        ours = chat.read(shown.prompt_ids, Completion(ids, (), Stop.EOS, 0), tools)
        assert as_served(chat, ids, tools, reasoning_parser) == replace(ours, text=ours.text.strip()) == reply


@needs.package("vllm")
@pytest.mark.parametrize("name", [name for name in MAKERS if name != "gptoss"])
def test_the_named_parsers_read_what_we_read(name):
    tokenizer = published.tokenizer(published.source(name), special=["<|python_tag|>"] if "llama" in name else [])
    check_replies(Chat(tokenizer, [tokenizer.convert_tokens_to_ids("</assistant>")]))


@needs.package("vllm")
def test_gpt_oss_gets_parsers_that_vllm_has():
    """They read ids of the model's own vocabulary, which they fetch, so no reply is tried."""
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    facts = published.chat("gptoss").serving()
    assert ToolParserManager.get_tool_parser(facts.tool_call_parser).__name__ == "GptOssToolParser"
    assert ReasoningParserManager.get_reasoning_parser(facts.reasoning_parser).__name__ == "GptOssReasoningParser"


@needs.package("vllm")
def test_think_tags_that_are_no_tokens_get_the_parser_that_reads_text():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = published.source("olmo3_think")
    tokenizer.add_tokens([token for token in ("Ġ</", "</", "think", ">") if token not in tokenizer.get_vocab()])
    chat = Chat(tokenizer)
    assert chat.serving().reasoning_parser == "olmo3"
    check_replies(chat)


@needs.package("vllm")
def test_granite_gets_the_parser_that_reads_arguments_written_as_a_string():
    chat = Chat(transformers.AutoTokenizer.from_pretrained("ibm-granite/granite-4.0-350m"))
    check_replies(chat)
    call = json.dumps({"name": CALL.name, "arguments": json.dumps(CALL.arguments)})
    ids = (*chat.tokenizer.encode(f"<tool_call>\n{call}\n</tool_call>"), chat.tokenizer.eos_token_id)
    ours = chat.read(chat.render(QUESTION, TOOLS), Completion(ids, (), Stop.EOS, 0), TOOLS)
    assert as_served(chat, ids, TOOLS, None) == ours == Reply("", tool_calls=(CALL,))


@needs.package("vllm")
def test_granite_is_served_a_forced_call_in_its_own_format(monkeypatch):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser.parser_manager import ParserManager
    from vllm.tool_parsers import ToolParserManager

    chat = Chat(transformers.AutoTokenizer.from_pretrained("ibm-granite/granite-4.0-350m"))
    flags = dict(itertools.pairwise(shlex.split(chat.serving().command(Path("model")))))
    monkeypatch.setattr(ToolParserManager, "tool_parsers", {})
    ToolParserManager.import_tool_parser(flags["--tool-parser-plugin"])
    request = ChatCompletionRequest(model="any", messages=QUESTION, tools=TOOLS, tool_choice="required")
    kind = ParserManager.get_parser(flags["--tool-call-parser"], None, enable_auto_tools=True)
    assert (
        "<tool_call>" in kind(chat.tokenizer, request.tools).adjust_request(request).structured_outputs.structural_tag
    )
    check_replies(chat)


@needs.package("vllm")
def test_a_message_in_parts_is_served_as_it_is_trained():
    """Qwen3.5's template would join them with nothing between."""
    from vllm.renderers.chat_utils import parse_chat_messages

    chat = published.chat("qwen3_5_think")
    flags = dict(itertools.pairwise(shlex.split(chat.serving().command(Path("model")))))
    messages = [{"role": "user", "content": [{"type": "text", "text": text} for text in ("High", "tide?")]}]
    text_only = mock.Mock(is_multimodal_model=False, multimodal_config=None, enable_prompt_embeds=False)
    conversation, *_ = parse_chat_messages(messages, text_only, flags["--chat-template-content-format"])
    served = chat.tokenizer.apply_chat_template(conversation, tokenize=False, add_generation_prompt=True)
    assert served == chat.tokenizer.decode(chat.render(chat_completions.read_messages({"messages": messages})))


@pytest.mark.parametrize(
    ("name", "options", "parser", "offered"),
    [
        ("qwen3", {}, True, False),
        ("qwen3", {"enable_thinking": False}, False, False),
        ("qwen3_instruct_2507", {}, False, False),
        ("qwen3_instruct_2507_v2", {}, False, True),  # whose model never thinks, though its template drops thoughts
    ],
)
def test_a_model_that_may_not_think_gets_no_reasoning_parser(name, options, parser, offered):
    _, command, *notes = published.chat(name, **options).serving().advice(Path("model"))
    assert ("--reasoning-parser qwen3" in command, "--reasoning-parser qwen3" in "".join(notes)) == (parser, offered)
    assert (json.dumps(options) in shlex.split(command)) == bool(options)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_gpu_serves_a_float32_run_in_float32(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(serving, "gpu_memory", lambda: (2**36,))
    published.chat("gemma").save(tmp_path, float32=dtype == "float32")
    assert ("--dtype float32" in Serving.read(tmp_path).command(tmp_path)) == (dtype == "float32")


@pytest.mark.parametrize("gpus", [(), (2**36,)], ids=["cpu", "gpu"])
def test_a_shell_hands_vllm_every_word_as_it_was_meant(gpus, tmp_path, monkeypatch):
    monkeypatch.setattr(serving, "gpu_memory", lambda: gpus)
    monkeypatch.chdir(tmp_path)
    folder = Path("-it's $(a) `b`; c")
    folder.mkdir()
    options = {"note": "it's $HOME"}
    published.chat("gemma", **options).save(folder)
    Path("vllm").write_text('#!/bin/sh\nprintf "%s\\n" "$VLLM_TARGET_DEVICE" "$@"')
    Path("vllm").chmod(0o755)
    command = Serving.read(folder).command(folder, Adapter(Path("a=b"), "org/base", 12))
    printed = subprocess.run(["/bin/sh", "-c", command], env={"PATH": "."}, capture_output=True, text=True).stdout
    device, _, model, *words = printed.splitlines()
    values = {flag: value for flag, value in itertools.pairwise(words) if re.match("--", flag)}
    assert (device, model, values["--max-lora-rank"]) == ("" if gpus else "cpu", "org/base", "16")
    assert Path(values["--tokenizer"]) == folder
    assert Path(values["--chat-template"]).is_file()
    assert json.loads(values["--lora-modules"])["path"] == "a=b"
    assert json.loads(values["--default-chat-template-kwargs"]) == options
