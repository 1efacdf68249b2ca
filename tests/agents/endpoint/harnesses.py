"""Requests in the manner of coding harnesses, in the middle of a conversation with tools."""

PARAMETERS = {"type": "object", "properties": {"at": {"type": "string"}}}
CACHED = {"cache_control": {"type": "ephemeral"}}
WAIT = {"name": "wait", "input_schema": {"properties": {}}}


def parts(kind, *texts, **more):
    return [{"type": kind, "text": text, **more} for text in texts]


CODEX = {
    "instructions": "Code.",
    "input": [
        {"type": "message", "role": "developer", "content": parts("input_text", "Ask first.")},
        {"type": "message", "role": "user", "content": parts("input_text", "In /src.", "Mend it.")},
        {"type": "reasoning", "summary": [], "content": parts("reasoning_text", "Hm."), "encrypted_content": None},
        {"type": "message", "role": "assistant", "content": parts("output_text", "Looking.")},
        {"type": "function_call", "call_id": "a", "name": "look", "namespace": "sky", "arguments": '{"at":"lün"}'},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+x"},
        {"type": "function_call_output", "call_id": "a", "output": parts("input_text", "one", "two")},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "done"},
    ],
    "tools": [
        {
            "type": "namespace",
            "name": "sky",
            "description": "Above.",
            "tools": [{"type": "function", "name": "look", "strict": False, "parameters": PARAMETERS}],
        },
        {"type": "custom", "name": "patch", "description": "Edit."},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"summary": "auto"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "session",
}

CLAUDE_CODE = {
    "system": [*parts("text", "x-anthropic-billing-header: cch=1a2b;"), *parts("text", "Code.", "\nAsk.", **CACHED)],
    "messages": [
        {"role": "user", "content": parts("text", "In /src.", "", "Mend it.")},
        {
            "role": "system",
            "content": [
                *parts("text", "Linux."),
                {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "look"}},
                {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": WAIT}},
                {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
            ],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": "s"},
                {"type": "redacted_thinking", "data": "x"},
                *parts("text", "Looking."),
                {"type": "tool_use", "id": "a", "name": "look", "input": {"at": "lün"}},
                {"type": "tool_use", "id": "b", "name": "wait", "input": {}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "a", "content": parts("text", "one", "two")},
                {
                    "type": "tool_result",
                    "tool_use_id": "b",
                    "content": [{"type": "tool_reference", "tool_name": "late"}],
                },
                *parts("text", "Go on.", **CACHED),
            ],
        },
    ],
    "tools": [
        {"name": "look", "description": "Look.", "input_schema": PARAMETERS, "strict": False, "defer_loading": True},
        {"name": "old", "input_schema": PARAMETERS},
        {"name": "late", "input_schema": PARAMETERS, "defer_loading": True, **CACHED},
    ],
    "metadata": {"user_id": "someone"},
    "max_tokens": 32000,
}

CHAT = {
    "messages": [
        {"role": "system", "content": "Code."},
        {"role": "user", "content": parts("text", "In /src.", "Mend it.")},
        {
            "role": "assistant",
            "content": "Looking.",
            "tool_calls": [{"id": "a", "type": "function", "function": {"name": "look", "arguments": '{"at":"lün"}'}}],
        },
        {"role": "tool", "tool_call_id": "a", "content": "one"},
        {"role": "developer", "content": "Ask first."},
    ],
    "tools": [{"type": "function", "function": {"parameters": PARAMETERS, "name": "look", "strict": False}}],
}
