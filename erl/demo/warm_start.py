"""Teaches the demo's model to write lessons and to follow them, by the examples of a scripted player of Paint.

Rules are redrawn for every example, and the player uses only what it has seen, so it shows a skill and no answer.
"""

from __future__ import annotations

import functools
import logging
import random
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
from erl.envs.games.paint import BRUSHES, COLOURS, Paint, draw_rule, stroke
from erl.errors import RunError
from erl.learning.learner import Learner, Setup
from erl.models.weights.shards import write_tensors
from erl.planning.demo_architecture import ARCHITECTURE, WORDS
from erl.sft.demonstrations import Demonstration, Exchange
from erl.system.files import build_once, cache_folder
from erl.system.processes.ranks import Ranks
from erl.system.progress import listening, report_progress
from erl.system.seeds import stable_seed
from erl.types import Attempt, Completion, End, Episode, Ids, Reply, Stop

log = logging.getLogger(__name__)


_VERSION = 1  # of this recipe, in the cache's folder names
_HALF_BATCH = 16
_TURNS = 6
_SLIPS = 0.15  # share of moves made at random, and not trained, so that the student also sees imperfect histories
_ROUND = 100  # steps between checks
_MAX_STEPS = 5000
_STAGES = ((5e-3, 0.65), (1.2e-3, 0.9))  # a rate, and the score on fresh rules at which its stage ends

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


def demo_model(seed: int) -> Path:
    """The folder of the taught model, made on first use."""
    return build_once(cache_folder() / "demo" / f"v{_VERSION}-seed{seed}", lambda folder: _teach(folder, seed))


def _teach(folder: Path, seed: int) -> None:
    log.info("Teaching a tiny model to reflect, on Paint worlds with redrawn rules. This is done once for a seed.")
    save_tiny_model(folder, WORDS, ARCHITECTURE, seed)
    report_progress("teaching the demo's model")
    with listening(lambda *_: None):  # or every step of the teaching would flicker past
        student = Student(folder)
        _give_lessons(student, random.Random(stable_seed(seed, "warm start")))
        student.save()


def _give_lessons(student: Student, rng: random.Random) -> None:
    def batch() -> list[Demonstration]:
        counts = [rng.randint(0, _TURNS) for _ in range(_HALF_BATCH)]
        uses = [retrying(rng, _TURNS, facts, only_known=facts > 0 and rng.random() < 0.5) for facts in counts]
        return uses + [reflecting(rng, rng.randint(1, _TURNS)) for _ in range(_HALF_BATCH)]

    for rate, bar in _STAGES:
        writes = follows = 0.0
        while min(writes, follows) < bar:
            if student.steps >= _MAX_STEPS:
                raise RunError(f"The demo's model did not learn to reflect in {_MAX_STEPS} steps. Try another seed.")
            student.study(batch, _ROUND, rate)
            writes = student.fidelity([reflecting(rng, _TURNS) for _ in range(64)])
            follows = student.fidelity([retrying(rng, _TURNS, _TURNS, only_known=True, slips=0) for _ in range(64)])
            log.info(f"  step {student.steps}: writes the right lesson {writes:.0%}, follows a lesson {follows:.0%}")


def reflecting(rng: random.Random, turns: int) -> Demonstration:
    """An attempt, and its lesson: each brush that was used, in order, with its colour."""
    rule = draw_rule(rng)
    observation, moves = _play(rng, rule, {}, rng.choices(COLOURS, k=turns), slips=rng.choice((_SLIPS, _SLIPS, 1.0)))
    transcript = " ".join([observation, *(f"{each.reply} {each.observation}" for each in moves)])
    lesson = _lesson({each.reply: rule[each.reply] for each in moves})
    return Demonstration.of("", f"{transcript} reflect", [Exchange(lesson)])


def retrying(rng: random.Random, turns: int, facts: int, only_known: bool, slips: float = _SLIPS) -> Demonstration:
    """An attempt after a lesson about `facts` brushes. With `only_known`, it is asked for their colours only."""
    rule = draw_rule(rng)
    known = {brush: rule[brush] for brush in rng.sample(BRUSHES, facts)}
    colours = rng.choices(list(known.values()) if only_known else COLOURS, k=turns)
    observation, moves = _play(rng, rule, known, colours, slips)
    # An untrained last exchange, as a reply of one word is never closed in play.
    return Demonstration.of(_lesson(known), observation, [*moves, Exchange("", trained=False)])


def _lesson(known: Mapping[str, str]) -> str:
    return " ".join(stroke(brush, colour) for brush, colour in sorted(known.items()))


def _play(
    rng: random.Random, rule: Mapping[str, str], lesson: Mapping[str, str], colours: list[str], slips: float
) -> tuple[str, list[Exchange]]:
    """The first observation, and the moves."""
    env = Paint(rule)
    brush_for = {colour: brush for brush, colour in lesson.items()}
    start = env.reset({"colours": colours})
    exchanges = []
    for colour in colours:
        slipped = rng.random() < slips
        if slipped:
            brush = rng.choice(BRUSHES)
        else:
            brush = brush_for.get(colour) or rng.choice([each for each in BRUSHES if each not in brush_for.values()])
        brush_for[rule[brush]] = brush
        exchanges.append(Exchange(brush, env.step(brush).observation, trained=not slipped))
    return start.observation, exchanges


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
    """SFT of the model in `folder`, on this process's CPU alone, whatever ranks the run has."""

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
