import asyncio
import collections
import itertools

import pytest
import torch
from pytest import approx

from erl.sampling.local.drafts import Drafts
from erl.sampling.protocol import Request
from erl.system.loops import run_to_end
from tests import naive, tiny
from tests.sampling.local.test_sampler import sampler_for

PROMPTS = [(3, 9, 4), (3, 9, 5), (3, 10, 11, 6)]


def replies(sampler, requests):
    """A few at a time, so that they are drafted for. Also gives how many tokens were drafted, and accepted."""
    counts = collections.Counter()

    def take(generation, drawn):
        before = len(generation.ids)
        type(sampler)._take(sampler, generation, drawn)
        counts.update(drafted=len(drawn) - 1, accepted=len(generation.ids) - before - 1)

    sampler._take = take

    async def everything():
        slots = asyncio.Semaphore(4)

        async def one(request):
            async with slots:
                return await sampler.sample(request)

        async with sampler.session():
            return await asyncio.gather(*map(one, requests)), counts["drafted"], counts["accepted"]

    return run_to_end(everything())


@pytest.mark.parametrize(("kind", "cache_tokens"), [("llama", 10_000), ("llama", 70), ("olmo3", 120)])
def test_drafts_change_no_token_and_repeat_bit_for_bit(kind, cache_tokens, tmp_path):
    path = tiny.save(tmp_path, kind)
    requests = [Request(PROMPTS[seed % 3], 3 + seed % 14, 0.2, seed, frozenset({tiny.END})) for seed in range(90)]
    expected, drafted, _ = replies(sampler_for(path, drafts=False), requests)
    assert drafted == 0
    sampler = sampler_for(path, cache_tokens)
    found, drafted, accepted = replies(sampler, requests)
    assert 10 < accepted < drafted - 10
    assert [(each.ids, each.stop) for each in found] == [(each.ids, each.stop) for each in expected]
    for ours, plain in zip(found, expected, strict=True):
        assert ours.logprobs == approx(plain.logprobs, abs=1e-4)
    assert replies(sampler, requests)[0] == found


def test_drafted_replies_have_the_models_distribution(model):
    count, temperature = 3000, 0.3
    found, _, accepted = replies(sampler_for(model), [Request(PROMPTS[0], 3, temperature, n) for n in range(count)])
    assert accepted > count / 10
    rows = torch.tensor([PROMPTS[0] + reply for reply in itertools.product(range(len(tiny.WORDS)), repeat=3)])
    with torch.no_grad():
        logprobs = (naive.load(model)(rows).logits[:, 2:5] / temperature).log_softmax(-1)
    expected = count * logprobs.gather(2, rows[:, 3:, None]).sum((1, 2)).exp()
    seen = collections.Counter(each.ids for each in found)
    observed = torch.tensor([seen[tuple(row)] for row in rows[:, 3:].tolist()])
    common = expected >= 5
    cells = [(observed[common], expected[common]), (observed[~common].sum(), expected[~common].sum())]
    chi_square = sum(((got - wanted) ** 2 / wanted).sum() for got, wanted in cells)
    freedom = int(common.sum())
    assert freedom > 20
    assert chi_square < freedom + 3 * (2 * freedom) ** 0.5


def having_seen(*replies):
    drafts = Drafts("cpu")
    for reply in replies:
        for length in range(1, len(reply) + 1):
            drafts.observe(reply[:length])
    return drafts


def test_a_draft_follows_the_longest_match():
    drafts = having_seen([1, 2, 3, 4, 9], [1, 2, 3, 4, 9], [7, 2, 5, 6])
    assert drafts.after([1, 2], 5, frozenset(), 1) == (3, 4, 9)
    assert drafts.after([8, 2], 5, frozenset(), 1) == (5, 6)
    assert drafts.after([1, 2], 1, frozenset(), 1) == (3,)
    assert drafts.after([2, 3], 5, frozenset({9}), 1) == (4,)


def test_drafts_are_longer_where_guesses_were_right_and_where_few_replies_run():
    alike = having_seen(*[list(range(20))] * 5)
    assert [len(alike.after([0], 20, frozenset(), running)) for running in (1, 30, 200)] == [8, 1, 0]
    unlike = having_seen(*([0, other] for other in range(1, 30)))
    assert unlike.after([0], 20, frozenset(), 1) == ()
