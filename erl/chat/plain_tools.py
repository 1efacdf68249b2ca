"""Tools for a chat template that has none. They are added in Jinja, so that a server can use the very same template."""

from __future__ import annotations

# It rewrites `messages` into plain turns, with calls in Qwen's format, before the model's own template reads them.
_PREAMBLE = r"""
{%- set erl = namespace(turns=[], messages=[], text='', after_result=false) %}
{%- for each in messages %}
    {%- set given = each.content or '' %}
    {%- set erl.text = given if given is string else given | map(attribute='text') | join('\n') %}
    {%- for call in each.tool_calls or [] %}
        {%- set written = {'name': call.function.name, 'arguments': call.function.arguments} | tojson %}
        {%- set erl.text = erl.text ~ ('\n' if erl.text else '') ~ '<tool_call>\n' ~ written ~ '\n</tool_call>' %}
    {%- endfor %}
    {%- if each.role == 'tool' %}
        {%- set erl.text = '<tool_response>\n' ~ erl.text ~ '\n</tool_response>' %}
    {%- endif %}
    {%- set role = 'user' if each.role == 'tool' else each.role %}
    {%- if erl.after_result and role == 'user' %}
        {%- set erl.text = erl.turns[-1].content ~ '\n' ~ erl.text %}
        {%- set erl.turns = erl.turns[:-1] %}
    {%- endif %}
    {%- set kept = dict(each.items() | rejectattr(0, 'eq', 'tool_calls')) %}
    {%- set erl.turns = erl.turns + [dict(kept, role=role, content=erl.text)] %}
    {%- set erl.after_result = each.role == 'tool' %}
{%- endfor %}
{%- if tools %}
    {%- set erl.text = 'You may call these tools:\n<tools>\n' ~ tools | map('tojson') | join('\n') ~ '\n</tools>\n\n'
        ~ 'To call one, reply with its name and arguments as JSON:\n'
        ~ '<tool_call>\n{"name": <tool-name>, "arguments": <arguments-object>}\n</tool_call>' %}
    {%- set first = erl.turns[0] %}
    {%- if first.role == 'system' %}
        {%- set erl.turns = [dict(first, content=first.content ~ '\n\n' ~ erl.text)] + erl.turns[1:] %}
    {%- elif HAS_SYSTEM %}
        {%- set erl.turns = [{'role': 'system', 'content': erl.text}] + erl.turns %}
    {%- else %}
        {%- set erl.turns = [dict(first, content=erl.text ~ '\n\n' ~ first.content)] + erl.turns[1:] %}
    {%- endif %}
{%- endif %}
{%- for each in erl.turns %}
    {%- set parts = [{'type': 'text', 'text': each.content}] %}
    {%- set erl.messages = erl.messages + [dict(each, content=parts) if TAKES_PARTS else each] %}
{%- endfor %}
{%- set messages = erl.messages %}
{%- set tools = none %}
"""


def with_plain_tools(source: str, *, has_system: bool = True, takes_parts: bool = False) -> str:
    """A template that writes schemas, calls and results as text, and any other chat as `source` does."""
    return _PREAMBLE.replace("HAS_SYSTEM", str(has_system)).replace("TAKES_PARTS", str(takes_parts)) + source
