"""A whole-word tokenizer whose template has tools in Qwen's format. A whole call is one token, so that a tiny random
model makes calls by chance and can learn to choose among them."""

import json

import transformers
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from tests import tiny

TEMPLATE = """\
{%- if tools %}<start> tools {% for tool in tools %}{{ tool.function.name }} {% endfor %}<end> {% endif %}
{%- for m in messages %}<start> {{ m.role }} {{ m.content or '' }}
{%- for call in m.tool_calls or [] %}<tool_call>
{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}
</tool_call>
{%- endfor %}<end> {% endfor %}
{%- if add_generation_prompt %}<start> assistant {% endif %}"""


def call_token(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def tokenizer(words, calls):
    """`calls` holds (name, arguments) pairs. The special tokens have the ids that they have in `tiny`."""
    tokens = [call_token(*call) for call in calls]
    roles = ["system", "user", "assistant", "tool", "tools"]
    vocabulary = dict.fromkeys([*tiny.SPECIAL, *roles, *(name for name, _ in calls), *words, *tokens])
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(tiny.SPECIAL)
    core.add_tokens([AddedToken(token, normalized=False) for token in tokens])
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>")
    wrapped.chat_template = TEMPLATE
    return wrapped


def save(folder, words, calls, kind="llama", seed=0, **sizes):
    """A tiny random model with that tokenizer."""
    made = tokenizer(words, calls)
    tiny.save(folder, kind, seed, vocab_size=len(made), **sizes)
    made.save_pretrained(folder)
    return str(folder)
