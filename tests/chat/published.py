"""Makers' chat templates, as the installed trl package keeps them, each with a tokenizer of one token a byte."""

import importlib.util
import re
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from erl.chat.chat import Chat
from erl.types import Completion, Stop

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
_SPECIAL = re.compile(
    r'<\|[\w"]+\|?>|<\w+\|>|<\uff5c[^<>\s]+\uff5c>|\uff5cDSML\uff5c|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>'
)
_ALPHABET = {character: id_ for id_, character in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}


def tokenizer(template, special=(), plain=("<think>", "</think>", "</assistant>")):
    core = Tokenizer(models.BPE(_ALPHABET, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", *special, *sorted(set(_SPECIAL.findall(template)))])
    core.add_tokens(list(plain))
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    made.chat_template = template
    return made


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def chat(name, **options):
    made = tokenizer(source(name))
    return Chat(made, [made.convert_tokens_to_ids("</assistant>")], options)  # as Laguna's checkpoints stop


def read(chat, text, tools=(), cut=False):
    """The reply of a model that sampled `text` after a question."""
    prompt = chat.render([{"role": "user", "content": "Go."}], tools)
    ids = tuple(chat.tokenizer.encode(text))
    return chat.read(prompt, Completion(ids, (), Stop.LENGTH if cut else Stop.EOS, 0), tools)
