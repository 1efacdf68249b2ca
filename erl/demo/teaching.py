"""SFT on demonstrations that are made as they are needed, through the ordinary trainer."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from erl.chat.loading import load_chat
from erl.config.schema import AlgorithmConfig, Config, ModelConfig, TrainConfig
from erl.credit.terms import make_rows
from erl.demo.word_feed import WordFeed
from erl.experience.memory import NoMemory
from erl.learning.learner import Learner, Setup
from erl.sft.demonstrations import Demonstration
from erl.system.processes.ranks import Ranks
from erl.training.step.guards import Guards
from erl.training.step.trainer import Trainer

_CONTEXT = 1024


class Student:
    """The model in `folder`, on this process's CPU alone, whatever ranks the run has."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        config = Config(model=ModelConfig(dtype="float32"), algorithm=AlgorithmConfig(name="sft"))
        alone = Ranks(0, 1, torch.device("cpu"))
        self._chat = load_chat(str(folder), config.model)
        self._feed = WordFeed(self._chat)
        self._learner = Learner(str(folder), config, alone, Setup())
        self._trainer = Trainer(config, _CONTEXT, alone, self._feed, self._learner, None, Guards(float32=True))

    @property
    def steps(self) -> int:
        return self._trainer.done

    def study(self, batch: Callable[[], Sequence[Demonstration]], steps: int, rate: float) -> None:
        trainer = self._trainer
        self._feed.batch = batch
        trainer.config = dataclasses.replace(trainer.config, train=TrainConfig(learning_rate=rate, warmup_steps=30))
        for _ in range(steps):
            trainer.step()

    def fidelity(self, demonstrations: Sequence[Demonstration]) -> float:
        """The mean probability of giving all of a demonstration's replies exactly."""
        self._feed.batch = lambda: demonstrations
        rows = make_rows(self._feed.episodes(0, NoMemory()), self._trainer.config, _CONTEXT)
        return float(np.mean([np.exp(logprobs.sum()) for logprobs in self._learner.logprobs(rows)]))

    def save(self) -> None:
        self._learner.export_model(self._folder, self._chat)
