"""Under LongRoPE, the right value of a token is what the model's own forward pass gives from its prefix alone."""

import pytest
import torch
from pytest import approx

from erl.learning.networks import Policy
from erl.learning.packing import Packing
from erl.learning.passes import Passes
from erl.models.fast_path import enable_fast_path
from tests import made, naive, tiny
from tests.sampling.local.test_sampler import assert_drawn_from, converse, prompts, sampler_for

LIMIT = 12


@pytest.fixture(scope="module")
def longrope(tmp_path_factory):
    factors = {"short_factor": [1.0] * 16, "long_factor": [2.0 + n for n in range(16)]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    folder = tmp_path_factory.mktemp("longrope")
    return tiny.save(folder, "phi3", rope_parameters=rope, original_max_position_embeddings=LIMIT)


@pytest.fixture(params=["shared", "fallback"])
def either_path(request, monkeypatch):
    if request.param == "fallback":
        monkeypatch.setattr("erl.models.fast_path._beyond_a_short_test", lambda model: "a test says so")


def from_prefixes(model, ids, positions, temperature=1.0):
    logits = torch.stack([model(torch.tensor([ids[:p]]), use_cache=False).logits[0, -1] for p in positions])
    return (logits / temperature).log_softmax(-1)[range(len(positions)), [ids[p] for p in positions]]


def rows():
    """Short, just short, just long, long, and long with late targets only. All start alike."""
    stem = torch.randint(16, (30,), generator=torch.Generator().manual_seed(0)).tolist()
    spans = [(2, 7), (9, LIMIT), (9, LIMIT + 1), (10, 20), (15, 18)]
    return [made.sample([*stem[:last], 7], range(first, last + 1)) for first, last in spans]


@pytest.mark.parametrize("budget", [1, 1000])
def test_the_learner_scores_a_token_by_its_prefix_alone(longrope, either_path, budget):
    learner = made.learner(longrope, f"train.micro_batch_tokens={budget}", reference=True)
    plain = naive.load(longrope)
    expected = torch.cat([from_prefixes(plain, each.ids, each.positions) for each in rows()])
    for scores in (learner.logprobs(rows()), learner.reference_logprobs(rows())):
        assert [score for row in scores for score in row] == approx(expected.tolist(), abs=2e-5)
    learner.update(rows(), 1, 1e-3)
    assert naive.gap(made.first_gradient(learner), naive.gradient(plain, -expected.sum())) < 1e-5


def test_the_sampler_draws_a_token_by_its_prefix_alone(longrope, either_path):
    plain = naive.load(longrope)
    pairs = converse(sampler_for(longrope), prompts())
    assert any(len(prompt) <= LIMIT < len(prompt) + len(completion.ids) - 1 for prompt, completion in pairs)
    for prompt, completion in pairs:
        ids = prompt + completion.ids
        expected = from_prefixes(plain, ids, range(len(prompt), len(ids)), 0.7)
        assert completion.logprobs == approx(expected.tolist(), abs=3e-5)


@pytest.mark.parametrize("context", [LIMIT, LIMIT + 1])
def test_beside_a_vllm_engine_that_takes_long_inputs_short_rows_get_the_long_frequencies(longrope, context):
    model = naive.load(longrope)
    short = rows()[0]
    filled = (*short.ids, *[0] * (context - len(short.ids)))
    expected = naive.logprobs(model, filled, short.positions, 1.0)
    fast = enable_fast_path(model, "learner", vllm_context=context)
    passes = Passes(made.ALONE, Packing.SHARED, 100, fast.long_after)
    assert passes.score(Policy(model, fast, torch.float32), [short])[0] == approx(expected.tolist(), abs=2e-5)


def test_dynamic_scaling_leaves_rows_alone_up_to_the_models_limit(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0}
    path = tiny.save(tmp_path, rope_parameters=rope, max_position_embeddings=21)
    plain = naive.load(path)
    for found, each in zip(made.learner(path).logprobs(rows()), rows(), strict=True):
        assert found == approx(from_prefixes(plain, each.ids, each.positions).tolist(), abs=2e-5)
    assert_drawn_from(path, converse(sampler_for(path), prompts(), turns=1))
