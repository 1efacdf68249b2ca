"""Which of vLLM's parsers read a template's replies as erl does."""

from __future__ import annotations

import re

from erl.chat.channels import TAGS
from erl.chat.template import QUESTION, USER, Template

# The first whose pattern is found in the template's own spelling of a call, from the reply's header on.
_TOOL_CALL_PARSERS = {
    "muse_glimmer": "<atem:invoke",
    "deepseek_v41": "DSML\uff5c calls>",
    "deepseek_v4": "DSML\uff5ctool_calls>",
    "deepseek_v32": "DSML\uff5cfunction_calls>",
    "qwen3_coder": r"<tool_call>\s*<function=",
    "glm47": "<arg_key>",
    "granite4": r"(?s)<\|start_of_role\|>.*<tool_call>",  # `hermes` leaves arguments that are written as a string so
    "hermes": "<tool_call>",
    "gemma4": r"<\|tool_call>call:",
    "openai": r"to=functions\.",
    "mistral": r"\[TOOL_CALLS\]",
    "inkling": r"<\|content_invoke_tool_json\|>",
    "olmo3": "<function_calls>",
    "lfm2": r"<\|tool_call_start\|>",
    "llama3_json": r'<\|end_header_id\|>\s*\{"name"',
}
_REASONING_PARSERS = {  # by the channel's sign
    "<|channel|>": "openai_gptoss",
    "to=self<|message|>": "muse_glimmer",
    "<|content_thinking|>": "inkling",
    "<|channel>": "gemma4",
    "[THINK]": "mistral",
}
_ALSO_READ_THINK_TAGS = ("glm47", "deepseek_v41", "deepseek_v4")


def tool_call_parser(template: Template) -> str | None:
    """None for a format that is not listed."""
    if not template.has_tools:
        return "hermes"  # whose format the plain tools have
    call = template.example_call()
    return next((name for name, pattern in _TOOL_CALL_PARSERS.items() if re.search(pattern, call)), None)


def reasoning_parser(template: Template) -> str | None:
    """None if the model does not think, its prompt turns that off, or its markers are not listed."""
    if template.channel != TAGS:
        return _REASONING_PARSERS.get(template.channel.sign)
    start = template.thought_start(template.after(USER, [QUESTION]))
    if not template.may_think or (start and not TAGS.split(start).unfinished):
        return None
    if "</think>" not in template.codec.added:
        return "olmo3"  # the others look for it as one token
    calls = tool_call_parser(template)
    return calls if calls in _ALSO_READ_THINK_TAGS else "qwen3"


def needs_reasoning_parser(template: Template) -> bool:
    """False where models that never think have this template too.

    The parsers of <think> tags take a reply that has none for one long thought, and leave its client no text.
    """
    opens_thought = bool(template.thought_start(template.after(USER, [QUESTION])))
    return template.channel != TAGS or opens_thought or "enable_thinking" in template.tokenizer.get_chat_template()
