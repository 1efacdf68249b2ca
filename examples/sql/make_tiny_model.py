"""A random model of 0.4M parameters whose template has tools, to try the example on a laptop.

python examples/sql/make_tiny_model.py data/sql     # after make_data.py; writes data/sql/tiny
"""

import json
import re
import sys
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

START, END = "<|start|>", "<|end|>"
# Calls are in the format that vLLM's `hermes` parser reads.
TEMPLATE = """\
{% if tools %}<|start|>tools
{% for tool in tools %}{{ tool | tojson }}{% endfor %}<|end|>{% endif %}
{% for message in messages %}<|start|>{{ message.role }}
{{ message.content or '' }}{% for call in message.tool_calls or [] %}<tool_call>
{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}
</tool_call>{% endfor %}<|end|>{% endfor %}
{% if add_generation_prompt %}<|start|>assistant
{% endif %}"""


def make_tokenizer(chats):
    """Byte-level BPE, trained until every word of the chats is one token."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    texts = [wrapped(core).apply_chat_template(chat["messages"], tools=chat["tools"], tokenize=False) for chat in chats]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=[START, END], initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([text.replace(START, "\n").replace(END, "\n") for text in texts], trainer)
    # A query's opening is one token, so the note in it stands right before the choice that RL has to learn.
    openings = sorted(set(re.findall(r"/\* \w+ \*/ SELECT", "".join(texts))))
    core.add_tokens(["<tool_call>", "</tool_call>", *openings])
    return wrapped(core)


def wrapped(core):
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, chat_template=TEMPLATE)


def make_tiny_model(folder):
    chats = [json.loads(line) for line in (folder / "chats.jsonl").read_text().splitlines()]
    tokenizer = make_tokenizer(chats)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=1024,
        tie_word_embeddings=False,
        initializer_range=0.05,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    # Large embeddings, or SFT soon makes alike the tokens that RL must tell apart.
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=0.5)
    model.save_pretrained(folder / "tiny")
    tokenizer.save_pretrained(folder / "tiny")


if __name__ == "__main__":
    make_tiny_model(Path(sys.argv[1]))
