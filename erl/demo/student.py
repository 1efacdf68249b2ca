"""A tiny Llama with a tokenizer of whole words, and its SFT on demonstrations that are made as they are needed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from erl.agents.agent import CallLog
from erl.chat.chat import Chat
from erl.chat.loading import load_chat
from erl.collection.demonstrations import demonstrated
from erl.config.schema import AlgorithmConfig, Config, ModelConfig
from erl.credit.rows import first_attempt_tokens
from erl.credit.terms import assign_credit, make_rows
from erl.learning.learner import Learner, Setup
from erl.models.weights.shards import write_tensors
from erl.sft.demonstrations import Demonstration
from erl.system.processes.ranks import Ranks
from erl.types import Attempt, Completion, End, Episode, Ids, Reply, Stop

_WARMUP_STEPS = 30
_CONTEXT = 1024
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


class Student:
    """The model in `folder`, on this process's CPU alone, whatever ranks the run has."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._config = Config(model=ModelConfig(dtype="float32"), algorithm=AlgorithmConfig(name="sft"))
        self._chat = load_chat(str(folder), self._config.model)
        self._encoder = WordEncoder(self._chat)
        self._learner = Learner(str(folder), self._config, Ranks(0, 1, torch.device("cpu")), Setup())
        self.steps = 0

    def study(self, batch: Callable[[], Sequence[Demonstration]], steps: int, rate: float) -> None:
        for _ in range(steps):
            self.steps += 1
            episodes = self._episodes(batch())
            samples = assign_credit(episodes, make_rows(episodes, self._config, _CONTEXT), self._config)
            self._learner.update(samples, first_attempt_tokens(episodes), rate * min(1, self.steps / _WARMUP_STEPS))

    def fidelity(self, demonstrations: Sequence[Demonstration]) -> float:
        """The mean probability of giving all of a demonstration's replies exactly."""
        rows = make_rows(self._episodes(demonstrations), self._config, _CONTEXT)
        return float(np.mean([np.exp(logprobs.sum()) for logprobs in self._learner.logprobs(rows)]))

    def save(self) -> None:
        self._learner.export_model(self._folder, self._chat)

    def _episodes(self, demonstrations: Sequence[Demonstration]) -> list[Episode]:
        return [demonstrated(self._encoder.attempt(each), slot) for slot, each in enumerate(demonstrations)]


class WordEncoder:
    """Gives the ids that SFT's `encode` would. Rendering a prompt for each reply would take a third of a step."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._words = functools.lru_cache(1024)(self._encode)

    def attempt(self, demonstration: Demonstration) -> Attempt:
        """For a chat that `Demonstration.of` has made."""
        texts = [message["content"] for message in demonstration.messages]
        ids = self._chat.prompt(texts[0], texts[1])
        calls = CallLog()
        for index in range(2, len(texts), 2):
            reply_ids = self._words(texts[index])
            if index == len(texts) - 2:
                reply_ids += (self._chat.tokenizer.eos_token_id,)
            if index in demonstration.trained:
                calls.add(ids, Completion(reply_ids, (), Stop.EOS, version=0), Reply(texts[index]))
            ids += reply_ids + self._words(texts[index + 1])
        return Attempt(texts[0], texts[1], calls.calls, End.DONE, success=True, feedback="")

    def _encode(self, text: str) -> Ids:
        return tuple(self._chat.tokenizer.encode(text, add_special_tokens=False))
