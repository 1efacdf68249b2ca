"""A tiny model that can write JSON, and a schema with so few replies that its masks can be had by listing them."""

import asyncio
import itertools
import json

import jsonschema
import torch
import transformers
from pytest import approx
from tokenizers import Tokenizer, decoders, models

from erl.agents.agent import Actor, CallLog
from erl.chat.chat import Chat
from erl.credit.rows import sampled_rows
from erl.system.loops import run_to_end
from erl.types import Attempt, End, Reply, Stop
from tests import tiny

TOKENS = [*tiny.SPECIAL, *'{}[]":,abc012']  # as many as `tiny.WORDS`, so that one vLLM can take either model
WORDS = ["ab", "abc", "c"]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": WORDS}, "b": {"type": "array", "items": {"enum": [0, 1, 12]}, "maxItems": 2}},
    "required": ["a"],
    "additionalProperties": False,
}
_LISTS = [{"b": list(items)} for count in range(3) for items in itertools.product([0, 1, 12], repeat=count)]
_TEXTS = [json.dumps({"a": word} | rest, separators=",:") for word in WORDS for rest in [{}, *_LISTS]]
REPLIES = [(*map(TOKENS.index, text), tiny.END) for text in _TEXTS]
TEMPERATURE = 0.7


def tokenizer():
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(TOKENS)}, []))
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(tiny.SPECIAL)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=tiny.CHATML)


def save(folder, kind="llama", **sizes):
    tiny.save(folder, kind, **sizes)
    tokenizer().save_pretrained(folder)
    return str(folder)


def naive_logprobs(model, prompt, ids, constrained=True):
    """[tokens of the reply, vocabulary], over those with which some valid reply goes on."""
    logits = model(input_ids=torch.tensor([prompt + ids]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    bias = torch.full_like(logits, -torch.inf if constrained else 0)
    for place in range(len(ids)):
        bias[place, [reply[place] for reply in REPLIES if reply[:place] == ids[:place]]] = 0
    return (logits / TEMPERATURE + bias).log_softmax(-1)


def naive_scores(model, prompt, ids, constrained=True):
    return naive_logprobs(model, prompt, ids, constrained)[range(len(ids)), ids]


def assert_enforced_and_scored_alike(sampler, learner):
    """Every third request is free, and some are cut. Returns the prompts with their completions."""
    chat = Chat(tokenizer())

    async def reply(number):
        actor = Actor(sampler, chat, 99, 9 if number % 4 == 0 else 30, TEMPERATURE)
        prompt = chat.prompt("", "abc"[number % 2 :])
        return prompt, await actor.complete(prompt, (number,), chat.constraint(prompt, SCHEMA if number % 3 else None))

    async def replies():
        async with sampler.session():
            return await asyncio.gather(*map(reply, range(24)))

    pairs = run_to_end(replies())
    constrained = [completion for _, completion in pairs if completion.constraint]
    finished = [chat.read((), each).text for each in constrained if each.stop is Stop.EOS]
    assert len(finished) == 12
    assert len(set(finished)) > 1
    for text in finished:
        jsonschema.validate(json.loads(text), SCHEMA)
    rows = [row for pair in pairs for row in sampled_rows(_attempt(*pair), TEMPERATURE, 99)]
    for row, scores in zip(rows, learner.logprobs(rows), strict=True):
        assert scores == approx(row.sampler_logprobs, abs=3e-5)
    return pairs


def _attempt(prompt, completion):
    calls = CallLog()
    calls.add(prompt, completion, Reply(""))
    return Attempt("", "", calls.calls, End.DONE, False, "")
