"""A model's chat, put together from its folder and the config."""

from __future__ import annotations

from pathlib import Path

from erl.chat.chat import Chat
from erl.config.schema import ModelConfig
from erl.models.loading import checkpoint_stop_ids, load_architecture, load_tokenizer
from erl.system.text import read_text


def load_chat(path: str, config: ModelConfig) -> Chat:
    stop_ids = checkpoint_stop_ids(path, load_architecture(path, config))
    tokenizer = load_tokenizer(path, config)
    if config.chat_template is not None:
        tokenizer.chat_template = read_text(Path(config.chat_template))
    return Chat(tokenizer, stop_ids, config.template_options, as_served=config.history == "served")
