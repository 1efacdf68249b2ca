"""A randomly initialised Llama with a tokenizer of whole words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from erl.models.weights.shards import write_tensors

END = "<end>"
UNKNOWN = "<unknown>"

# No role markers: a tiny model learns sooner from short turns. Only the chat's last reply is closed.
TEMPLATE = (
    "{% if messages[0]['role'] != 'system' %}go {% endif %}"
    "{% for message in messages %}{{ message['content'] }} "
    "{% if message['role'] == 'system' %}go {% endif %}{% endfor %}"
    "{% if not add_generation_prompt %}" + END + "{% endif %}"
)


def save_tiny_model(folder: Path, words: Sequence[str], architecture: Mapping[str, Any], seed: int) -> None:
    vocabulary = {word: index for index, word in enumerate([UNKNOWN, END, *words])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token=UNKNOWN))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, unk_token=UNKNOWN)
    tokenizer.chat_template = TEMPLATE
    config = transformers.LlamaConfig(
        **{**architecture, "vocab_size": len(vocabulary)}, bos_token_id=None, eos_token_id=1
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = transformers.LlamaForCausalLM(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    write_tensors(folder, "model", model.named_parameters())
    tokenizer.save_pretrained(folder)
