import asyncio
import contextlib

from erl.sampling.pausable import PausableSampler
from erl.sampling.protocol import Request
from erl.types import Completion, Stop


class Filling:
    """Every reply is as long as it may be."""

    session = contextlib.nullcontext
    version = 0

    async def sample(self, request):
        return Completion((7,) * request.max_tokens, (-1.0,) * request.max_tokens, Stop.LENGTH, self.version)


def fresh_after(requests, version):
    engine = Filling()
    sampler = PausableSampler(engine)

    async def ask():
        async with sampler.session():
            for request in requests:
                await sampler.sample(request)
            engine.version = version
            return await sampler.fresh_replies(version)

    return asyncio.run(ask())


def test_greedy_and_truncated_replies_are_not_held_against_the_learner():
    evaluations = [Request((2,), 1, 0.0, 0), Request((3,), 1, 1.0, 0, top_k=5), Request((4,), 1, 1.0, 0, top_p=0.9)]
    assert [row.ids for row in fresh_after([Request((1,), 1, 1.0, 0), *evaluations], version=0)] == [(1, 7)]


def test_new_weights_that_have_ended_no_reply_are_asked_for_a_short_one():
    (row,) = fresh_after([Request((1, 2), 100, 0.5, 0)], version=1)
    assert (row.positions.tolist(), row.temperature) == (list(range(2, 34)), 0.5)
